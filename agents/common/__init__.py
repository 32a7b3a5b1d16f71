"""Building blocks that the learners of both environments share."""
