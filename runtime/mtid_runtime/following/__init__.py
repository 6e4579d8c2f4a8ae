"""Follow a job from a stream of rows: eye, chains, tracker, estimate and then follower."""
