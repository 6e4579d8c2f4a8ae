"""Which extra installs which optional dependency."""

import importlib
from typing import Any

from mtid_runtime.errors import MissingExtraError

EXTRA_OF_MODULE = {
    "av": "video",
    "PIL": "video",
    "huggingface_hub": "all",
    "matplotlib": "all",
    "onnx": "all",
    "torch": "all",
    "transformers": "all",
    "pycuda": "jetson",
}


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
