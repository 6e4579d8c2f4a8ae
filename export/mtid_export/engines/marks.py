"""How a graph says that a node must be computed in FP32: by a scope in the node's name."""

KEEP_FP32 = "keep_fp32"


def keeps_fp32(name: str) -> bool:
    return KEEP_FP32 in name
