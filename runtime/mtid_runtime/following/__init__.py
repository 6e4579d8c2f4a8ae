"""Follow a job from a stream of rows: eye.py, chains.py, tracker.py, then follower.py."""
