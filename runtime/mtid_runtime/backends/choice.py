"""Open the back end that was asked for, or the best one that can run."""

import importlib.util
import logging
import sys
import warnings

from mtid_runtime.backends.base import Backend
from mtid_runtime.backends.onnx_runtime import OnnxRuntimeBackend, cpu_paths
from mtid_runtime.backends.tensorrt import has_gpu, open_proven, why_unavailable
from mtid_runtime.bundle import ENGINES, Bundle
from mtid_runtime.core.precisions import PRECISIONS
from mtid_runtime.core.progress import log
from mtid_runtime.errors import BackendError, InputError, MtidWarning


def open_backend(
    bundle: Bundle, name: str = "auto", precision: str | None = None, threads: int | None = None
) -> Backend:
    """A back end asked for by name runs or fails. Only `auto` falls back, and it says why.

    The one exception is a video encoder whose engine has failed: it runs on the CPU.
    """
    if name == "auto":
        return _open_best(bundle, precision, threads)
    if name not in PRECISIONS:
        raise InputError(f"There is no back end {name!r}; choose auto, {' or '.join(PRECISIONS)}.")
    if name == "onnxruntime" and precision is None and bundle.manifest.fast:
        precision = bundle.manifest.fast.precision
    chosen = bundle.choose_precision(precision, PRECISIONS[name])
    if name == "onnxruntime":
        return OnnxRuntimeBackend(bundle.manifest, cpu_paths(bundle, chosen), chosen, threads)
    require_tensorrt()
    return open_proven(bundle, chosen, threads)


def require_tensorrt() -> None:
    if reason := why_unavailable():
        raise BackendError(
            f"The tensorrt back end cannot run here. {reason} To plan on the CPU, use the "
            "onnxruntime back end."
        )


def _open_best(bundle: Bundle, precision: str | None, threads: int | None) -> Backend:
    wanted = {precision} if precision else set(bundle.manifest.precisions)
    cpu_only = f"{' or '.join(sorted(wanted)).upper()} is for the CPU."
    reason = why_unavailable() if wanted & set(PRECISIONS["tensorrt"]) else cpu_only
    backend = None
    if reason is None:
        try:
            backend = open_backend(bundle, "tensorrt", precision)
            reason = f"{backend.device} has up-to-date engines."
        except BackendError as error:
            reason = str(error)
            warnings.warn(f"There is a GPU, but planning on the CPU. {error}", MtidWarning, 4)
    backend = backend or open_backend(bundle, "onnxruntime", precision, threads)
    backend.reason = reason
    level = logging.INFO if _engines_could_run(bundle) else logging.DEBUG
    log.log(level, "Using %s in %s: %s", backend.name, backend.precision, reason)
    return backend


def _engines_could_run(bundle: Bundle) -> bool:
    """With engines and TensorRT but no GPU in sight, a container was probably started wrongly."""
    if has_gpu():
        return True
    installed = sys.modules.get("tensorrt") or importlib.util.find_spec("tensorrt")
    return bool(installed) and (bundle.root / ENGINES).is_dir()
