"""From files of labels to rows of steps. Nothing here opens a feature file.

`reader` is the interface, and `sources` lists the formats. Each format is one module.
"""
