"""The GPU back end. Nothing leaves the device between the upload and the final scores."""

import threading
import weakref

import numpy as np

from mtid_runtime.backends.base import Backend, abandon
from mtid_runtime.backends.tensorrt.cuda import FORKED, load_driver, open_gpu
from mtid_runtime.backends.tensorrt.engine_store import ANY_RTX_GPU, EngineStore, Platform
from mtid_runtime.backends.tensorrt.lane import Lane, SideLane
from mtid_runtime.backends.tensorrt.library import TensorRT, load_tensorrt
from mtid_runtime.backends.tensorrt.plan_lane import PlanLane
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import GraphName
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.core.precisions import Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import BackendError, PlanningError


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


def current_platform(trt: TensorRT) -> Platform:
    return Platform(trt.flavour, trt.version, ANY_RTX_GPU if trt.portable else open_gpu().name)


class TensorRTBackend(Backend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, precision: Precision) -> None:
        trt, gpu, store = load_tensorrt(), open_gpu(), EngineStore(bundle, precision)
        self._inherited = False
        super().__init__(bundle.manifest, precision, max_rows=1)
        self.device, platform = gpu.name, current_platform(trt)
        self.capture_failure: str | None = None
        self._plan = PlanLane(trt, gpu, store, self.program)
        self._sides = {graph: SideLane(trt, gpu, store) for graph in self._side_locks}
        lanes = [(self._plan, self._lock)]
        sides = [(self._sides[graph], lock) for graph, lock in self._side_locks.items()]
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

    def _load_plan(self, platform: Platform) -> None:
        self._plan.load(platform)
        self.capture_failure = self._plan.capture()
        if self.capture_failure:
            log.warning(
                "Plans are enqueued call by call, with no CUDA graph: %s", self.capture_failure
            )
        self.max_rows = self._plan.max_rows
        self._host = self._plan.blocks["inputs"].host | self._plan.blocks["outputs"].host

    def _check_open(self) -> None:
        super()._check_open()
        if self._inherited:
            raise PlanningError(FORKED)
        if not self._finalizer.alive:
            raise PlanningError("The planner is closed, because the interpreter is exiting.")

    def _execute(self, queries: int, rows: int, with_once: bool) -> None:
        self._plan.run(rows, with_once)

    def _execute_call(self, index: int) -> None:
        self._plan.run_call(self.program.calls(with_once=True)[index])

    def _read(self, buffer: str) -> Array:
        if buffer in self._host:
            return np.array(self._host[buffer][0])
        self._plan.download_scratch()
        return np.array(self._plan.blocks["scratch"].host[buffer][0])

    def _side_rows(self, graph: GraphName) -> int:
        return self._sides[graph].max_rows

    def _apply(self, graph: GraphName, inputs: Floats) -> Floats:
        return self._sides[graph].apply(inputs)

    def _forked(self, mid_run: bool) -> None:
        self._inherited = True
        abandon(vars(self).copy())
        if hasattr(self, "_finalizer"):  # another thread may have been loading it
            self._finalizer.detach()

    def _release(self) -> None:
        self._finalizer()


def _close(lanes: "list[tuple[Lane, threading.RLock]]") -> None:
    for lane, lock in lanes:
        with lock:
            lane.close()
