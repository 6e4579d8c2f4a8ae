"""Narrow a layer to the few directions in which its output varies from query to query.

The weights themselves are of nearly full rank, but what a trained layer makes of real inputs is
not. With V the leading principal components of y = x W + b, and m its mean, y is close to
(y − m) V Vᵀ + m. That is two thin products, and for a rank the best there is in least squares.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto

from mtid_export.fast.variant import OPERATOR_BYTES, Cut, Variant, rows_of
from mtid_export.graph import Graph, Rewriter, Shape, Values, layer_of
from mtid_runtime.bundle.manifest import GraphName
from mtid_runtime.core.arrays import Array

_RANKS = (512, 256, 128, 64, 32, 16)  # whole blocks of the integer kernels, or half of one
_MOST_KEPT = 0.7  # of a layer's cost, for a cut to be worth a trial
_MOST_STEPS = 3  # of a plan, whose inputs are looked at
_ROWS = 128
_NARROW = ":narrow"


@dataclass(frozen=True)
class _Components:
    """y ≈ (x @ down[:, :r] + shift[:r]) @ up[:r] + mean, for any rank r."""

    x: str
    down: Array
    shift: Array
    up: Array
    mean: Array
    ranks: list[int]  # that are worth a trial, the mildest first


class RankCuts:
    """Measures each layer once, since its components change little with the cuts around it."""

    def __init__(self) -> None:
        self._known: dict[tuple[GraphName, str], _Components] = {}

    def ladders(
        self, name: GraphName, graph: Graph, shapes: Mapping[str, Shape], feeds: Sequence[Values]
    ) -> list[list[Cut]]:
        """For each layer, its cuts from the mildest on."""
        out = Rewriter(graph)
        layers = [
            node
            for node in graph.nodes
            if out.is_product(node) and node.output[0] in shapes and _NARROW not in node.name
        ]
        present = {x for node in graph.nodes for x in node.input}
        known = {y: c for (g, y), c in self._known.items() if g == name and c.x in present}
        new = [n for n in layers if n.output[0] not in known and _ranks(graph.weights[n.input[1]])]
        for node, found in zip(new, _measure(graph, new, feeds), strict=True):
            self._known[name, node.output[0]] = known[node.output[0]] = found
        return [
            [
                Cut(("rank", name, y, rank), partial(_narrow, name, y, known[y], rank))
                for rank in known[y].ranks
            ]
            for y in (node.output[0] for node in layers)
            if y in known
        ]


def narrowed(variant: Variant) -> Iterator[tuple[str, int]]:
    """Each layer that has been narrowed, with its rank."""
    for graph in variant.graphs.values():
        for node in graph.nodes:
            if node.op_type == "Gemm" and node.name.endswith(_NARROW):
                yield layer_of(node), len(graph.weights[node.input[2]])


def _ranks(weight: Array) -> list[int]:
    most = _MOST_KEPT * (weight.size + OPERATOR_BYTES) - 2 * OPERATOR_BYTES
    return [rank for rank in _RANKS if rank * sum(weight.shape) <= most]


def _measure(
    graph: Graph, layers: Sequence[NodeProto], feeds: Sequence[Values]
) -> Iterator[_Components]:
    """From the covariance of each layer's input or output, whichever is the smaller."""
    shapes = [graph.weights[node.input[1]].shape for node in layers]
    sides = [n.input[0] if i < o else n.output[0] for n, (i, o) in zip(layers, shapes, strict=True)]
    moments = _moments(graph, set(sides), feeds) if layers else {}
    for node, side in zip(layers, sides, strict=True):
        weight, bias = (graph.weights[name] for name in node.input[1:])
        (mean, covariance), ranks = moments[side], _ranks(weight)
        if side == node.output[0]:
            variances, directions = np.linalg.eigh(covariance)
        else:  # The outputs' covariance is RᵀR, whose eigenvectors follow from those of R Rᵀ.
            values, vectors = np.linalg.eigh(covariance)
            root = (vectors * np.sqrt(values.clip(0))).T @ weight
            variances, vectors = np.linalg.eigh(root @ root.T)
            directions, mean = root.T @ vectors[:, -ranks[0] :], mean @ weight + bias
            directions /= np.linalg.norm(directions, axis=0).clip(1e-30)
        variances, directions = variances[::-1][: ranks[0]], directions[:, ::-1][:, : ranks[0]]
        # Half of each component's size goes to either side, so that integers resolve the weak ones.
        scale = (variances / max(variances[0], 1e-30)).clip(1e-6) ** 0.25
        down, up = directions / scale, (directions * scale).T
        parts = (weight @ down, (bias - mean) @ down, up, mean)
        down, shift, up, mean = (part.astype(np.float32) for part in parts)
        yield _Components(node.input[0], down, shift, up, mean, ranks)


def _moments(
    graph: Graph, names: set[str], feeds: Sequence[Values]
) -> dict[str, tuple[Array, Array]]:
    """The mean and the covariance of each value's rows."""
    run, counts = graph.evaluator(names, feeds[0]), Counter[str]()
    origins: dict[str, Array] = {}  # near the means, so that single precision is enough
    sums: dict[str, Array] = {}
    squares: dict[str, Array] = {}
    batch = next(len(feeds[0][t.name]) for t in graph.inputs if t.shape[0] == "batch")
    for step in np.unique(np.linspace(0, len(feeds) - 1, _MOST_STEPS).round().astype(int)):
        for first in range(0, batch, _ROWS):
            found = run(rows_of(graph, feeds[step], slice(first, first + _ROWS)))
            for name in names:
                rows = found[name] - origins.setdefault(name, found[name].mean(axis=0))
                counts[name] += len(rows)
                sums[name] = sums.get(name, 0) + rows.sum(axis=0, dtype=np.float64)
                squares[name] = squares.get(name, 0) + rows.T @ rows
    moments = {}
    for name, count in counts.items():
        offset = sums[name] / count
        moments[name] = origins[name] + offset, squares.pop(name) / count - np.outer(offset, offset)
    return moments


def _narrow(name: GraphName, y: str, parts: _Components, rank: int, old: Variant) -> Variant | None:
    graph = old.graphs[name]
    node = next((node for node in graph.nodes if y in node.output), None)
    if node is None or not any(parts.x in other.input for other in graph.nodes):
        return None
    out = Rewriter(graph)
    down = np.ascontiguousarray(parts.down[:, :rank])
    thin = out.op(node, "Gemm", parts.x, out.array(down), out.array(parts.shift[:rank]))
    out.nodes[-1].name += _NARROW
    out.replace(
        node, "Gemm", thin, out.array(np.ascontiguousarray(parts.up[:rank])), out.array(parts.mean)
    )
    return old.replacing(name, out.finish_in_place_of(node))
