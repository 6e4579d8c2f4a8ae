"""A plan's program on the GPU, captured as CUDA graphs."""

from functools import partial
from typing import Literal

import numpy as np

from mtid_runtime.backends.program import INPUTS, OUTPUTS, Call, Program
from mtid_runtime.backends.tensorrt.cuda import Gpu
from mtid_runtime.backends.tensorrt.cuda_graph import CudaGraph
from mtid_runtime.backends.tensorrt.engine_store import EngineStore, Platform
from mtid_runtime.backends.tensorrt.lane import Lane
from mtid_runtime.backends.tensorrt.library import TensorRT
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.errors import BackendError

Stage = Literal["once", "loop"]  # the program's calls for each query, and for each sample


class PlanLane(Lane):
    """A captured graph freezes its execution contexts' shapes, so shapes never change here.

    Each engine has a context for each of `sizes`, and each stage a capture. The two stages choose
    their sizes apart: one by the queries, the other by their samples.
    """

    def __init__(self, trt: TensorRT, gpu: Gpu, store: EngineStore, program: Program) -> None:
        super().__init__(trt, gpu, store)
        self._program = program
        self._stages: dict[Stage, list[Call]] = {"once": program.once}
        if program.loop:
            self._stages["loop"] = program.loop
        self._graphs: dict[tuple[Stage, int], CudaGraph] = {}

    @property
    def sizes(self) -> list[int]:
        """Powers of two and the largest batch, so that padding never doubles the rows."""
        return [2**power for power in range((self.max_rows - 1).bit_length())] + [self.max_rows]

    def load(self, platform: Platform) -> None:
        """Deserialise the engines, allocate every buffer, and run each size once."""
        pipeline = self._store.bundle.manifest.pipeline
        with self._gpu.current():
            self._open(pipeline, platform)
            self._allocate(self._program.buffers)
            for graph in pipeline:
                for size in self.sizes:
                    self._add_context(graph, size)
        with self._working():
            for name, value in self._program.constants.items():
                self.buffers.host[name][:] = value
                self.buffers.upload(name, len(value))
        for size in self.sizes:
            self.run(size, size, with_once=True)

    def capture(self) -> str | None:
        """Capture each stage at each size as a CUDA graph, or return why that failed."""
        enqueued = {size: self._probe(size, seed=size) for size in self.sizes}
        # Or a capture that lacks a call would find that call's results still in place.
        self._probe(self.max_rows, seed=0)
        try:
            for size, expected in enqueued.items():
                for stage in self._stages:
                    with self._working() as stream:
                        enqueue = partial(self._enqueue, stage, size)
                        self._graphs[stage, size] = CudaGraph(stream.handle, enqueue)
                if not np.allclose(self._probe(size, size), expected, 1e-3, 1e-3, equal_nan=True):
                    raise BackendError("the captured graph gives other scores than the calls do.")
        except BackendError as error:
            with self._gpu.current():
                self._close_graphs()
            return str(error)
        return None

    def run(self, queries: int, rows: int, with_once: bool) -> None:
        """Launch each stage at the least size that holds its rows, and wait once."""
        with self._working():
            if with_once:
                self._launch("once", queries)
            if "loop" in self._stages:
                self._launch("loop", rows)

    def run_call(self, call: Call) -> None:
        with self._working():
            self._call(call, 1)

    def read(self, buffer: str, rows: int) -> Array:
        with self._working():
            self.buffers.download(buffer, rows)
        return np.array(self.buffers.host[buffer][:rows])

    def _release(self) -> None:
        self._close_graphs()
        super()._release()

    def _launch(self, stage: Stage, rows: int) -> None:
        size = next(size for size in self.sizes if size >= rows)
        if (stage, size) in self._graphs:
            self._graphs[stage, size].launch()
        else:
            self._enqueue(stage, size)

    def _enqueue(self, stage: Stage, size: int) -> None:
        """Padding rows hold earlier requests. Their `query` is in range: row n's is at most n."""
        used = {buffer for call in self._stages[stage] for buffer in call.buffers.values()}
        for buffer in filter(used.__contains__, INPUTS):
            self.buffers.upload(buffer, size)
        for call in self._stages[stage]:
            self._call(call, size)
        for buffer in filter(used.__contains__, OUTPUTS):
            self.buffers.download(buffer, size)

    def _probe(self, size: int, seed: int) -> Floats:
        """The scores of `size` random queries."""
        random = np.random.RandomState(seed)
        for name in ("start", "goal", "noise"):
            if name in self.buffers.host:
                shape = self._program.buffers[name].sized(size)
                self.buffers.host[name][:size] = random.standard_normal(shape)
        if "query" in self.buffers.host:
            self.buffers.host["query"][:size] = np.arange(size)
        self.run(size, size, with_once=True)
        return np.array(self.buffers.host["scores"][:size])

    def _close_graphs(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].close()
