"""A journal's `replay` on another bundle, its `cost`, and what it keeps through `kills`."""
