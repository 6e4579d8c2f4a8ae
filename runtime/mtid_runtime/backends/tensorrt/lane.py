"""Engines that run one after another on a stream of their own, from load to release."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from mtid_runtime.backends.program import Call
from mtid_runtime.backends.tensorrt.cuda import ALIGNMENT, Buffers, Gpu, Stream
from mtid_runtime.backends.tensorrt.engine_store import EngineRecord, EngineStore, Platform
from mtid_runtime.backends.tensorrt.library import TensorRT
from mtid_runtime.bundle.manifest import GraphName, Tensor
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import BackendError, EngineError


class Lane:
    """Lanes share nothing, so each may serve another thread.

    All TensorRT objects are held in these fields and never in a local variable, where a traceback
    would keep them alive beyond `close`.
    """

    def __init__(self, trt: TensorRT, gpu: Gpu, store: EngineStore) -> None:
        self._trt, self._gpu, self._store = trt, gpu, store
        self._specs = store.bundle.manifest.graphs
        self._stream: Stream | None = None
        self._runtime: Any = None
        self._engines: dict[GraphName, Any] = {}
        self._configs: dict[GraphName, Any] = {}  # TensorRT-RTX's; each outlives its contexts
        self._contexts: dict[tuple[GraphName, int], Any] = {}  # by the most rows that each runs
        self._scratch = (0, 0)  # address and size of the memory that the contexts use in turn
        self._buffers: Buffers | None = None
        self.records: dict[GraphName, EngineRecord] = {}
        self.max_rows = 1

    @property
    def buffers(self) -> Buffers:
        assert self._buffers is not None
        return self._buffers

    def close(self) -> None:
        """Release everything, each thing before what it depends on."""
        with suppress(BackendError), self._gpu.current():
            if self._stream is not None:
                self._stream.drain()
            self._release()

    def _release(self) -> None:
        self._contexts.clear()
        self._configs.clear()
        self._engines.clear()
        self._runtime = None
        self._buffers = None
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _open(self, graphs: tuple[GraphName, ...], platform: Platform) -> None:
        self._trt.messages.clear()
        self._stream = Stream(self._gpu)
        self._runtime = self._trt.check(self._trt.api.Runtime(self._trt.logger), "start")
        self.max_rows = min(self._load_engine(graph, platform) for graph in graphs)

    def _load_engine(self, graph: GraphName, platform: Platform) -> int:
        record, serialized = self._store.load(graph, platform)
        try:
            self._engines[graph] = self._trt.check(
                self._runtime.deserialize_cuda_engine(serialized), f"load the {graph} engine"
            )
        except BackendError as error:
            raise self._store.refusal(str(error), "--force") from None
        for tensor in self._specs[graph].inputs + self._specs[graph].outputs:
            found = self._engines[graph].get_tensor_dtype(tensor.name)
            if found != getattr(self._trt.api, np.dtype(tensor.dtype).name):
                raise EngineError(f"The {graph} engine's {tensor.name} is not {tensor.dtype}.")
        self.records[graph] = record
        return record.max_batch

    def _allocate(self, tensors: Mapping[str, Tensor]) -> None:
        assert self._stream is not None
        layout = {name: (t.sized(self.max_rows), t.dtype) for name, t in tensors.items()}
        self._buffers = Buffers(self._stream, layout)
        field = "device_memory_size_v2" if self._trt.sizes_scratch else "device_memory_size"
        size = max(ALIGNMENT, *(getattr(self._engines[graph], field) for graph in self._engines))
        self._scratch = self._stream.allocate_device(size), size

    def _add_context(self, graph: GraphName, rows: int) -> None:
        assert self._stream is not None
        check, key = self._trt.check, (graph, rows)
        self._contexts[key] = check(self._new_context(graph), f"make a context for {graph}")
        profile = self.records[graph].profile_for(rows)
        # A new context has the first profile, but in 8.6 only an engine's first context has.
        if self._contexts[key].active_optimization_profile != profile:
            try:
                self._contexts[key].set_optimization_profile_async(profile, self._stream.handle)
            except RuntimeError:  # the one call here that raises instead of returning False
                check(None, f"select the profile of {graph}")
        if self._trt.sizes_scratch:
            self._contexts[key].set_device_memory(*self._scratch)
        else:
            self._contexts[key].device_memory = self._scratch[0]
        self._shape(key, rows)

    def _new_context(self, graph: GraphName) -> Any:
        """One with no scratch memory of its own, which would be as large at every size."""
        api = self._trt.api
        if not self._trt.sizes_scratch:
            return self._engines[graph].create_execution_context_without_device_memory()
        ours = api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self._trt.portable:
            return self._engines[graph].create_execution_context(ours)
        if graph not in self._configs:
            self._configs[graph] = self._trt.check(
                self._engines[graph].create_runtime_config(), f"configure {graph}"
            )
            self._configs[graph].set_execution_context_allocation_strategy(ours)
            # By default it runs slow kernels while it compiles, and a capture would keep those.
            eager = api.DynamicShapesKernelSpecializationStrategy.EAGER
            self._configs[graph].dynamic_shapes_kernel_specialization_strategy = eager
        return self._engines[graph].create_execution_context(self._configs[graph])

    def _shape(self, key: tuple[GraphName, int], rows: int) -> None:
        for tensor in self._specs[key[0]].inputs:
            accepted = self._contexts[key].set_input_shape(tensor.name, tensor.sized(rows))
            self._trt.check(accepted, f"shape {key[0]}'s {tensor.name}")

    def _call(self, call: Call, rows: int) -> None:
        assert self._stream is not None
        check, key = self._trt.check, (call.graph, rows)
        for tensor, buffer in call.buffers.items():
            address = self.buffers.addresses[buffer]
            check(self._contexts[key].set_tensor_address(tensor, address), f"bind {tensor}")
        check(self._contexts[key].execute_async_v3(self._stream.handle), f"run {call.graph}")

    @contextmanager
    def _working(self) -> Iterator[Stream]:
        """Queue work and wait for it. After a failure too, no copy is left in flight."""
        assert self._stream is not None
        with self._gpu.current():
            try:
                yield self._stream
            except BaseException:
                self._stream.drain()
                raise
            self._stream.synchronize()


class SideLane(Lane):
    """A side graph. Nothing is captured, so its one context takes the shape of each request."""

    def load(self, graph: GraphName, platform: Platform) -> None:
        (source,), (result,) = self._specs[graph].inputs, self._specs[graph].outputs
        self._source, self._result = source.name, result.name
        self._whole = Call(graph, {name: name for name in (source.name, result.name)})
        with self._gpu.current():
            self._open((graph,), platform)
            self._allocate({tensor.name: tensor for tensor in (source, result)})
            self._add_context(graph, self.max_rows)
        for rows in (self.max_rows, 1):
            self.apply(np.zeros(source.sized(rows), np.float32))

    def apply(self, inputs: Floats) -> Floats:
        """Only the rows that were given are copied and computed."""
        source, result, rows = self._source, self._result, len(inputs)
        self.buffers.host[source][:rows] = inputs
        with self._working():
            self._shape((self._whole.graph, self.max_rows), rows)
            self.buffers.upload(source, rows)
            self._call(self._whole, self.max_rows)
            self.buffers.download(result, rows)
        return np.array(self.buffers.host[result][:rows])
