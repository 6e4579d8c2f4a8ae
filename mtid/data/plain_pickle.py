"""Read a pickle of plain values and NumPy arrays, from NumPy 1 or 2, without running its code.

The names that NumPy's pickles ask for resolve to the inert classes here, never to NumPy's own,
whose `__setstate__` would accept object arrays made of raw pointers.
"""

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from mtid_runtime.arrays import NPY_MAGIC, Array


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


def load_dict(content: bytes) -> dict[Any, Any]:
    """The dict in a plain pickle or a `numpy.save` file. Raises ValueError if it is damaged."""
    if content.startswith(NPY_MAGIC):
        content = content[content.find(b"\n", 10) + 1 :]
    try:
        # The unpickler allocates what a length or memo index claims, so check those first.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and (argument or 0) > len(content):
                raise ValueError("memo index out of range")
        loaded = _unwrap(_Unpickler(io.BytesIO(content)).load())
    except ForbiddenPickle:
        raise
    except Exception as error:  # pickle documents no closed set of errors for damaged input
        raise ValueError(f"is truncated or damaged ({error})") from None
    if not isinstance(loaded, dict):
        raise ValueError("does not hold a dict")
    return {key: _unwrap(value) for key, value in loaded.items()}


def _unwrap(value: Any) -> Any:
    return value.value if isinstance(value, _Array) else value
