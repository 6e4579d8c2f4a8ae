"""Have glibc keep freed memory, or hand it back. Elsewhere, these do nothing."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 * 2**20  # as high as glibc's own sliding threshold goes
_TRIM_EVERY_SECONDS = 0.005


def reuse_freed_memory() -> None:
    """For training, which would fault the same memory in at every update.

    This changes the settings of the whole process, so only a command may call it.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """For loading a graph, whose discarded copies of the weights would stay resident.

    A thread hands them back as they are freed, so no setting of the process changes.
    """
    if not (libc := _glibc()):
        yield
        return
    loaded = threading.Event()

    def trim() -> None:
        while not loaded.wait(_TRIM_EVERY_SECONDS):
            libc.malloc_trim(0)
        libc.malloc_trim(0)

    trimmer = threading.Thread(target=trim, name="mtid-trim", daemon=True)
    trimmer.start()
    try:
        yield
    finally:
        loaded.set()
        trimmer.join()


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
