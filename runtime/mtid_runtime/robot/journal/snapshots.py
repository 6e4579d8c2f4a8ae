"""A run's state as a NumPy archive, so that a restart need not go through all its events again.

A snapshot is only a cache. Its content may change with any release.
"""

import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from mtid_runtime.core.arrays import Array

_ARRAY = "<array>"  # the key of an object that stands for one


def pack(memory: dict[str, Any]) -> bytes:
    """`memory` holds JSON's types and arrays of numbers."""
    arrays: list[Array] = []

    def set_aside(value: Array | np.generic) -> object:
        if isinstance(value, np.generic):
            return value.item()
        arrays.append(value)
        return {_ARRAY: f"arr_{len(arrays) - 1}"}

    text = json.dumps(memory, separators=(",", ":"), default=set_aside).encode()
    np.savez_compressed(content := io.BytesIO(), *arrays, json=np.frombuffer(text, np.uint8))
    return content.getvalue()


def unpack(content: bytes) -> Any:
    """Tuples come back as lists. Damage raises ValueError."""
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return json.loads(
                archive["json"].tobytes(),
                object_hook=lambda part: archive[part[_ARRAY]] if _ARRAY in part else part,
            )
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise ValueError(f"the snapshot is damaged: {error}") from None
