"""Array types, and reading a `.npy` file that a user supplied."""

import tokenize
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Pixels = NDArray[np.uint8]

NPY_MAGIC = b"\x93NUMPY"
# NumPy parses a header as a Python literal, so damage surfaces as any of these.
NPY_ERRORS = (ValueError, TypeError, EOFError, OverflowError, SyntaxError, tokenize.TokenError)


def map_npy(path: Path) -> Array:
    """Map an array of real numbers into memory, or raise ValueError with the reason.

    Mapping refuses pickles, and headers that promise more data than the file holds.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(len(NPY_MAGIC))
        array: Array | None = np.load(path, mmap_mode="r") if magic == NPY_MAGIC else None
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from None
    except NPY_ERRORS as error:
        raise ValueError(f"is truncated, damaged or holds Python objects ({error})") from None
    if array is None:
        raise ValueError("is not a NumPy .npy file")
    if array.dtype.kind not in "fiu":
        raise ValueError(f"holds {array.dtype} values, not real numbers")
    return array
