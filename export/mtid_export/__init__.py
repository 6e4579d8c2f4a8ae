"""From a checkpoint to a bundle: `graphs` → `precision` → `verification` → `engines`."""
