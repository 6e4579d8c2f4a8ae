"""What a figure or a bug report must say about the machine."""

import platform
import re
import resource
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from mtid_runtime.backends.onnx_sessions import usable_cores
from mtid_runtime.backends.tensorrt import load_tensorrt, open_gpu
from mtid_runtime.errors import BackendError

_PACKAGES = ("mtid", "numpy", "onnxruntime", "pycuda", "cuda-bindings", "torch", "openvino")


def describe_machine(root: Path = Path("/")) -> dict[str, str]:
    processor = re.search(r"^model name\s*: (.*)", _read(root / "proc/cpuinfo"), re.MULTILINE)
    facts = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": f"{processor[1] if processor else platform.machine()}, {usable_cores()} cores",
        "gpu": "none usable",
        "python": platform.python_version(),
    }
    with suppress(BackendError):
        facts["gpu"] = open_gpu().name
    with suppress(BackendError):
        trt = load_tensorrt()
        facts["tensorrt"] = f"{trt.flavour} {trt.version}"
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    if release := _read(root / "etc/nv_tegra_release"):
        facts["board"] = _read(root / "proc/device-tree/model")
        facts["jetson_linux"] = release.splitlines()[0].lstrip("# ")
        facts["power_mode"] = _power_mode()
    return facts


def memory_mb() -> tuple[float, float]:
    """This process's resident memory now, and at its peak."""
    status = dict(re.findall(r"(Vm\w+):\s*(\d+) kB", _read(Path("/proc/self/status"))))
    if "VmHWM" in status:  # getrusage would include the peak of the process that started this one
        return int(status["VmRSS"]) * 1024 / 1e6, int(status["VmHWM"]) * 1024 / 1e6
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    return peak, peak


def _power_mode() -> str:
    tool = shutil.which("nvpmodel") or "/usr/sbin/nvpmodel"
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.run([tool, "-q"], capture_output=True, text=True, timeout=10).stdout
        if mode := re.search(r"Power Mode: *(.+)", output):
            return mode[1]
    return "unknown; try `sudo nvpmodel -q`"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n")
    except OSError:
        return ""
