"""What the readers of the three public benchmarks share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtid.labels.reader import Split
from mtid_runtime.errors import DataError


def split_lists(folder: Path, train: str, test: str) -> dict[Split, Path]:
    """Both split lists, or neither."""
    lists: dict[Split, Path] = {"train": folder / train, "test": folder / test}
    missing = [path for path in lists.values() if not path.exists()]
    if len(missing) == 1:
        raise DataError(f"{missing[0]} is missing. The split needs both {train} and {test}.")
    return {} if missing else lists


@contextmanager
def published_layout(path: Path) -> Iterator[None]:
    """Turn a failure to pick apart an annotation file into an error that names it."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise DataError(
            f"{path} is not laid out as published ({type(error).__name__}: {error}). "
            "Download it again; docs/datasets.md says where."
        ) from None
