"""Name what is wrong with a file that another program wrote."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtid_runtime.core.atomic import starts_with
from mtid_runtime.errors import InputError, MtidError


def check_present(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path} is missing.")
    if starts_with(b"version https://git-lfs")(path):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
        )
    return path


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Whatever a library raises on a damaged file becomes an error that names the file."""
    check_present(path)
    try:
        yield
    except (MtidError, MemoryError):
        raise
    except Exception as error:  # parsers fail with anything from AssertionError to OSError
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{path} is cut off, damaged or not {kind} ({cause[:200] or type(error).__name__})."
        ) from None
