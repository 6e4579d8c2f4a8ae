"""Find files in folders as people keep them: in any letter case, linked, and among clutter."""

from collections.abc import Iterable, Iterator
from pathlib import Path


def entries_named(root: Path, *names: str) -> list[Path]:
    """What a folder holds under these names, in any case. The exact spelling comes first."""
    found = [path for path in sorted(root.glob("*"), reverse=True) if path.name.lower() in names]
    return sorted(found, key=lambda path: names.index(path.name.lower()))


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A folder's files, in order. Links to folders are followed, unless they lead back up."""
    real = folder.resolve()
    if not any(place.is_relative_to(real) for place in above):
        for path in sorted(folder.glob("*")):
            yield from files_below(path, (*above, real)) if path.is_dir() else [path]


def visible_files(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """Leaves out hidden files, and those that Windows and Office put beside others."""
    return [
        path
        for path in paths
        if path.is_file()
        and path.name.lower() not in ("desktop.ini", "thumbs.db")
        and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]


def ending_in(files: list[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]
