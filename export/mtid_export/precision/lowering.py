"""From the graph as written to the graph as stored."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import NodeProto

from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graph import Graph, Rewriter, Values
from mtid_export.precision.fp16 import to_fp16
from mtid_export.precision.fusion import fuse
from mtid_export.precision.integers import input_energy, to_integers
from mtid_export.precision.mish import with_vectorised_mish
from mtid_export.precision.pointwise import with_pointwise_convolutions
from mtid_export.tracing.products import fold_products
from mtid_runtime.core.precisions import SMALL_GRAPH_BYTES, Precision

UNSCOPED = "other"  # the scope of whatever a model has given none


class Kept(NamedTuple):
    """The scopes that stay wider than their graph's precision."""

    fp32: tuple[str, ...] = ()
    int8: tuple[str, ...] = ()


def attempts(precision: Precision, scopes: Sequence[str]) -> list[Kept]:
    """What to keep wider, from nothing to the most. `scopes` has the most sensitive first."""
    if precision in ("fp32", "fp16"):
        scopes = [scope for scope in scopes if (precision, scope) == ("fp16", "classifier")]
    firsts = [tuple(scopes[:count]) for count in range(len(scopes) + 1)]
    if precision != "int4":
        return [Kept(first) for first in firsts]
    widened = [Kept(first, tuple(scopes[len(first) :])) for first in firsts[1:]]
    return [Kept((), first) for first in firsts] + widened


def lower(
    graph: Graph, precision: Precision, kept: Kept | None = None, feeds: Sequence[Values] = ()
) -> Graph:
    """FP32 and FP16 keep to standard operators. INT4 is calibrated on the inputs `feeds`."""
    out, kept = Rewriter(graph), kept or Kept()
    for node in graph.nodes:
        out.add(node, name=f"{KEEP_FP32}/{node.name}" if is_within(node, kept.fp32) else None)
    if precision == "fp16":
        return to_fp16(out.finish())
    graph = fold_products(with_vectorised_mish(out.finish()))
    if precision == "fp32":
        return with_pointwise_convolutions(graph)
    shapes = graph.query_shapes()
    graph, energy = fuse(graph, shapes, bytes_per_weight=1), {}
    if precision == "int4":
        products = filter(Rewriter(graph).is_product, graph.nodes)
        energy = input_energy(graph, [n for n in products if not is_within(n, kept.int8)], feeds)
    return to_integers(graph, shapes, energy)


def fused_twin(lowered: Graph) -> Graph | None:
    """The CPU's own form of an FP32 graph, where its operators cost more than its weights."""
    if lowered.weight_bytes() > SMALL_GRAPH_BYTES:
        return None
    twin = fuse(lowered, lowered.query_shapes(), bytes_per_weight=4)
    return twin if len(twin.nodes) < 0.95 * len(lowered.nodes) else None


def scopes_in(graphs: Collection[Graph]) -> set[str]:
    return {scope for graph in graphs for node in graph.nodes for scope in _scopes(node)}


def is_within(node: NodeProto, scopes: Collection[str]) -> bool:
    return not _scopes(node).isdisjoint(scopes)


def _scopes(node: NodeProto) -> set[str]:
    """A node is named `graph/scope/.../layer:Op_n`. A graph's name counts as a scope too."""
    *scopes, _ = node.name.split("/")
    return {
        *scopes,
        *([UNSCOPED] if scopes in (["denoise"], ["planner"], ["conditioning"]) else []),
    }
