"""Publish files and folders whole or not at all.

Work goes into a hidden `.NAME.*.partial` folder beside the target, which its writer keeps locked.
One that nobody has locked was left by a killed process, and the next writer removes it.
"""

import ctypes
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mtid_runtime.errors import OutputError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def check_output(path: Path, is_ours: Callable[[Path], bool], kind: str) -> None:
    """Refuse a path that cannot be written, or holds something that we did not write."""
    if path.exists() and not is_ours(path):
        raise OutputError(
            f"{path} exists and is not {kind} written by MTID, so it was left alone. "
            "Move it away or choose another path."
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OutputError(f"Cannot write {path}: {folder} is not a writable folder.")


def starts_with(marker: bytes, within: int = 0) -> Callable[[Path], bool]:
    """An `is_ours` test for files that carry `marker` at most `within` bytes from their start."""

    def test(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return marker in file.read(within + len(marker))

    return test


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a folder's lock. Yields False if another process has it, or locks are unsupported.

    The lock is on the folder itself, where a lock library would make a file: it needs no write
    access, leaves nothing among the user's files, and ends with its process.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Claim `path` for a long job, so that a second one is refused and neither result is lost."""
    target = path.resolve()
    name = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]
    claim = target.with_name(f".{target.name[:48]}.{name}.lock")
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with locked(target.parent) as locks_work:
            claim.mkdir(exist_ok=True)
            if not stack.enter_context(locked(claim, wait=False)) and locks_work:
                raise OutputError(
                    f"Another run is writing {path}. Wait for it, or choose another path."
                )
        try:
            yield
        finally:
            with locked(target.parent), suppress(OSError):
                claim.rmdir()


@contextmanager
def publish(path: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder; when the block ends, it replaces `path`."""
    target = path.resolve()
    try:
        with _staging(target) as staging:
            draft = staging / target.name
            yield draft
            for written in (*draft.rglob("*"), draft):
                _sync(written)
            with locked(target.parent):
                _replace(draft, target)
                _sync(target.parent)
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror or error}. Anything that was there is "
            "unchanged. Free some space or choose another path."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    with publish(path) as draft:
        draft.write_bytes(content)


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:48]}."  # short enough for any script in a 255-byte name
    with ExitStack() as stack:
        with locked(target.parent):
            for leftover in target.parent.glob(f"{glob.escape(prefix)}*.partial"):
                with suppress(OSError), locked(leftover, wait=False) as abandoned:
                    if abandoned:
                        shutil.rmtree(leftover)
            staging = Path(tempfile.mkdtemp(".partial", prefix, target.parent))
            stack.enter_context(locked(staging))
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging


def _replace(draft: Path, target: Path) -> None:
    if not (draft.is_dir() and target.is_dir()):
        draft.replace(target)
    elif not _exchange(draft, target):
        # Without an atomic exchange, a kill between the renames leaves the old folder in view.
        previous = Path(tempfile.mkdtemp("", f"{target.name}.previous-", target.parent))
        target.replace(previous)
        try:
            draft.replace(target)
        except BaseException:
            previous.replace(target)
            raise
        shutil.rmtree(previous, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where Linux and the file system allow it."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
