"""Read the published S3D files, which are pickles from NumPy 1 or 2, without running their code.

The names that NumPy's pickles ask for resolve to the inert classes here, never to NumPy's own,
whose `__setstate__` would accept object arrays made of raw pointers.
"""

import io
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any

import numpy as np

from mtid.data.catalog import UnusableVideo
from mtid.data.feature_files import as_seconds, check_exists
from mtid_runtime.core.arrays import NPY_MAGIC, Array, Floats
from mtid_runtime.errors import DataError


class ForbiddenPickle(Exception):
    """The pickle asks for something other than plain values and arrays."""


class _DType:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.byte_order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]


class _Array:
    def __init__(self, *_: object) -> None:
        self.value: Any = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        if isinstance(data, list):  # an object array; numpy.save wraps a dict in one
            self.value = data[0] if shape == () else data
        else:
            self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: Any, dtype: _DType, shape: Any, order: Any) -> Array:
    code = dtype.byte_order + dtype.code
    if not re.fullmatch(r"[<>=|][biufcSU]\d{1,6}", code):
        raise ForbiddenPickle(f"an array of type {dtype.code!r}")
    return np.frombuffer(data, code).reshape(shape, order=order)


def _scalar(dtype: _DType, data: bytes) -> Any:
    return _from_buffer(data, dtype, (), "C")[()] if data else ""


def _latin1(text: str, _encoding: str) -> bytes:
    return text.encode("latin1")


_ALLOWED: dict[str, Any] = {
    "numpy.dtype": _DType,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _latin1,
    "collections.OrderedDict": dict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _ALLOWED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if found is None:
            raise ForbiddenPickle(f"{module}.{name}")
        # A fresh wrapper, so that a pickle which sets attributes on it changes nothing of ours.
        return lambda *arguments: found(*arguments)


def read_s3d(path: Path) -> tuple[Floats, dict[Any, Any]]:
    """The features and the whole dict, from a plain pickle or a `numpy.save` file."""
    check_exists(path)
    try:
        content = path.read_bytes()
        if content.startswith(NPY_MAGIC):
            content = content[content.find(b"\n", 10) + 1 :]
        # The unpickler allocates what a length or memo index claims, so check those first.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and (argument or 0) > len(content):
                raise ValueError("memo index out of range")
        loaded = _unwrap(_Unpickler(io.BytesIO(content)).load())
        record = {key: _unwrap(value) for key, value in loaded.items()}
    except ForbiddenPickle as error:
        raise DataError(
            f"{path} is a pickle that asks for {error}, and only plain values and NumPy arrays "
            "are allowed. Nothing was executed. Remove the file or download it again."
        ) from None
    except Exception as error:  # pickle documents no closed set of errors for damaged input
        raise UnusableVideo(f"{path.name} cannot be read as a pickled dict ({error})") from None
    rows = record.get("frames_features")
    if not isinstance(rows, np.ndarray) or rows.dtype.kind not in "fiu":
        raise UnusableVideo(f"{path.name} has no array of numbers named frames_features")
    return as_seconds(rows, path), record


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Array) else value
