"""Take out of a denoising step whatever is the same at every step, or depends on the time alone."""

import itertools
import operator
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, helper

from mtid_export.graph import Graph, Rewriter, copy_node
from mtid_export.tracing.constants import probe
from mtid_export.tracing.trace import STEP_INPUTS
from mtid_runtime.bundle.manifest import Tensor
from mtid_runtime.core.arrays import Array

_SPLITS = ("denoise/query.Split", "denoise/time.Split")  # as `_unpack` names them


def hoist(
    graph: Graph, name: str, examples: Mapping[str, Array], times: int
) -> tuple[Graph, Graph]:
    """The graph `name`, which joins a query's unchanging values as `condition`, and the step."""
    sources = {tensor.name: {tensor.name} for tensor in graph.inputs}
    for node in graph.nodes:
        found = set[str]().union(*(sources.get(x, ()) for x in node.input))
        sources |= dict.fromkeys(node.output, found)
    movable = [x for x, s in sources.items() if s == {"time"} or not s & set(STEP_INPUTS)]
    alone, together = probe(graph, movable, {t.name: examples[t.name] for t in graph.inputs})
    floats = [x for x in movable if alone[x].dtype == np.float32]
    timed = {x for x in floats if sources[x] == {"time"}}
    shared = {x for x in floats if is_by_query(alone[x], together[x])}

    # From the output backwards, a step keeps every node whose result cannot be handed to it.
    needed, nodes = {tensor.name for tensor in graph.outputs}, list[NodeProto]()
    for node in reversed(graph.nodes):
        if needed & set(node.output) - timed - shared:
            nodes.insert(0, node)
            needed = needed - set(node.output) | set(node.input)
    parts, rows = ([x for x in floats if x in needed & kind] for kind in (shared, timed))

    once, step = Rewriter(graph), Rewriter(graph)
    for node in graph.nodes:
        once.add(node, name=name + node.name.removeprefix("denoise"))
    origin = helper.make_node("Concat", [], ["condition"], f"{name}/condition")
    flat = [once.op(origin, "Reshape", x, once.integers([-1, alone[x].size])) for x in parts]
    once.replace(origin, "Identity", once.op(origin, "Concat", *flat, axis=1))
    _unpack(step, "condition", "query", {x: alone[x] for x in parts})
    if rows:
        runs = graph.evaluate(rows, [{"time": np.array([t], np.int32)} for t in range(times)])
        table = np.stack([np.concatenate([run[x].ravel() for x in rows]) for run in runs])
        _unpack(step, step.array(table), "time", {x: alone[x] for x in rows})
    step.nodes += nodes

    width, given = sum(alone[x].size for x in parts), {t.name: t for t in graph.inputs}
    x, time, update = (given.pop(key) for key in STEP_INPUTS)
    looked_up = (
        Tensor("condition", "float32", ("queries", width)),
        Tensor("query", "int32", ("batch",)),
    )
    return (
        once.finish((*given.values(),), (Tensor("condition", "float32", ("batch", width)),)),
        step.finish((x, *looked_up, time, update)),
    )


def without_unread(once: Graph, step: Graph) -> tuple[Graph, Graph]:
    """Take out of `condition` and the table of times whatever the step no longer reads."""
    read, out = {x for node in step.nodes for x in node.input}, Rewriter(step)
    inputs, nodes = list(step.inputs), list(step.nodes)
    for place, split in enumerate(step.nodes):
        if split.name not in _SPLITS or read.issuperset(split.output):
            continue
        kept, sizes = np.array([y in read for y in split.output]), step.weights[split.input[1]]
        pieces = itertools.compress(split.output, kept)
        nodes[place] = copy_node(split, [split.input[0], out.integers(sizes[kept])], pieces)
        table = next(node.input[0] for node in step.nodes if split.input[0] in node.output)
        if table in step.weights:
            out.constant(table, step.weights[table].compress(kept.repeat(sizes), axis=1))
            continue
        width = int(sizes[kept].sum())
        inputs = [
            Tensor(t.name, t.dtype, ("queries", width)) if t.name == table else t for t in inputs
        ]
        *before, join, last = once.nodes
        once = Graph(
            once.inputs,
            (Tensor(table, "float32", ("batch", width)),),
            [*before, copy_node(join, itertools.compress(join.input, kept)), last],
            once.weights,
        ).pruned([table])
    if all(map(operator.is_, nodes, step.nodes)):
        return once, step
    out.nodes = nodes
    return once, out.finish(tuple(inputs))


def is_by_query(alone: Array, together: Array) -> bool:
    """Whether a batch's value is each query's own, one after another along the first axis."""
    if alone.shape[1:] != together.shape[1:] or together.size <= alone.size:
        return False
    slack = 1e-3 * np.abs(alone).max()
    return len(together) == 3 * len(alone) and np.allclose(together[: len(alone)], alone, 0, slack)


def _unpack(out: Rewriter, table: str, index: str, values: dict[str, Array]) -> None:
    """Look up rows of `table`, and cut them into `values`, of which one query's are given."""
    origin = helper.make_node("Gather", [], [], f"denoise/{index}")
    pieces = [name if x.shape == (1, x.size) else f"{name}.flat" for name, x in values.items()]
    inputs = [out.op(origin, "Gather", table, index), out.integers(x.size for x in values.values())]
    out.add(helper.make_node("Split", inputs, pieces, f"{origin.name}.Split", axis=1))
    for (name, x), piece in zip(values.items(), pieces, strict=True):
        if piece != name:
            shape = out.integers([-1, *x.shape[1:]])
            out.add(helper.make_node("Reshape", [piece, shape], [name], f"denoise/{piece}"))
