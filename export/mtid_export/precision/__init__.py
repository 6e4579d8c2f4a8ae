"""Passes that turn an FP32 graph into the graph of each precision."""
