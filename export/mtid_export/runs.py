"""Plan with graphs that are still in memory, one graph of the runtime's program at a time."""

from collections.abc import Mapping

import numpy as np

from mtid_export.graph import Graph, Values
from mtid_export.precision.mish import with_vectorised_mish
from mtid_runtime.backends.program import Program, build_program
from mtid_runtime.bundle.manifest import GraphName, Manifest
from mtid_runtime.core.arrays import Floats


def first_buffers(manifest: Manifest, start: Floats, goal: Floats, noise: Floats) -> Values:
    """The inputs of a program, for one sample of each query, with the task left to predict."""
    return {
        "start": np.ascontiguousarray(start),
        "goal": np.ascontiguousarray(goal),
        "given_task": np.zeros((len(start), len(manifest.tasks)), np.float32),
        "noise": np.ascontiguousarray(noise, np.float32),
        "query": np.arange(len(start), dtype=np.int32),
    }


def run_graph(
    program: Program, name: GraphName, graph: Graph, buffers: Values
) -> tuple[Values, list[Values]]:
    """Make every call of one graph. Returns the buffers that it wrote, and each call's inputs."""
    inputs, outputs = ([t.name for t in tensors] for tensors in (graph.inputs, graph.outputs))
    run = with_vectorised_mish(graph).evaluator(outputs, inputs)
    written: Values = {}
    feeds: list[Values] = []
    for call in (call for call in program.calls(with_once=True) if call.graph == name):
        known = {**program.constants, **buffers, **written}
        feeds.append({x: known[call.buffers[x]] for x in inputs})
        found = run(feeds[-1])
        written = {**written, **{call.buffers[y]: found[y] for y in outputs}}
    return written, feeds


def real_inputs(
    graphs: Mapping[GraphName, Graph], manifest: Manifest, start: Floats, goal: Floats
) -> dict[GraphName, list[Values]]:
    """Plan the queries, and keep the inputs of every call."""
    shape = (len(start), manifest.horizon, len(manifest.steps))
    buffers = first_buffers(manifest, start, goal, np.random.RandomState(0).standard_normal(shape))
    program, feeds = build_program(manifest), {}
    for name in manifest.pipeline:
        written, feeds[name] = run_graph(program, name, graphs[name], buffers)
        buffers = {**buffers, **written}
    return feeds
