"""A record of runs in SQLite: `format` lays it out, `writer` keeps it, and `reader` opens it."""
