"""The planners, written as the papers have them. Tricks for speed live in `mtid_export`."""
