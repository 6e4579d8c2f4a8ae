"""`pycuda.driver`, as far as its C++ wrapper defines the calls that a planner may use."""

import threading
from types import ModuleType

import numpy as np

from tests.simulator.device import POISON, Memory, Queue, Work


def make_driver(device):
    driver = ModuleType("pycuda.driver")
    driver.Error = type("Error", (Exception,), {})
    for name in ("MemoryError", "LogicError", "LaunchError", "RuntimeError"):
        setattr(driver, name, type(name, (driver.Error,), {}))

    def init(flags=0):
        if not device.present:
            raise driver.RuntimeError("cuInit failed: no CUDA-capable device is detected")

    class Context:
        def push(self):
            device.pushed[threading.get_ident()] += 1

        @staticmethod
        def pop():
            device.require(device.current, "context: pop with no context current in this thread")
            device.pushed[threading.get_ident()] -= 1

    class Device:
        def __init__(self, ordinal):
            pass

        def name(self):
            return device.name

        def compute_capability(self):
            return device.capability

        def retain_primary_context(self):
            return Context()

    class Stream:
        def __init__(self, flags=0):
            self.handle = None
            device.enter("Stream")
            self.handle = max(device.queues) + 1
            device.queues[self.handle] = Queue()
            device.alive["streams"] += 1

        def synchronize(self):
            device.synchronize(self.handle)
            if device.fails("synchronize"):
                raise driver.LaunchError("cuStreamSynchronize failed: unspecified launch failure")

        def __del__(self):
            if self.handle is not None:
                pending = device.queues.pop(self.handle).pending
                device.note(not pending, "lifetime: stream destroyed with work queued")
                device.alive["streams"] -= 1

    class DeviceAllocation:
        def __init__(self, memory):
            self._memory = memory

        def __int__(self):
            return self._memory.address

        def free(self):
            device.release(self._memory)

    class PagelockedHostAllocation(bytearray):
        def free(self):
            device.release(self.memory)
            self.memory.data[:] = POISON

    def mem_alloc(size):
        device.enter("mem_alloc", unsafe_in_capture=True)
        device.require(type(size) is int and size > 0, "type: a size must be a positive int")
        if device.fails("mem_alloc"):
            raise driver.MemoryError("cuMemAlloc failed: out of memory")
        return DeviceAllocation(device.allocate(size))

    def pagelocked_empty(shape, dtype):
        device.enter("pagelocked_empty", unsafe_in_capture=True)
        if device.fails("pagelocked_empty"):
            raise driver.MemoryError("cuMemHostAlloc failed: out of memory")
        base = PagelockedHostAllocation([POISON] * int(np.prod(shape) * np.dtype(dtype).itemsize))
        array = np.ndarray(shape, dtype, base)
        base.memory = Memory(array.ctypes.data, array.reshape(-1).view(np.uint8))
        device.pinned.append(base.memory)
        return array

    def spans(call, host, address):
        device.enter(call)
        device.require(host.flags.c_contiguous, "type: a host array must be contiguous")
        pinned = [m for m in device.pinned if 0 <= host.ctypes.data - m.address < len(m.data)]
        device.require(pinned, "stream order: an asynchronous copy needs pinned host memory")
        device.require(not pinned[0].freed, "lifetime: use of freed memory")
        memory, offset = device.locate(int(address), host.nbytes)
        on_device = memory.data[offset : offset + host.nbytes]
        return host.reshape(-1).view(np.uint8), on_device, [memory, pinned[0]], offset

    def memcpy_htod_async(dest, src, stream=None):
        host, on_device, uses, offset = spans("memcpy_htod_async", src, dest)
        when_queued = np.empty_like(host)

        def run():
            same = np.array_equal(host, when_queued)
            device.require(same, "stream order: host buffer changed before its copy ran")
            on_device[:] = host
            device.volume["uploaded bytes"] += host.nbytes
            if src.dtype != np.uint8:
                uses[0].types[offset] = src.dtype

        work = Work("upload", run, uses, lambda: np.copyto(when_queued, host))
        device.submit(stream.handle if stream else 0, work)

    def memcpy_dtoh_async(dest, src, stream=None):
        host, on_device, uses, _ = spans("memcpy_dtoh_async", dest, src)
        work = Work("download", lambda: np.copyto(host, on_device), uses, lambda: host.fill(POISON))
        device.submit(stream.handle if stream else 0, work)

    calls = (init, mem_alloc, pagelocked_empty, memcpy_htod_async, memcpy_dtoh_async)
    for public in (Context, Device, Stream, *calls):
        setattr(driver, public.__name__, public)
    return driver
