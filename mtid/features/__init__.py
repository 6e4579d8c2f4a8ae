"""Turn a folder of videos into the recordings format."""
