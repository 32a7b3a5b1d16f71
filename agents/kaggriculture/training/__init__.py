"""Training on the farm: its environments, opponents and teachers, and the learner factories."""
