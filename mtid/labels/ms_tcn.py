"""MS-TCN's folders (Abu Farha and Gall, 2019): a label for every frame, in `groundTruth/`."""

from itertools import groupby
from pathlib import Path

from mtid.labels.folders import ending_in, entries_named, visible_files
from mtid.labels.names import KnownVideos, clean_name, without_suffix
from mtid.labels.reader import Format, Labels, Options, Row, Split, warn_of, warn_of_unread
from mtid.text_files import read_text
from mtid_runtime.errors import DataError, InputError

_NOT_STEPS = ("background", "sil", "action_start", "action_end")


def _find(source: Path) -> list[Path]:
    for folder in entries_named(source, "groundtruth"):
        if not (files := visible_files(folder, sorted(folder.glob("*")))):
            raise InputError(f"{folder} holds no labels. Expected a text file for each video.")
        chosen = ending_in(files, ".txt") or files
        warn_of_unread(FORMAT, set(files) - set(chosen))
        return chosen
    if source.name.lower() == "groundtruth" and any(source.glob("*.txt")):
        raise InputError(f"{source} is part of an MS-TCN folder. Give the folder that holds it.")
    return []


def _read(files: list[Path], options: Options, _: KnownVideos) -> Labels:
    root, fps = files[0].parents[1], options.fps
    if fps is None:
        raise InputError(
            f"{root} labels frames, and does not say how many there are in a second. Add --fps."
        )
    names = _read_mapping(root)
    videos = {clean_name(file.stem): file for file in files}
    splits = _read_splits(root, options.split, videos)
    rows, lengths = [], {}
    for video, file in videos.items():
        if splits and video not in splits:
            continue
        frames = 0
        for label, group in groupby(_lines(file), key=lambda line: line[1]):
            numbers = [number for number, _ in group]
            if names and label not in names:
                raise DataError(f"{file}, line {numbers[0]}: {label!r} is not in mapping.txt.")
            first, frames, step = frames, frames + len(numbers), names.get(label, label)
            if step.lower() not in _NOT_STEPS:
                times = round(first / fps, 9), round(frames / fps, 9)
                rows.append(
                    Row(file, f"line {numbers[0]}", video, "", step, *times, splits.get(video))
                )
        lengths[video] = frames
    stepless = set(splits or videos) - {row.video for row in rows}
    warn_of("Left out, for want of steps", sorted(stepless))
    return Labels(rows, frames=lengths)


FORMAT = Format(
    "MS-TCN folders",
    "an MS-TCN folder with groundTruth/",
    _read,
    ("split",),
    find=_find,
    has_features=True,
    not_steps=_NOT_STEPS,
)


def _lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = read_text(path).splitlines()
    cleaned = {line: clean_name(line) for line in set(lines)}
    return [(number, cleaned[line]) for number, line in enumerate(lines, 1) if cleaned[line]]


def _read_mapping(root: Path) -> dict[str, str]:
    """Each label's name, by its number and by itself. Empty without `mapping.txt`."""
    by_number = {}
    for path in entries_named(root, "mapping.txt")[:1]:
        for line, text in _lines(path):
            number, _, name = text.partition(" ")
            if not number.isdigit() or not name or number in by_number:
                raise DataError(
                    f"{path}, line {line}: expected a new number, a space and a label, as in "
                    f"'0 take', not {text[:80]!r}."
                )
            by_number[number] = name
    return by_number | {name: name for name in by_number.values()}


def _read_splits(root: Path, number: int | None, videos: dict[str, Path]) -> dict[str, Split]:
    """Each listed video's split. Empty if the folder has no lists and none was asked for."""
    folder = next(iter(entries_named(root, "splits")), root / "splits")
    if number is None and not any(folder.glob("*")):
        return {}
    number, splits = 1 if number is None else number, dict[str, Split]()
    parts: tuple[Split, ...] = ("train", "val", "test")
    for part in parts:
        stem = f"{part}.split{number}"
        lists = entries_named(folder, f"{stem}.bundle", f"{stem}.txt", f"{stem}.bundle.txt")
        if not lists and part != "val":
            present = ", ".join(sorted(path.name for path in folder.glob("*"))[:20]) or "nothing"
            raise DataError(
                f"{folder} has no {stem}.bundle for --split {number}. It has {present}."
            )
        for line, text in _lines(lists[0]) if lists else ():
            name = text.replace("\\", "/").rpartition("/")[2]
            video = name if name in videos else without_suffix(name.removesuffix(".txt"))
            if text.startswith("#") and video not in videos:
                continue
            if video not in videos:
                raise DataError(f"{lists[0]}, line {line}: groundTruth/ has no file for {text!r}.")
            if splits.setdefault(video, part) != part:
                raise DataError(
                    f"{lists[0]}, line {line}: {video!r} is in the {splits[video]} list too."
                )
    if not splits:
        raise DataError(f"The lists of split {number} in {folder} are empty.")
    unlisted = [video for video in videos if video not in splits]
    warn_of(f"Left out, since no list of split {number} has them", unlisted)
    return splits
