"""Find TensorRT or TensorRT-RTX, and turn its `False` and `None` into errors with a reason."""

import importlib
from collections import deque
from functools import cache
from typing import Any, TypeVar

from packaging.version import Version

from mtid_runtime.core.progress import log
from mtid_runtime.errors import BackendError

T = TypeVar("T")

_FLAVOURS = {
    "tensorrt": "TensorRT",
    "tensorrt_rtx": "TensorRT-RTX",
    "tensorrt_rtx_bindings": "TensorRT-RTX",
}


class TensorRT:
    """The module, with the one logger that TensorRT keeps for the life of the process."""

    def __init__(self, api: Any, flavour: str) -> None:
        self.api, self.flavour, self.version = api, flavour, str(api.__version__)
        self.messages: deque[str] = deque(maxlen=50)
        messages, warning = self.messages, int(api.ILogger.Severity.WARNING)

        class Logger(api.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                api.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= warning:
                    messages.append(message)
                    log.debug("%s: %s", flavour, message)

        self.logger = Logger()

    @property
    def portable(self) -> bool:
        """TensorRT-RTX builds without a GPU, for any RTX card. TensorRT builds for one GPU."""
        return self.flavour == "TensorRT-RTX"

    @property
    def release(self) -> tuple[int, ...]:
        return Version(self.version).release[:2]

    @property
    def sizes_scratch(self) -> bool:
        """From 10.1 on, a context is given its scratch memory by other calls, and with a size."""
        return self.portable or self.release >= (10, 1)

    def check(self, result: T | None, action: str, error: type[BackendError] = BackendError) -> T:
        if result is None or result is False:
            reason = " ".join(list(self.messages)[-5:]) or "it logged no reason."
            self.messages.clear()
            raise error(f"{self.flavour} could not {action}: {reason}")
        return result


def load_tensorrt() -> TensorRT:
    """TensorRT if it is installed, else TensorRT-RTX."""
    problem = "TensorRT is not installed."
    for module, flavour in _FLAVOURS.items():
        try:
            library = _library(importlib.import_module(module), flavour)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) != module or not isinstance(error, ModuleNotFoundError):
                problem = f"{flavour} is installed but does not load ({error})."
            if "libnvdla_compiler" in str(error):  # some JetPack 6.1 and 6.2 images lack it
                problem += " Run: sudo apt install nvidia-l4t-dla-compiler && sudo ldconfig"
            continue
        if not library.portable and library.release < (8, 6):
            raise BackendError(f"TensorRT {library.version} is too old; 8.6 or later is needed.")
        return library
    raise BackendError(problem)


_library = cache(TensorRT)
