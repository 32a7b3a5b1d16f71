"""Tuning the constants of a Kaggle submission. `tuner` is the entry point."""
