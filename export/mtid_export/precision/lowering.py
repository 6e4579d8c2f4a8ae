"""From the graph as written to the graph as stored."""

from collections.abc import Collection

import numpy as np
import onnx

from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graph import Graph, copy_node
from mtid_export.precision.fp16 import to_fp16
from mtid_export.precision.int8 import to_int8
from mtid_export.precision.rewriting import Rewriter
from mtid_runtime.manifest import Precision

# Scopes to keep in FP32, tried in order until the plans agree. A wrong task spoils a whole plan,
# and the outer levels of the U-Net hold few weights but feed the scores directly.
FALLBACKS: dict[Precision, tuple[tuple[str, ...], ...]] = {
    "fp32": ((),),
    "fp16": ((), ("classifier",)),
    "int8": (
        (),
        ("level0", "head"),
        ("level0", "head", "classifier", "embedding"),
        ("level0", "head", "classifier", "embedding", "interpolation", "conditioning"),
        ("level0", "head", "classifier", "embedding", "interpolation", "conditioning", "level1"),
    ),
}


def lower(graph: Graph, precision: Precision, keep_fp32: Collection[str] = ()) -> Graph:
    out = Rewriter(graph)
    for original in graph.nodes:
        node = copy_node(original)
        if set(keep_fp32) & set(node.name.split("/")):
            node.name = f"{KEEP_FP32}/{node.name}"
        if node.op_type != "Mish":
            out.nodes.append(node)
        elif precision == "fp16":
            _mish_by_softplus(out, node)
        else:
            _mish_by_sigmoid(out, node)
    graph = out.finish()
    return (
        to_fp16(graph) if precision == "fp16" else to_int8(graph) if precision == "int8" else graph
    )


def scopes_in(graphs: Collection[Graph]) -> set[str]:
    return {scope for graph in graphs for node in graph.nodes for scope in node.name.split("/")}


def _mish_by_softplus(out: Rewriter, node: onnx.NodeProto) -> None:
    """The form that TensorRT fuses into one kernel."""
    (x,) = node.input
    out.replace(node, "Mul", x, out.op(node, "Tanh", out.op(node, "Softplus", x)))


def _mish_by_sigmoid(out: Rewriter, node: onnx.NodeProto) -> None:
    """tanh(softplus(x)) = 2 / (1 + sigmoid(−x)²) − 1. ONNX Runtime's Softplus is not vectorised."""
    (x,) = node.input
    one, two = (out.constant(f"mish/{n}", np.array(n, np.float32)) for n in (1, 2))
    s = out.op(node, "Sigmoid", out.op(node, "Neg", x))
    ratio = out.op(node, "Div", two, out.op(node, "Add", out.op(node, "Mul", s, s), one))
    out.replace(node, "Mul", x, out.op(node, "Sub", ratio, one))
