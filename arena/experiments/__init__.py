"""Building, evaluating and resuming training runs, tuning the script, and the hummingbird study."""
