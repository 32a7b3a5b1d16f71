"""The commands of `eval.py`, and the console handling that it shares with `train.py`.

A command is a dataclass: each field is an option, and the field's docstring is its help text. A command
imports JAX only in its `run` method, so that `--help` returns immediately.
"""
