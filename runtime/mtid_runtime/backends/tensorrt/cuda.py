"""Everything that touches pycuda: the primary context, one stream, and memory."""

import importlib
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mtid_runtime.core.arrays import Array
from mtid_runtime.errors import BackendError

ALIGNMENT = 256
_NON_BLOCKING = 1  # so that work on the default stream cannot stall or break a capture
_DEVICES = Path("/dev")
_GPU_NODES = ("nvidia[0-9]*", "nvhost-gpu", "nvgpu")  # of a card, and of a Jetson
FORKED = (
    "CUDA was started before this process was forked, and cannot be used in a child. Fork "
    "before the first load, or use multiprocessing's spawn method."
)

Layout = Mapping[str, tuple[tuple[int, ...], str]]  # shape and dtype by buffer


class Gpu:
    """Device 0 and its primary context, which PyTorch and TensorRT share."""

    def __init__(self, driver: Any) -> None:
        self.driver, self.process = driver, os.getpid()
        try:
            driver.init()
            device = driver.Device(0)
            self.capability = major, minor = device.compute_capability()
            self.name = f"{device.name()} (SM {major}.{minor})"
            # Held for the life of the process: pycuda's detach() leaves a primary context pushed.
            self._context = device.retain_primary_context()
        except driver.Error as error:
            raise BackendError(f"CUDA finds no usable GPU ({error}).") from None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current in the calling thread, and turn CUDA's errors into ours."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()
        except self.driver.Error as error:
            raise BackendError(f"CUDA failed on {self.name}: {error}") from None


def open_gpu() -> Gpu:
    gpu = _gpu(load_driver())
    if gpu.process != os.getpid():
        raise BackendError(FORKED)
    return gpu


def has_gpu() -> bool:
    """Whether there is an NVIDIA GPU, even if what we need to use it is missing or broken."""
    with suppress(BackendError):
        _gpu(load_driver())
        return True
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(any(_DEVICES.glob(node)) for node in _GPU_NODES)


def load_driver() -> Any:
    try:
        return importlib.import_module("pycuda.driver")
    except Exception as error:  # a NumPy mismatch may be any of several kinds
        raise BackendError(_why_not_imported(error)) from None


def _why_not_imported(error: Exception) -> str:
    missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    if missing in ("pycuda", "pycuda.driver"):
        return (
            "pycuda is not installed; on a machine with a GPU, with nvcc on the PATH, run: "
            'pip install ".[jetson]".'
        )
    if "libcuda.so" in str(error):
        return f"pycuda cannot load the CUDA driver ({error})."
    rebuild = "pip install --force-reinstall --no-deps --no-cache-dir pycuda"
    if any(sign in str(error).lower() for sign in ("numpy", "_array_api")):
        fix = f"It was built for another NumPy than {np.__version__}. Upgrade pip, then run: "
        fix += rebuild
    elif "cannot open shared object" in str(error):
        fix = "Add /usr/local/cuda/lib64 to LD_LIBRARY_PATH or, after an upgrade of CUDA, run: "
        fix += rebuild
    elif missing and not missing.startswith("pycuda."):
        fix = 'A package that it needs is missing; run: pip install ".[jetson]"'
    else:
        fix = f"With nvcc on the PATH, build it again: {rebuild}"
    return f"pycuda is installed but does not import ({type(error).__name__}: {error}). {fix}"


_gpu = cache(Gpu)


class Stream:
    """One stream and the memory that it works on. Use it inside `Gpu.current`."""

    def __init__(self, gpu: Gpu) -> None:
        self.driver = gpu.driver
        self.raw = gpu.driver.Stream(_NON_BLOCKING)
        self.handle = int(self.raw.handle)
        self._allocations: list[Any] = []

    def allocate_device(self, size: int) -> int:
        self._allocations.append(self.driver.mem_alloc(size))
        return int(self._allocations[-1])

    def allocate_pinned(self, size: int) -> Array:
        array: Array = self.driver.pagelocked_empty(size, np.uint8)
        self._allocations.append(array.base)
        array[:] = 0
        return array

    def synchronize(self) -> None:
        self.raw.synchronize()

    def drain(self) -> None:
        """Wait for whatever is still queued after a failure, which has been reported already."""
        with suppress(self.driver.Error):
            self.raw.synchronize()

    def close(self) -> None:
        while self._allocations:
            self._allocations.pop().free()
        self.raw = None  # pycuda destroys a stream with its last reference


class Buffers:
    """Named buffers in one allocation on the device, each with its twin in pinned memory."""

    def __init__(self, stream: Stream, layout: Layout) -> None:
        spans, size = {}, 0
        for name, (shape, dtype) in layout.items():
            spans[name] = slice(size, size + math.prod(shape) * np.dtype(dtype).itemsize)
            size = -(-spans[name].stop // ALIGNMENT) * ALIGNMENT
        self._stream = stream
        device, pinned = stream.allocate_device(size), stream.allocate_pinned(size)
        self.addresses = {name: device + span.start for name, span in spans.items()}
        self.host = {
            name: pinned[spans[name]].view(dtype).reshape(shape)
            for name, (shape, dtype) in layout.items()
        }

    def upload(self, name: str, rows: int) -> None:
        """Queue a copy of a buffer's first rows."""
        copy = self._stream.driver.memcpy_htod_async
        copy(self.addresses[name], self.host[name][:rows], self._stream.raw)

    def download(self, name: str, rows: int) -> None:
        copy = self._stream.driver.memcpy_dtoh_async
        copy(self.host[name][:rows], self.addresses[name], self._stream.raw)
