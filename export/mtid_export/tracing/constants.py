"""Fold all that does not depend on the inputs' values, by running the graph at two batch sizes."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
from onnx import NodeProto

from mtid_export.graph import Graph, Rewriter, Shape, Values
from mtid_export.tracing.trace import STEP_INPUTS
from mtid_runtime.core.arrays import Array
from mtid_runtime.errors import BackendError, ExportError

_RESHAPES = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}


def probe(
    graph: Graph, names: Collection[str], inputs: Mapping[str, Array]
) -> tuple[Values, Values]:
    """The values `names` for the first query alone, and for the whole batch."""
    first = {name: x if name in STEP_INPUTS[1:] else x[:1] for name, x in inputs.items()}
    try:
        alone, together = graph.evaluate(names, [first, inputs])
    except BackendError as error:
        raise ExportError(
            "The traced model does not run at every batch size. Write x.shape[0] in place of "
            f"len(x) and reshape in place of unflatten, and do not loop over the batch. {error}"
        ) from None
    return alone, together


def fold_constants(graph: Graph, inputs: Mapping[str, Array]) -> tuple[Graph, dict[str, Shape]]:
    """Also returns every value's shape, with -1 for a size that follows the batch."""
    alone, together = probe(graph, [*inputs, *(y for n in graph.nodes for y in n.output)], inputs)
    shapes = {
        name: tuple(a if a == b else -1 for a, b in zip(x.shape, together[name].shape, strict=True))
        for name, x in alone.items()
    }
    out, varying = Rewriter(graph), set(inputs)
    for node in graph.nodes:
        kind, y = node.op_type, node.output[0]
        if kind != "Shape" and varying & set(node.input):
            varying.update(node.output)
        elif all(np.array_equal(alone[name], together[name]) for name in node.output):
            for name in node.output:
                out.constant(name, alone[name])
            continue
        if kind in _RESHAPES and shapes[y].count(-1) <= 1:
            out.replace(node, "Reshape", node.input[0], out.integers(shapes[y]))
        elif kind == "Cast" and alone[node.input[0]].dtype == alone[y].dtype:
            out.replace(node, "Identity", node.input[0])
        elif kind == "Expand" and shapes.get(node.input[0], ()).count(-1) == shapes[y].count(-1):
            out.replace(node, "Expand", node.input[0], out.integers(np.abs(shapes[y])))
        elif kind == "MatMul" and _is_repeated(together, node, varying):
            row = out.constant(f"{node.name}.row", alone[node.input[1]])
            out.replace(node, "MatMul", node.input[0], row)
        else:
            out.nodes.append(node)
    outputs = tuple(
        dataclasses.replace(t, shape=("batch", *shapes[t.name][1:])) for t in graph.outputs
    )
    return dataclasses.replace(out.finish(), outputs=outputs), shapes


def _is_repeated(values: Values, product: NodeProto, varying: set[str]) -> bool:
    """Whether the right side is one constant for every query, as a learned memory's keys are."""
    x, y = product.input
    if x not in varying or y in varying or y not in values or values[y].ndim < 3:
        return False
    return len(values[x]) == len(values[y]) and np.allclose(values[y], values[y][:1], atol=1e-6)
