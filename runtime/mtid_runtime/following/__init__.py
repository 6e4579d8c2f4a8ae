"""Follow a job from a stream of rows. `model.py` makes the `Follower`, which holds the rest."""
