"""From a dataset folder to windows: `layouts` → `catalog` → `dataset`."""
