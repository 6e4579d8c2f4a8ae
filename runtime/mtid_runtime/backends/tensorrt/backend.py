"""The GPU back end. Nothing leaves the device between the upload and the final scores."""

import math
import threading
import weakref
from contextlib import suppress

import numpy as np

from mtid_runtime.backends.base import Backend, abandon
from mtid_runtime.backends.onnx_runtime import MAX_ROWS
from mtid_runtime.backends.tensorrt.cpu_encoder import CpuEncoder
from mtid_runtime.backends.tensorrt.cuda import FORKED, load_driver, open_gpu
from mtid_runtime.backends.tensorrt.engine_store import (
    ANY_RTX_GPU,
    RTX_20_GPU,
    EngineStore,
    Platform,
)
from mtid_runtime.backends.tensorrt.lane import Lane, SideLane
from mtid_runtime.backends.tensorrt.library import load_tensorrt
from mtid_runtime.backends.tensorrt.plan_lane import PlanLane
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import GraphName
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.core.precisions import Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import BackendError, PlanningError

_TURING = (7, 5)


def why_unavailable() -> str | None:
    """What keeps this machine from running engines, if anything."""
    try:
        # Cheapest first: TensorRT's libraries and a CUDA context each take a lot of memory.
        load_driver()
        load_tensorrt()
        open_gpu()
    except BackendError as error:
        return str(error)
    return None


def current_platform() -> Platform:
    """What engines for this machine are built for. TensorRT-RTX needs no GPU to say."""
    trt = load_tensorrt()
    if not trt.portable:
        return Platform(trt.flavour, trt.version, open_gpu().name)
    with suppress(BackendError):
        if open_gpu().capability == _TURING:
            return Platform(trt.flavour, trt.version, RTX_20_GPU)
    return Platform(trt.flavour, trt.version, ANY_RTX_GPU)


class TensorRTBackend(Backend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, precision: Precision, with_encoder: bool = True) -> None:
        """Without the encoder's engine, `encode_on_cpu` has to follow."""
        trt, gpu, store = load_tensorrt(), open_gpu(), EngineStore(bundle, precision)
        self._inherited = False
        super().__init__(bundle.manifest, precision, max_rows=1)
        self.device, platform = gpu.name, current_platform()
        self.capture_failure: str | None = None
        self._plan = PlanLane(trt, gpu, store, self.program)
        graphs = [graph for graph in self._side_locks if with_encoder or graph != "encoder"]
        self._sides = {graph: SideLane(trt, gpu, store) for graph in graphs}
        self._cpu_encoder: CpuEncoder | None = None
        lanes = [(self._plan, self._lock)]
        sides = [(lane, self._side_locks[graph]) for graph, lane in self._sides.items()]
        # Also runs when the back end is collected, or the interpreter exits, without close().
        self._finalizer = weakref.finalize(self, _close, [*lanes, *sides])
        try:
            for graph, lane in self._sides.items():
                lane.load(graph, platform)
            if self.manifest.pipeline:
                self._load_plan(platform)
        except BaseException:
            self._finalizer()
            raise
        self.records = {g: r for lane, _ in (*lanes, *sides) for g, r in lane.records.items()}

    def encode_on_cpu(self, encoder: CpuEncoder) -> None:
        """Release the encoder's engine, if it was loaded. The others are not touched."""
        with self._exclusive("encoder"):
            self._cpu_encoder = encoder
            if "encoder" in self._sides:
                self._sides.pop("encoder").close()
                del self.records["encoder"]

    def trace_batches(self, start: Floats, goal: Floats, noise: Floats) -> list[dict[str, Array]]:
        """Each size has kernels of its own, so every row of each is filled with these queries."""
        count, traces = len(start), list[dict[str, Array]]()
        for size in self._plan.sizes[1:]:
            passes = np.resize(np.arange(count), (math.ceil(count / size), size))
            traced = [self._trace_pass(start[rows], goal[rows], noise[rows]) for rows in passes]
            joined = {name: np.concatenate([each[name] for each in traced]) for name in traced[0]}
            # The last of these windows ends at the last row, and may overlap the one before.
            for first in {*range(0, passes.size - count, count), passes.size - count}:
                window = np.roll(np.arange(first, first + count), first)
                traces.append({name: values[window] for name, values in joined.items()})
        return traces

    def _trace_pass(self, start: Floats, goal: Floats, noise: Floats) -> dict[str, Array]:
        with self._exclusive():
            self.run(start, goal, noise[:, None])
            return {buffer: self._plan.read(buffer, len(start)) for buffer in self._traced}

    def _load_plan(self, platform: Platform) -> None:
        self._plan.load(platform)
        self.capture_failure = self._plan.capture()
        if self.capture_failure:
            log.warning(
                "Plans are enqueued call by call, with no CUDA graph: %s", self.capture_failure
            )
        self.max_rows = self._plan.max_rows
        self._host = self._plan.buffers.host

    def _check_open(self) -> None:
        super()._check_open()
        if self._inherited:
            raise PlanningError(FORKED)
        if not self._finalizer.alive:
            raise PlanningError("The planner is closed, because the interpreter is exiting.")

    def _execute(self, queries: int, rows: int, with_once: bool) -> None:
        self._plan.run(queries, rows, with_once)

    def _execute_call(self, index: int) -> None:
        self._plan.run_call(self.program.calls(with_once=True)[index])

    def _read(self, buffer: str) -> Array:
        return np.array(self._plan.read(buffer, 1)[0])

    def _side_rows(self, graph: GraphName) -> int:
        return self._sides[graph].max_rows if graph in self._sides else MAX_ROWS

    def _apply(self, graph: GraphName, inputs: Floats) -> Floats:
        if graph == "encoder" and self._cpu_encoder:
            return self._cpu_encoder.apply(inputs)
        return self._sides[graph].apply(inputs)

    def _forked(self, mid_run: bool) -> None:
        self._inherited = True
        abandon(vars(self).copy())
        if hasattr(self, "_finalizer"):  # another thread may have been loading it
            self._finalizer.detach()

    def _release(self) -> None:
        self._cpu_encoder = None
        self._finalizer()


def _close(lanes: "list[tuple[Lane, threading.RLock]]") -> None:
    for lane, lock in lanes:
        with lock:
            lane.close()
