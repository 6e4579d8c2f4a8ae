"""What the graphs' products are given while they plan real queries."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto

from mtid_export.graph import Graph, Values
from mtid_runtime.backends.program import build_program
from mtid_runtime.bundle.manifest import GraphName, Manifest
from mtid_runtime.core.arrays import Array, Floats


def real_inputs(
    graphs: Mapping[GraphName, Graph], manifest: Manifest, start: Floats, goal: Floats
) -> dict[GraphName, list[Values]]:
    """Plan the queries with the FP32 graphs, and keep the inputs of every call."""
    program, count = build_program(manifest), len(start)
    noise = np.random.RandomState(0).standard_normal((count, manifest.horizon, len(manifest.steps)))
    buffers = program.constants | {
        "start": start,
        "goal": goal,
        "given_task": np.zeros((count, len(manifest.tasks)), np.float32),
        "noise": noise.astype(np.float32),
        "query": np.arange(count, dtype=np.int32),
    }
    feeds: dict[GraphName, list[Values]] = {name: [] for name in manifest.pipeline}
    for name in manifest.pipeline:
        graph = graphs[name]
        inputs, outputs = ([t.name for t in tensors] for tensors in (graph.inputs, graph.outputs))
        run = graph.evaluator(outputs, inputs)
        for call in (call for call in program.calls(with_once=True) if call.graph == name):
            feeds[name].append({x: buffers[call.buffers[x]] for x in inputs})
            found = run(feeds[name][-1])
            buffers |= {call.buffers[y]: found[y] for y in outputs}
    return feeds


def input_energy(
    graph: Graph, products: Sequence[NodeProto], feeds: Sequence[Values]
) -> dict[str, Array]:
    """By each product's output, the mean square of each column of its input."""
    if not products:
        return {}
    names = {node.input[0] for node in products}
    runs = map(graph.evaluator(names, feeds[0]), feeds)
    squares = [{name: np.square(run[name]).mean(axis=0) for name in names} for run in runs]
    return {n.output[0]: np.mean([run[n.input[0]] for run in squares], axis=0) for n in products}
