"""Read and write `torch.save` files: refusing code, noticing damage, never half written."""

import hashlib
import pickle
import re
import shutil
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mtid_runtime.core.atomic import publish
from mtid_runtime.errors import CheckpointError
from mtid_runtime.vision.media import USUAL_VIDEO_SUFFIXES

# The file ends in a zip comment: this mark, then the SHA-256 of every byte before the digest.
_SEAL = b"sha256:"
_DIGEST_LENGTH = 64
# What stands in a checkpoint's place when a command's arguments are swapped.
_OTHER_FILES = (".csv", ".json", ".npy", ".npz", ".bag", ".mcap", *USUAL_VIDEO_SUFFIXES)


def write_torch_file(content: dict[str, Any], path: Path, keep_as: Path | None = None) -> None:
    """What is at `path` is copied to `keep_as` only once the new file is whole."""
    with publish(path) as draft:
        try:
            with draft.open("wb") as file:
                torch.save(content, file)
        except RuntimeError as error:  # how PyTorch reports a full disk
            raise OSError(str(error.__context__ or error)) from error
        with draft.open("r+b") as file:
            file.seek(-2, 2)  # the length of the zip comment
            file.write((len(_SEAL) + _DIGEST_LENGTH).to_bytes(2, "little") + _SEAL)
        digest = _digest(draft, draft.stat().st_size)
        with draft.open("ab") as file:
            file.write(digest)
        if keep_as:
            with publish(keep_as) as kept:
                shutil.copyfile(path, kept)


def read_torch_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file. Expected a checkpoint; check the path.")
    try:
        _check_whole(path)
        with torch.serialization.safe_globals(_numpy_globals()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # a damaged archive or pickle can raise anything
        asked = re.search(r"GLOBAL (\S+)", str(error))
        if asked and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{path} asks for {asked[1]}, and a checkpoint may hold only tensors, arrays "
                "and plain values. Nothing was executed."
            ) from None
        if path.suffix.lower() in _OTHER_FILES:
            raise CheckpointError(
                f"{path} is not a checkpoint. Give the file that `mtid train` wrote here."
            ) from error
        raise CheckpointError(
            f"{path} is truncated, altered or not a PyTorch checkpoint. Copy it again."
        ) from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a checkpoint.")
    return content


def _check_whole(path: Path) -> None:
    """Check our seal, or the archive's own CRCs in a file that someone else saved."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size - len(_SEAL) - _DIGEST_LENGTH))
        tail = file.read()
    if tail.startswith(_SEAL):
        if tail[len(_SEAL) :] != _digest(path, size - _DIGEST_LENGTH):
            raise ValueError("checksum mismatch")
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # Any comment here is what is left of a seal.
            if not tail.endswith(b"\0\0") or archive.testzip() is not None:
                raise ValueError("checksum mismatch")


def _digest(path: Path, length: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for first in range(0, length, 2**20):
            digest.update(file.read(min(2**20, length - first)))
    return digest.hexdigest().encode()


def _numpy_globals() -> list[Any]:
    """NumPy's scalars and arrays, under the names that NumPy 1 and 2 pickle them by."""
    builders = {
        "scalar": np.float64(0).__reduce__()[0],
        "_reconstruct": np.zeros(0).__reduce__()[0],
    }
    named = [
        (builder, f"numpy.{core}.multiarray.{name}")
        for name, builder in builders.items()
        for core in ("core", "_core")
    ]
    return [*named, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?ilefd")]
