"""A plan's program on the GPU, captured as CUDA graphs."""

from functools import partial

import numpy as np

from mtid_runtime.backends.program import INPUTS, OUTPUTS, Call, Program
from mtid_runtime.backends.tensorrt.cuda import Gpu
from mtid_runtime.backends.tensorrt.cuda_graph import CudaGraph
from mtid_runtime.backends.tensorrt.engine_store import EngineStore, Platform
from mtid_runtime.backends.tensorrt.lane import Lane
from mtid_runtime.backends.tensorrt.library import TensorRT
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import BackendError


class PlanLane(Lane):
    """A captured graph freezes its execution contexts' shapes, so shapes never change here.

    Each engine has a context for one row and one for the largest batch, to which anything in
    between is padded.
    """

    def __init__(self, trt: TensorRT, gpu: Gpu, store: EngineStore, program: Program) -> None:
        super().__init__(trt, gpu, store)
        self._program = program
        self._graphs: dict[tuple[int, bool], CudaGraph] = {}

    def load(self, platform: Platform) -> None:
        """Deserialise the engines, allocate every buffer, and run each shape once."""
        pipeline = self._store.bundle.manifest.pipeline
        with self._gpu.current():
            self._open(pipeline, platform)
            self._allocate()
            for graph in pipeline:
                for rows in {1, self.max_rows}:
                    self._add_context(graph, rows)
        for name, value in self._program.constants.items():
            self.blocks["inputs"].host[name][:] = value
        for rows in {1, self.max_rows}:
            self.run(rows, with_once=True)

    def capture(self) -> str | None:
        """Capture every form of the plan as a CUDA graph, or return why that failed."""
        stages = (True, False) if self._program.loop else (True,)
        forms = [(rows, with_once) for with_once in stages for rows in {1, self.max_rows}]
        stream = np.random.RandomState(0)
        for name in {"start", "goal", "noise"} & set(self._addresses):
            shape = self.blocks["inputs"].host[name].shape
            self.blocks["inputs"].host[name][:] = stream.standard_normal(shape)
        enqueued = [self._scores(*form) for form in forms]
        try:
            for form in forms:
                with self._working() as working:
                    self._graphs[form] = CudaGraph(working.handle, partial(self._enqueue, *form))
            # TensorRT does not promise that several captures of one context replay correctly.
            for form, expected in zip(forms, enqueued, strict=True):
                if not np.allclose(self._scores(*form), expected, 1e-3, 1e-3, equal_nan=True):
                    raise BackendError("the captured graph gives other scores than the calls do.")
        except BackendError as error:
            with self._gpu.current():
                self._close_graphs()
            return str(error)
        return None

    def run(self, rows: int, with_once: bool) -> None:
        """One upload, every graph call, one download and one synchronisation."""
        form = (1 if rows == 1 else self.max_rows, with_once)
        with self._working():
            if form in self._graphs:
                self._graphs[form].launch()
            else:
                self._enqueue(*form)

    def run_call(self, call: Call) -> None:
        with self._working():
            self._call(call, 1)

    def download_scratch(self) -> None:
        with self._working():
            self.blocks["scratch"].download()

    def _release(self) -> None:
        self._close_graphs()
        super()._release()

    def _allocate(self) -> None:
        layouts: dict[str, dict[str, tuple[tuple[int, ...], str]]] = {}
        for name, tensor in self._program.buffers.items():
            uploaded = name in INPUTS or name in self._program.constants
            block = "inputs" if uploaded else "outputs" if name in OUTPUTS else "scratch"
            layouts.setdefault(block, {})[name] = (tensor.sized(self.max_rows), tensor.dtype)
        for block, layout in layouts.items():
            self._add_block(block, layout)

    def _enqueue(self, rows: int, with_once: bool) -> None:
        self.blocks["inputs"].upload()
        for call in self._program.calls(with_once):
            self._call(call, rows)
        self.blocks["outputs"].download()

    def _scores(self, rows: int, with_once: bool) -> Floats:
        self.blocks["outputs"].host["scores"][:] = np.nan
        self.run(rows, with_once)
        return np.array(self.blocks["outputs"].host["scores"][:rows])

    def _close_graphs(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].close()
