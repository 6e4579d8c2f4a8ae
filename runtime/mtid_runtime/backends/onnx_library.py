"""Import ONNX Runtime, only once it is needed, and only where that cannot abort the process."""

import importlib
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from packaging.version import Version

from mtid_runtime.core.extras import decline_telemetry
from mtid_runtime.errors import BackendError

_CPUS = Path("/sys/devices/system/cpu")
_SURVIVES_OFFLINE_CORES = "1.32"


def load_onnxruntime() -> Any:
    if platform.machine() == "aarch64":
        _check_cores()
    decline_telemetry()
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise BackendError(f"ONNX Runtime does not load ({error}). Install it again.") from None


def is_at_least(least: str | None) -> bool:
    return least is None or _reaches(load_onnxruntime().__version__, least)


def _reaches(installed: str, least: str) -> bool:
    """A nightly or vendor's build counts as the release that it is named after."""
    return Version(installed).release >= Version(least).release


def _check_cores() -> None:
    try:
        offline = _cores("present") - _cores("online")
    except OSError:
        return
    installed = _installed_version()
    if offline and not (installed and _reaches(installed, _SURVIVES_OFFLINE_CORES)):
        raise BackendError(
            f"CPU cores {', '.join(map(str, sorted(offline)))} are offline, and ONNX Runtime "
            f"{installed or 'of an unknown version'} would then abort this process. Choose a power "
            "mode with every core online (`sudo nvpmodel -m MODE`; see /etc/nvpmodel.conf), use "
            "the tensorrt back end, or install ONNX Runtime 1.32 or later, which needs Python 3.11."
        )


def _cores(state: str) -> set[int]:
    """The kernel lists cores as `0-3,6`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", (_CPUS / state).read_text())
    return {core for first, last in spans for core in range(int(first), int(last or first) + 1)}


def _installed_version() -> str | None:
    for distribution in ("onnxruntime", "onnxruntime-gpu"):
        with suppress(PackageNotFoundError):
            return version(distribution)
    return None
