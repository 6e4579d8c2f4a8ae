"""A plan as a fixed list of graph calls over named buffers. Every back end runs this list."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtid_runtime.backends.ddim import ddim_steps
from mtid_runtime.bundle.manifest import GraphName, Manifest, Tensor
from mtid_runtime.core.arrays import Array
from mtid_runtime.core.precisions import INTEGER, Precision

INPUTS = ("start", "goal", "given_task", "noise", "query")
OUTPUTS = ("task_logits", "scores")


class Call(NamedTuple):
    graph: GraphName
    buffers: dict[str, str]  # the buffer behind each of the graph's tensors


@dataclass(frozen=True)
class Program:
    buffers: dict[str, Tensor]
    constants: dict[str, Array]  # the buffers that are filled at load
    once: list[Call]  # for each query
    loop: list[Call]  # for each sample; empty for a model that plans in one pass

    def calls(self, with_once: bool) -> list[Call]:
        return self.once + self.loop if with_once else self.loop


def computed_in(graph: GraphName, precision: Precision) -> Precision:
    """The guide is too small to gain, and a quantised encoder would drift from its training."""
    return (
        "fp32" if graph == "guide" or (graph == "encoder" and precision in INTEGER) else precision
    )


def build_program(manifest: Manifest) -> Program:
    program = Program({}, {}, [], [])

    def call(graph: GraphName, **renamed: str) -> Call:
        spec = manifest.graphs[graph]
        tensors = {renamed.get(t.name, t.name): t for t in spec.inputs + spec.outputs}
        program.buffers.update(tensors)
        return Call(graph, {tensor.name: buffer for buffer, tensor in tensors.items()})

    program.once.extend(call(graph) for graph in manifest.pipeline if graph != "denoise")
    steps = ddim_steps(manifest.schedule) if manifest.schedule else []
    # The state alternates between two buffers, since a graph may not write where it reads.
    states = ["noise", *(f"state{index % 2}" for index in range(len(steps) - 1)), "scores"]
    for index, step in enumerate(steps):
        time, update = f"time{index}", f"update{index}"
        program.constants[time] = np.array([step.time], np.int32)
        program.constants[update] = np.array([step.keep, step.gain, step.unmasked], np.float32)
        x, x_next = states[index : index + 2]
        program.loop.append(call("denoise", x=x, x_next=x_next, time=time, update=update))
    return program
