"""A record of runs in SQLite.

`format` lays it out, `writer` keeps it, `reader` opens it, and `snapshots` make a restart quick.
"""
