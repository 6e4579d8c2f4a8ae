"""The HTTP service.

`server` listens on `connections`, `gate` admits, `parsing` and `schemas` read, `routes` answer for
the `sessions`, and `metrics` count.
"""
