"""Exporting a JAX agent as a Kaggle submission, and validating any submission as Kaggle would run it.

`main` and `player` run inside the archive, and `validation_script` in the interpreter that emulates Kaggle's.
"""
