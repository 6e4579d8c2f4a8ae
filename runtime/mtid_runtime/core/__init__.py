"""What every layer shares: array types, limits, names, safe files and progress."""
