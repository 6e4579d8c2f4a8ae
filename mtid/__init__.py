"""Train and evaluate procedure planners."""
