"""The k-NN tape agent, which continues the most similar of one player's recorded games.

`tape_index` stores the tapes and `search` selects one. `unit_control` and `trading` adapt its jobs and
orders to the actual farm. The hybrid adds a `forecast` and `corrections`. Decisions use only integers, so
they are identical on every platform.
"""
