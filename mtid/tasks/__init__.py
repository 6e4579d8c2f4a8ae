"""Task graphs as people give them and see them. The runtime learns them, and obeys them."""
