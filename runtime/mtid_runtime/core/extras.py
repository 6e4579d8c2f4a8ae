"""Which extra installs which optional dependency, and what to settle before one is imported."""

import importlib
import os
from typing import Any

from mtid_runtime.errors import MissingExtraError

EXTRA_OF_MODULE = {
    "av": "video",
    "PIL": "video",
    "mcap": "robot-data",
    "pyarrow": "robot-data",
    "rosbags": "robot-data",
    "ruamel": "robot-data",
    "zstandard": "robot-data",
    "huggingface_hub": "all",
    "jinja2": "all",
    "markupsafe": "all",
    "matplotlib": "all",
    "onnx": "all",
    "openpyxl": "all",
    "pympi": "all",
    "torch": "all",
    "transformers": "all",
    "pycuda": "jetson",
    "fastapi": "serve",
    "prometheus_client": "serve",
    "starlette": "serve",
    "uvicorn": "serve",
}


def decline_telemetry() -> None:
    """ONNX Runtime reads this as it is imported, and would keep a device id in the home folder."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def missing_extra(error: ModuleNotFoundError) -> MissingExtraError | None:
    """The error that names the install line, if an extra provides the missing module."""
    module = (error.name or "").partition(".")[0]
    if module not in EXTRA_OF_MODULE:
        return None
    return MissingExtraError(
        f"This needs {module}, which is not installed. In your MTID checkout, run: "
        f'pip install ".[{EXTRA_OF_MODULE[module]}]"'
    )


def require(module: str) -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise (missing_extra(error) or error) from None
