"""Latency, parity, the self-test and the demo."""
