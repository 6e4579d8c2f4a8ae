"""Open ONNX Runtime sessions on the CPU, with the options and threads that suit a planner."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from mtid_runtime.backends.onnx_library import load_onnxruntime
from mtid_runtime.core.allocator import returning_freed_memory
from mtid_runtime.core.limits import check_threads
from mtid_runtime.errors import BackendError

_PROVIDERS = ["CPUExecutionProvider"]


class _Pool:
    threads: int | None = None  # set once a shared pool has been asked for
    configured = False
    started_in: int | None = None  # the process that has its threads


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_thread_pool(threads: int | None = None) -> None:
    """Run all ONNX Runtime sessions on one thread pool. Call it before any session is made.

    This holds for the whole process: ONNX Runtime then refuses sessions that do not set
    `use_per_session_threads = False`.
    """
    if not _Pool.configured:
        _Pool.threads = _thread_count(threads)
        if sys.modules.get("onnxruntime"):  # otherwise, when the first session opens
            _configure_pool(sys.modules["onnxruntime"])


def _configure_pool(onnxruntime: Any) -> None:
    wanted = _Pool.threads is not None and not _Pool.configured
    if wanted and hasattr(onnxruntime, "set_global_thread_pool_sizes"):
        onnxruntime.set_global_thread_pool_sizes(_Pool.threads, 1)
        _Pool.configured = True


def open_session(model: Path | bytes, threads: int | None = None) -> Any:
    onnxruntime = load_onnxruntime()
    _configure_pool(onnxruntime)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    if not _has_vnni():  # the fast x86 INT8 kernel would saturate; this picks the exact one
        options.add_session_config_entry("session.x64quantprecision", "1")
    if _Pool.configured:
        _Pool.started_in = _Pool.started_in or os.getpid()
        if _Pool.started_in != os.getpid() and _Pool.threads != 1:
            raise BackendError(
                "This process was forked, and the threads of `share_thread_pool` stayed in its "
                "parent. Fork before the first load, or use multiprocessing's spawn method."
            )
        options.use_per_session_threads = False
    else:
        options.intra_op_num_threads = _thread_count(threads)
        # Or an idle session's threads would spin on the cores that the next graph needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if isinstance(model, bytes):
        with reported("load a graph"):
            return onnxruntime.InferenceSession(model, options, _PROVIDERS)
    with reported(f"load {model}"), returning_freed_memory():
        # ONNX Runtime takes only paths that are valid Unicode.
        source = str(model) if str(model).isprintable() else model.read_bytes()
        return onnxruntime.InferenceSession(source, options, _PROVIDERS)


def pool_is_shared() -> bool:
    return _Pool.threads is not None


def has_worker_threads(threads: int | None) -> bool:
    """Whether sessions opened with `threads` depend on threads other than their caller's."""
    return (_Pool.threads if _Pool.configured else _thread_count(threads)) != 1


@cache
def _has_vnni() -> bool:
    processors = Path("/proc/cpuinfo")
    return processors.exists() and "_vnni" in processors.read_text()


def _thread_count(threads: int | None) -> int:
    if threads is not None:
        return check_threads(threads)
    # Zero lets ONNX Runtime count physical cores, but it would ignore `taskset`.
    return 0 if usable_cores() == os.cpu_count() else usable_cores()


@contextmanager
def reported(action: str) -> Iterator[None]:
    try:
        yield
    except BackendError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise BackendError(f"ONNX Runtime could not {action}: {error}") from error
