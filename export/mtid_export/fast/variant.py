"""A model with some cuts made, and what one of its plans costs."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from onnx import NodeProto

from mtid_export.engines.marks import keeps_fp32
from mtid_export.graph import Graph, Shape, Values
from mtid_export.tracing.hoisting import is_by_query
from mtid_runtime.bundle.manifest import GraphName

OPERATOR_BYTES = 2**14  # starting an operator takes as long as reading this many
PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
Width = Callable[[NodeProto], float]  # the bytes of each of a product's weights


@dataclass(frozen=True, eq=False)
class Variant:
    """Variants share every graph and array that they have in common, so none is ever changed."""

    graphs: Mapping[GraphName, Graph]  # of a plan, in run order
    steps: int
    dropped: frozenset[str] = frozenset()  # the layers of the branches that have gone

    def replacing(self, name: GraphName, graph: Graph) -> "Variant":
        return dataclasses.replace(self, graphs={**self.graphs, name: graph})

    def cost(self, width: Width) -> float:
        """A plan's time, in bytes read."""
        total = 0.0
        for name, graph in self.graphs.items():
            once = sum(node_cost(graph, node, width) for node in graph.nodes)
            total += once * (self.steps if name == "denoise" else 1)
        return total


class Cut(NamedTuple):
    """One way to make a variant cheaper. `apply` gives None where it no longer applies."""

    key: tuple[object, ...]  # the same for the same cut of a later variant
    apply: Callable[[Variant], Variant | None]


def node_cost(graph: Graph, node: NodeProto, width: Width) -> float:
    if node.op_type not in PRODUCTS:
        return OPERATOR_BYTES
    weights = sum(graph.weights[x].size for x in node.input if x in graph.weights)
    lowered = node.op_type == "Gemm" and not keeps_fp32(node.name)
    return OPERATOR_BYTES + weights * (width(node) if lowered else 4)


def rows_of(graph: Graph, feed: Values, rows: slice) -> Values:
    """Some of the queries of one call. A table of all queries stays whole."""
    return {t.name: feed[t.name][rows if t.shape[0] == "batch" else ...] for t in graph.inputs}


def shapes_by_query(graph: Graph, feed: Values) -> dict[str, Shape]:
    """One query's shape for each value that holds the queries one after another."""
    names = [y for node in graph.nodes for y in node.output]
    alone, together = graph.evaluate(names, [rows_of(graph, feed, slice(n)) for n in (1, 3)])
    return {
        name: x.shape
        for name, x in alone.items()
        if x.dtype == "float32" and x.ndim and is_by_query(x, together[name])
    }
