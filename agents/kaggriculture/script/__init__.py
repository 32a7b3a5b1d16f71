"""The rule-based farm agent, `script`.

Its modules operate on a batch of games, with the batch on the last axis. They never add floats, so a
decision is identical at any batch size and on any CPU. `farmer.py` holds the entry points.
"""
