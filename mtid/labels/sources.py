"""Recognise a source of labels, and add the tasks and splits that it lacks."""

import dataclasses
from pathlib import Path

from mtid.labels import elan, label_studio, ms_tcn, steps_csv
from mtid.labels.folders import ending_in, files_below, visible_files
from mtid.labels.names import KnownVideos, clean_name, loose_name
from mtid.labels.reader import Format, Labels, Options, Row, Split, warn, warn_of_unread
from mtid.labels.steps_csv import parse_split, warn_of_unused_columns
from mtid.labels.tables import read_table
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError, InputError

# A source that holds several is read as the first, so formats with a layout lead.
FORMATS = (ms_tcn.FORMAT, elan.FORMAT, label_studio.FORMAT, steps_csv.FORMAT)
_LABEL_SUFFIXES = (*(suffix for kind in FORMATS for suffix in kind.suffixes), ".xls", ".ods")


def recognise(source: Path, options: Options) -> tuple[Format, list[Path]]:
    """The format of a file or folder, and the files that hold its labels."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    for kind in FORMATS:
        if kind.find and (found := kind.find(source)):
            return kind, found
    files = _label_files(source, options) if source.is_dir() else [source]
    # Beside labels of any other kind, a .txt file is more likely a note than a table.
    likely = [file for file in files if file.suffix.lower() != ".txt"] or files
    for kind in FORMATS:
        if chosen := ending_in(likely, *kind.suffixes):
            warn_of_unread(kind, set(files) - set(chosen))
            return kind, chosen
    raise InputError(
        f"{source} holds no labels in a known form. Expected "
        f"{', '.join(kind.sign for kind in FORMATS)}. Save other spreadsheets as .xlsx."
    )


def read_labels(kind: Format, files: list[Path], options: Options, videos: KnownVideos) -> Labels:
    for flag in {flag for other in FORMATS for flag in other.flags} - set(kind.flags):
        if getattr(options, flag) not in (None, {}):
            raise InputError(f"--{flag} does not apply to {kind.name}, such as {files[0]}.")
    log.info("Reading %s: %d, from %s on.", kind.name, len(files), files[0])
    labels = kind.read(files, options, videos)
    ignored = {clean_name(name).casefold() for name in options.ignore}
    if unseen := ignored - {row.step.casefold() for row in labels.rows}:
        warn(f"No step is named {', '.join(map(repr, sorted(unseen)))}, as --ignore has it.")
    rows = [row for row in labels.rows if row.step.casefold() not in ignored]
    if not rows:
        raise DataError(f"{files[0]}{' and the files beside it' if files[1:] else ''}: no steps.")
    if options.videos is not None:
        rows = _with_videos(rows, options.videos)
    return dataclasses.replace(labels, rows=rows)


def _label_files(folder: Path, options: Options) -> list[Path]:
    videos = options.videos and options.videos.resolve()
    files = ending_in(visible_files(folder, files_below(folder)), *_LABEL_SUFFIXES)
    return [file for file in files if file.name != "dataset.json" and file.resolve() != videos]


def _with_videos(rows: list[Row], path: Path) -> list[Row]:
    listed, completed, replaced = _read_videos(path), [], dict[str, None]()
    spelt = {loose_name(video): video for video in listed}
    for row in rows:
        video = row.video if row.video in listed else spelt.get(loose_name(row.video))
        if video is None:
            raise DataError(
                f"{path} has no row for the video {row.video!r} of {row.file}. Add one."
            )
        task, split = listed[video]
        completed.append(dataclasses.replace(row, task=task or row.task, split=split or row.split))
        if row.task not in ("", completed[-1].task) or row.split not in (None, completed[-1].split):
            replaced[row.video] = None
    if replaced:
        warn(
            f"{path} overrules the source's task or split for {len(replaced)} videos, such as "
            f"{next(iter(replaced))}."
        )
    return completed


def _read_videos(path: Path) -> dict[str, tuple[str, Split | None]]:
    advice = "The header must name video, and task or split or both."
    columns = {name: name for name in ("video", "task", "split")}
    table = read_table(path, columns, ("task", "split"), advice)
    if len(table.titles) == 1:
        raise DataError(f"{path} has no column named task or split. {advice}")
    warn_of_unused_columns(path, table)
    listed: dict[str, tuple[str, Split | None]] = {}
    for line, (video, task, split) in table.records:
        try:
            entry = task, parse_split(split)
            if not video:
                raise ValueError("video is empty")
            if listed.setdefault(video, entry) != entry:
                raise ValueError(f"the video {video!r} has another task or split further up")
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}.") from None
    for column, name in enumerate(("task", "split"), 1):
        blank = [line for line, cells in table.records if not cells[column]]
        if 0 < len(blank) < len(table.records):
            raise DataError(f"{path}, line {blank[0]}: {name} is empty. Fill it in on every row.")
    return listed
