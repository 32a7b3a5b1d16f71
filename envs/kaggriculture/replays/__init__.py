"""Reading, verifying and replaying recorded games: Kaggle replays, tapes and datasets."""
