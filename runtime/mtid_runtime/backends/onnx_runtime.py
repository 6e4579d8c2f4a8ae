"""The CPU back end."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mtid_runtime.backends.base import Backend, abandon
from mtid_runtime.backends.onnx_library import is_at_least, load_onnxruntime
from mtid_runtime.backends.onnx_sessions import (
    has_worker_threads,
    open_session,
    pool_is_shared,
    reported,
)
from mtid_runtime.backends.program import Call, computed_in
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import GraphName, Manifest
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.core.limits import check_threads
from mtid_runtime.core.precisions import INTEGER, SMALL_GRAPH_BYTES, Precision
from mtid_runtime.errors import BackendError

MAX_ROWS = 64
_MANY_ROWS = 8
_KEPT_SHAPES = 16


def cpu_paths(bundle: Bundle, precision: Precision) -> dict[GraphName, Path]:
    """Each graph's fastest file that the installed ONNX Runtime can run."""
    paths = bundle.graph_paths(precision)
    for graph, spec in bundle.manifest.graphs.items():
        file = spec.files[precision]
        if is_at_least(file.least_onnxruntime):
            paths[graph] = bundle.root / (file.cpu_path or file.path)
        elif file.cpu_path is None:
            raise BackendError(
                f"The {precision} graphs of {bundle.root} need ONNX Runtime "
                f"{file.least_onnxruntime} or later, and this is {load_onnxruntime().__version__}. "
                "Run `pip install --upgrade onnxruntime`, or plan in fp32."
            )
    return paths


class OnnxRuntimeBackend(Backend):
    """Buffers are allocated at load, and each call is bound to them once per batch shape."""

    name = "onnxruntime"
    device = "CPU"

    def __init__(
        self,
        manifest: Manifest,
        paths: Mapping[GraphName, Path],
        precision: Precision,
        threads: int | None = None,
    ) -> None:
        self._paths, self._threads = (
            dict(paths),
            None if threads is None else check_threads(threads),
        )
        self._sessions: dict[tuple[GraphName, int | None], Any] = {}
        self._bound: dict[tuple[int, int], list[tuple[Any, Any]]] = {}
        self._stamps = {graph: _stamp(path) for graph, path in paths.items()}
        super().__init__(manifest, precision, MAX_ROWS)
        # MatMulNBits sums a batch's last row in another order, and the next layer's rounding
        # magnifies that. Planned alone, a query cannot depend on its batch.
        files = (spec.files[precision] for spec in manifest.graphs.values())
        self._one_query_a_pass = any(file.least_onnxruntime and not file.cpu_path for file in files)
        # Loading briefly holds copies of a graph, so the largest goes first.
        for graph in sorted(paths, key=lambda graph: -paths[graph].stat().st_size):
            self._session(graph)
        self._host = {
            buffer: np.zeros(tensor.sized(MAX_ROWS), tensor.dtype)
            for buffer, tensor in self.program.buffers.items()
        } | self.program.constants
        self._execute(1, 1, with_once=True)

    def _session(self, graph: GraphName, rows: int = 1) -> Any:
        """Opened at load, and again at its first use after a fork.

        A small graph is faster on one thread. Its first large batch opens it again with more.
        """
        path = self._paths[graph]
        size = self.manifest.graphs[graph].files[self.precision].weight_bytes
        if computed_in(graph, self.precision) in INTEGER:  # a byte is then a weight's arithmetic
            size *= 4
        alone = size <= SMALL_GRAPH_BYTES and graph != "encoder" and not pool_is_shared()
        if alone and rows >= _MANY_ROWS:
            alone = _stamp(path) != self._stamps[graph]
        threads = 1 if alone else self._threads
        if (graph, threads) not in self._sessions:
            if _stamp(path) != self._stamps[graph]:
                raise BackendError(f"{path} has changed since it was loaded. Load it again.")
            self._sessions[graph, threads] = open_session(path, threads)
        return self._sessions[graph, threads]

    def _forked(self, mid_run: bool) -> None:
        if self._sessions and (mid_run or has_worker_threads(self._threads)):
            abandon((self._sessions, self._bound))
            self._sessions, self._bound = {}, {}

    def _execute(self, queries: int, rows: int, with_once: bool) -> None:
        with reported("run the plan"):
            calls = self._bound.pop((queries, rows), None) or [
                *(self._bind(call, queries, queries) for call in self.program.once),
                *(self._bind(call, rows, queries) for call in self.program.loop),
            ]
            self._bound[queries, rows] = calls
            if len(self._bound) > _KEPT_SHAPES:
                del self._bound[next(iter(self._bound))]
            for session, binding in calls[0 if with_once else len(self.program.once) :]:
                session.run_with_iobinding(binding)

    def _execute_call(self, index: int) -> None:
        session, binding = self._bound[1, 1][index]
        session.run_with_iobinding(binding)

    def _bind(self, call: Call, batch: int, queries: int) -> tuple[Any, Any]:
        session, spec = self._session(call.graph, batch), self.manifest.graphs[call.graph]
        binding = session.io_binding()
        for bind, tensors in (
            (binding.bind_input, spec.inputs),
            (binding.bind_output, spec.outputs),
        ):
            for tensor in tensors:
                array, shape = self._host[call.buffers[tensor.name]], tensor.sized(batch, queries)
                # Slicing and reshaping fail, where a raw pointer would overrun a smaller buffer.
                view = array[: shape[0]].reshape(shape)
                bind(tensor.name, "cpu", 0, view.dtype.type, shape, view.ctypes.data)
        return session, binding

    def _read(self, buffer: str) -> Array:
        return np.array(self._host[buffer][0])

    def _side_rows(self, graph: GraphName) -> int:
        return MAX_ROWS

    def _apply(self, graph: GraphName, inputs: Floats) -> Floats:
        (source,) = self.manifest.graphs[graph].inputs
        with reported(f"run the {graph}"):
            outputs: Floats = self._session(graph).run(None, {source.name: inputs})[0]
        return outputs

    def _release(self) -> None:
        self._bound.clear()
        self._sessions.clear()


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
