"""Score plans against the annotated ones."""
