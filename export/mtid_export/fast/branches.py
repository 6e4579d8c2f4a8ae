"""Drop a residual branch, and add its mean output in its place.

A branch is whatever leads to one side of a sum and nowhere else.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from mtid_export.fast.variant import PRODUCTS, Cut, Variant, rows_of
from mtid_export.graph import Graph, Rewriter, Shape, Values, layer_of
from mtid_export.tracing.hoisting import without_unread
from mtid_runtime.bundle.manifest import GraphName
from mtid_runtime.core.arrays import Array

_QUERIES = 256  # for a mean


def branch_cuts(
    name: GraphName, graph: Graph, shapes: Mapping[str, Shape], feeds: Sequence[Values]
) -> list[Cut]:
    """Each mean is over the queries and steps of `feeds`, and is kept apart for each position."""
    uses = Counter(x for node in graph.nodes for x in node.input)
    sums = [
        (node.output[0], branch)
        for node in graph.nodes
        if node.op_type == "Add" and node.output[0] in shapes
        if all(shapes.get(x) == shapes[node.output[0]] for x in node.input)
        for branch in node.input
        if uses[branch] == 1
    ]
    branches = {branch for _, branch in sums}
    run, means = graph.evaluator(branches, feeds[0]), {x: np.zeros(shapes[x]) for x in branches}
    for feed in feeds:
        found = run(rows_of(graph, feed, slice(_QUERIES)))
        for x in branches:
            means[x] += found[x].reshape(-1, *shapes[x]).mean(axis=0) / len(feeds)
    return [
        Cut(("branch", name, x), partial(_drop, name, total, x, means[x].astype(np.float32)))
        for total, x in sums
    ]


def _drop(name: GraphName, total: str, branch: str, mean: Array, old: Variant) -> Variant | None:
    graph = old.graphs[name]
    node = next((node for node in graph.nodes if total in node.output), None)
    if node is None or node.op_type != "Add" or branch not in node.input:
        return None
    (skip,), out = set(node.input) - {branch}, Rewriter(graph)
    if mean.size == mean.shape[-1]:
        out.replace(node, "Add", skip, out.array(mean.ravel()))
    else:
        flat = out.op(node, "Reshape", skip, out.integers([-1, math.prod(mean.shape)]))
        shifted = out.op(node, "Add", flat, out.array(mean.ravel()))
        out.replace(node, "Reshape", shifted, out.integers([-1, *mean.shape[1:]]))
    graphs = {**old.graphs, name: out.finish_in_place_of(node)}
    if name == "denoise":
        once = [*graphs][-2]
        graphs[once], graphs[name] = without_unread(graphs[once], graphs[name])

    left = {y for graph in graphs.values() for node in graph.nodes for y in node.output}
    gone = [n for graph in old.graphs.values() for n in graph.nodes if left.isdisjoint(n.output)]
    if not (layers := {layer_of(node) for node in gone if node.op_type in PRODUCTS}):
        return None
    return Variant(graphs, old.steps, old.dropped | layers)


def dropped_modules(whole: Variant, cut: Variant) -> list[str]:
    """The largest modules of which no layer is left."""
    nodes = (node for graph in whole.graphs.values() for node in graph.nodes)
    left = {layer_of(node) for node in nodes if node.op_type in PRODUCTS} - cut.dropped
    in_use = {module for layer in left for module in accumulate(layer.split("."), "{}.{}".format)}
    around = (accumulate(layer.split("."), "{}.{}".format) for layer in cut.dropped)
    return sorted({next((m for m in modules if m not in in_use), "") for modules in around} - {""})
