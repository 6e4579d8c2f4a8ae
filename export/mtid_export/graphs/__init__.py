"""The planners as ONNX graphs, with the exact rewrites that docs/export.md lists.

Graphs are written node by node from copies of the weights. A tracer could not be held to
opset 17, a dynamic batch and a small node count as surely.
"""
