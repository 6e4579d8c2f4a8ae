"""Back ends: each runs the same `program` of graph calls, and so a whole plan."""
