"""TensorRT's runtime. Parents are held weakly, as in C++, so that the order of release shows."""

import itertools
import json
import math
import threading
import weakref
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import onnxruntime

from tests.simulator.device import Work

SCRATCH = 4096  # bytes that a context needs


@lru_cache(maxsize=16)
def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options)


def runtime_classes(device, trt, major):
    class Owned:
        def _born(self, parent):
            self._parent, self._children = weakref.ref(parent), 0
            parent._children = getattr(parent, "_children", 0) + 1
            device.alive[type(self).__name__] += 1

        def _error(self, message, result=None):
            logger = self._parent()
            while isinstance(logger, Owned):
                logger = logger._parent()
            device.require(logger is not None, "lifetime: the logger is gone")
            logger.log(trt.ILogger.Severity.ERROR, message)
            return result

        def __del__(self):
            if not hasattr(self, "_parent"):
                return
            kind, parent = type(self).__name__, self._parent()
            device.note(device.current, f"context: {kind} destroyed with no context current")
            device.note(parent is not None and not self._children, f"lifetime: {kind} out of order")
            device.alive[kind] -= 1
            if parent is not None:
                parent._children -= 1

    class Runtime(Owned):
        def __init__(self, logger):
            device.enter("Runtime")
            device.require(logger._initialised, "type: ILogger.__init__ was not called")
            self._born(logger)

        def deserialize_cuda_engine(self, serialized_engine):
            device.enter("deserialize_cuda_engine", unsafe_in_capture=True)
            header, _, model = bytes(serialized_engine).partition(b"\n")
            settings = json.loads(header)
            if device.fails("deserialize_cuda_engine"):
                return self._error("simulated deserialisation failure")
            target = "SM75" * (device.capability == (7, 5)) if device.rtx else device.name
            if settings["platform"] != [trt.__version__, target]:
                return self._error("the engine is for another platform")
            return ICudaEngine(self, settings, _session(model))

    class ICudaEngine(Owned):
        def __init__(self, runtime, settings, session):
            self._born(runtime)
            self._settings, self._session = settings, session
            self._inputs = {tensor.name: tensor for tensor in session.get_inputs()}
            self._outputs = {tensor.name: tensor for tensor in session.get_outputs()}
            self._types = {
                name: np.dtype(np.int32 if "int32" in tensor.type else np.float32)
                for name, tensor in (self._inputs | self._outputs).items()
            }

        def get_tensor_dtype(self, name):
            return getattr(trt, self._types[name].name)

        def _context(self, strategy, config=None):
            device.enter("create_execution_context", unsafe_in_capture=True)
            if device.fails("create_execution_context"):
                return self._error("out of memory")
            return IExecutionContext(self, config, own_scratch=strategy != "USER_MANAGED")

        if major < 11:
            device_memory_size = SCRATCH

            def create_execution_context_without_device_memory(self):
                return self._context("USER_MANAGED")

        if major > 8:
            device_memory_size_v2 = SCRATCH

        if device.rtx:

            def create_runtime_config(self):
                return IRuntimeConfig()

            def create_execution_context(self, runtime_config=None):
                return self._context(getattr(runtime_config, "_strategy", None), runtime_config)

        elif major > 8:

            def create_execution_context(self, strategy=None):
                return self._context(strategy and strategy.name)

    class IRuntimeConfig:
        __slots__ = ("__weakref__", "_strategy", "dynamic_shapes_kernel_specialization_strategy")

        def set_execution_context_allocation_strategy(self, strategy):
            self._strategy = strategy.name

    class IExecutionContext(Owned):
        def __init__(self, engine, config, own_scratch):
            self._born(engine)
            self._own_scratch, self._scratch = own_scratch, None
            device.volume["scratch of contexts"] += SCRATCH * own_scratch
            strategy = getattr(config, "dynamic_shapes_kernel_specialization_strategy", None)
            self._eager = strategy is not None and strategy.name == "EAGER"
            self._config = config and weakref.ref(config)
            self._addresses = {}
            self._profile = -1 if major == 8 and engine._children > 1 else 0
            self._state = SimpleNamespace(shapes={}, finished=None, thread=None, queued=0)

        active_optimization_profile = property(lambda self: self._profile)
        device_memory = property(None, lambda self, memory: setattr(self, "_scratch", memory))

        if major > 8:

            def set_device_memory(self, memory, size):
                device.require(size >= SCRATCH, "bounds: too little scratch memory")
                self._scratch = memory

        def set_optimization_profile_async(self, profile_index, stream_handle):
            device.queue(stream_handle)
            if not self._parent()._settings["sharing"]:
                self._error("profile 0 is in use by another context")
                raise RuntimeError("Error in set optimization profile async.")
            if profile_index >= len(self._parent()._settings["profiles"]):
                self._error("there is no such profile")
                raise RuntimeError("Error in set optimization profile async.")
            self._profile, self._state.shapes = profile_index, {}
            return True

        def set_input_shape(self, name, shape):
            if self._profile < 0:
                return self._error("no optimization profile is selected", False)
            engine = self._parent()
            fixed = [engine._inputs[name].shape] * 3
            low, _, high = engine._settings["profiles"][self._profile].get(name, fixed)
            inside = len(shape) == len(low) and all(
                map(lambda a, b, c: a <= b <= c, low, shape, high)
            )
            if device.fails("set_input_shape") or not inside:
                return self._error(f"{name} of shape {shape} is outside the profile", False)
            self._state.shapes = self._state.shapes | {name: tuple(shape)}
            return True

        def set_tensor_address(self, name, memory):
            device.require(type(memory) is int, "type: an address must be an int")
            device.require(memory % 256 == 0, "alignment: tensor address is not a multiple of 256")
            if device.fails("set_tensor_address") or name not in self._parent()._types:
                return self._error(f"cannot bind {name}", False)
            self._addresses[name] = memory
            return True

        def execute_async_v3(self, stream_handle):
            device.enter("execute_async_v3")
            engine, state, shapes = self._parent(), self._state, self._state.shapes
            device.require(engine and engine._parent(), "lifetime: the engine or runtime is gone")
            if device.fails("execute_async_v3"):
                return self._error("simulated enqueue failure", False)
            unset = set(engine._settings["profiles"][self._profile]) - set(shapes)
            if unset or set(engine._types) - set(self._addresses):
                return self._error("not all shapes and addresses are set", False)
            if device.queue(stream_handle).capture is not None:
                device.require(state.finished == shapes, "capture: no finished run at these shapes")
                fixed_memory = "REQUIRE_USER_ALLOCATION" in engine._settings["flags"]
                device.require(fixed_memory or not device.rtx, "capture: the engine may allocate")
                device.require(self._eager or not device.rtx, "capture: of fallback kernels")
            work = _work(engine, state, self._place(engine, shapes))
            if not self._own_scratch:
                device.require(self._scratch, "bounds: the context has no scratch memory")
                memory, _ = device.locate(self._scratch, SCRATCH)
                user = memory.types.setdefault("stream", stream_handle)
                device.require(user == stream_handle, "thread: two streams share scratch memory")
                work.uses.append(memory)
            state.profile = engine._settings["profiles"][self._profile]
            device.submit(stream_handle, work)
            return True

        def _place(self, engine, shapes):
            """Each tensor's allocation, offset and view."""
            sizes = {
                axis: size
                for name, shape in shapes.items()
                for axis, size in zip(engine._inputs[name].shape, shape, strict=True)
            }
            places, spans = {}, {}
            for name, tensor in (engine._inputs | engine._outputs).items():
                shape = [sizes[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
                address, size = self._addresses[name], 4 * math.prod(shape)
                memory, offset = device.locate(address, size)
                view = memory.data[offset : offset + size].view(engine._types[name]).reshape(shape)
                places[name], spans[name] = (memory, offset, view), (address, address + size)
            for one, other in itertools.product(engine._outputs, spans):
                apart = spans[one][1] <= spans[other][0] or spans[other][1] <= spans[one][0]
                device.require(apart or one == other, "bounds: an output overlaps another tensor")
            return places

        def __del__(self):
            device.note(not device.in_use(self._state), "lifetime: context destroyed while in use")
            device.note(not self._config or self._config(), "lifetime: runtime config is gone")
            super().__del__()

    def _work(engine, state, places):
        shapes, session, outputs = state.shapes, engine._session, list(engine._outputs)
        rows = len(places[outputs[0]][2])
        wrong = device.miscompiles(engine._settings | {"rows": rows})
        factors = device.corruption if wrong else {}

        def prepare():
            device.require(state.shapes == shapes, "capture: shapes changed since the capture")
            alone = not state.queued or state.thread == threading.get_ident()
            device.require(alone, "thread: an execution context serves two threads at once")
            state.thread, state.queued = threading.get_ident(), state.queued + 1

        def run():
            state.queued -= 1
            feed = {}
            for name, (memory, offset, view) in places.items():
                if name not in outputs:
                    written = memory.types.get(offset, view.dtype)
                    device.require(written == view.dtype, f"type: {name} was written as {written}")
                    feed[name] = view
            for name, value in zip(outputs, session.run(outputs, feed), strict=True):
                memory, offset, view = places[name]
                view[:], memory.types[offset] = value * factors.get(name, 1), view.dtype
            device.volume["computed rows"] += rows
            tuned_for = next(iter(state.profile.values()))[1][0]
            device.runs.append((outputs[0], rows, tuned_for))
            state.finished = shapes

        return Work("execute", run, [state, *(place[0] for place in places.values())], prepare)

    return (Runtime, ICudaEngine, IExecutionContext) + (IRuntimeConfig,) * device.rtx
