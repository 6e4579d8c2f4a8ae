"""Join layers between which nothing but linear operators is left, as after a block has gone.

Such a stretch may branch, shorten the sequence and lengthen it again. Whatever it does, it is one
matrix over a query's whole input, which is read off by running it on the unit vectors. It is exact.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from mtid_export.engines.marks import keeps_fp32
from mtid_export.fast.variant import OPERATOR_BYTES, Width, node_cost
from mtid_export.graph import Graph, Rewriter, Shape
from mtid_runtime.bundle.manifest import Tensor

_IN_EVERY_INPUT = {"Add", "Concat", "Sub"}
_IN_ONE_INPUT = {"MatMul", "Mul"}
_IN_FIRST_INPUT = {"Div", "Expand", "Gemm", "Neg", "ReduceMean", "Reshape", "Slice", "Transpose"}


class _Stretch(NamedTuple):
    saving: float
    x: str
    last: NodeProto
    namesake: NodeProto  # the product whose scope the matrix takes


def join_linear(graph: Graph, shapes: Mapping[str, Shape], width: Width) -> Graph:
    """`shapes` are one query's, of the values that hold the queries one after another."""
    while stretch := max(_stretches(graph, shapes, width), key=lambda s: s.saving, default=None):
        graph = _joined(graph, shapes, stretch)
    return graph


def _is_linear(node: NodeProto, varying: list[str]) -> bool:
    if node.op_type in _IN_FIRST_INPUT:
        return varying == [node.input[0]]
    return node.op_type in _IN_EVERY_INPUT or (node.op_type in _IN_ONE_INPUT and len(varying) == 1)


def _stretches(graph: Graph, shapes: Mapping[str, Shape], width: Width) -> list[_Stretch]:
    """Those of two layers or more that are cheaper as one."""
    users: dict[str, set[str]] = defaultdict(set)
    for node in graph.nodes:
        for x in node.input:
            users[x].add(node.output[0])
    # For each value, those of which alone it is a linear function, with the nodes in between.
    origins: dict[str, dict[str, set[int]]] = defaultdict(dict)
    found = []
    for place, node in enumerate(graph.nodes):
        y, varying = node.output[0], [x for x in node.input if x and x not in graph.weights]
        joins_condition = node.op_type == "Concat" and place == len(graph.nodes) - 2
        if not varying or joins_condition or not _is_linear(node, varying):
            continue
        ways = [{x: set(), **origins[x]} for x in varying]
        for x in (x for x in ways[0] if all(x in way for way in ways)):
            origins[y][x] = between = {place}.union(*(way[x] for way in ways))
            if x not in shapes or y not in shapes:
                continue
            freed = {y: node}
            for other in (graph.nodes[index] for index in sorted(between, reverse=True)):
                if users[other.output[0]] <= freed.keys():
                    freed[other.output[0]] = other
            layers = [other for other in freed.values() if other.op_type == "Gemm"]
            if len(layers) < 2:
                continue
            wide = [layer for layer in layers if keeps_fp32(layer.name)]
            size = math.prod(shapes[x]) * math.prod(shapes[y])
            cost = 3 * OPERATOR_BYTES + size * (4 if wide else width(layers[-1]))
            if (saving := sum(node_cost(graph, n, width) for n in freed.values()) - cost) > 0:
                found.append(_Stretch(saving, x, node, (wide or layers)[-1]))
    return found


def _joined(graph: Graph, shapes: Mapping[str, Shape], stretch: _Stretch) -> Graph:
    x, last, y = stretch.x, stretch.last, stretch.last.output[0]
    size, row = math.prod(shapes[x]), shapes[x][1:]
    units = np.eye(size + 1, size, -1, np.float32).reshape(-1, *row)  # the first query is zero
    nodes = [node for node in graph.nodes if x not in node.output]
    part = Graph((Tensor(x, "float32", ("batch", *row)),), (), nodes, graph.weights)
    images = part.evaluate([y], [{x: units}])[0][y].reshape(size + 1, -1)

    out, origin = Rewriter(graph), stretch.namesake
    flat = out.op(origin, "Reshape", x, out.integers([-1, size]))
    weight, bias = out.array(images[1:] - images[0]), out.array(images[0].copy())
    product = out.op(origin, "Gemm", flat, weight, bias)
    out.replace(last, "Reshape", product, out.integers([-1, *shapes[y][1:]]))
    return out.finish_in_place_of(last)
