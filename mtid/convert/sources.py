"""Recognise a source of labels, and add the tasks and splits that it lacks."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from mtid.convert.elan import read_elan
from mtid.convert.label_studio import read_label_studio
from mtid.convert.ms_tcn import read_ms_tcn
from mtid.convert.options import Options
from mtid.data.catalog import Split
from mtid.data.feature_files import FeatureFolder, files_below, loose_name
from mtid.data.recordings import entries_named
from mtid.data.steps_csv import Row, parse_split, read_steps, warn_of_unused_columns
from mtid.data.tables import TABLE_SUFFIXES, clean_name, read_table
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError, InputError, MtidWarning


@dataclass(frozen=True)
class Format:
    """`flags` are the options that only some formats take."""

    name: str
    suffixes: tuple[str, ...]
    flags: tuple[str, ...]
    read: Callable[[list[Path], Options, FeatureFolder], list[Row]]


def _read_tables(files: list[Path], options: Options, _: FeatureFolder) -> list[Row]:
    if options.unit is None and not options.column:
        log.info("Times without a unit are seconds, as in steps.csv. --unit says otherwise.")
    settings = options.column, options.unit, options.fps, options.sheet
    return [row for file in files for row in read_steps(file, *settings)[0]]


MS_TCN = Format("MS-TCN folders", (), ("split",), read_ms_tcn)
LABEL_STUDIO = Format("Label Studio's JSON", (".json",), ("tier", "annotator"), read_label_studio)
_FORMATS = (
    MS_TCN,
    Format("ELAN files", (".eaf",), ("tier",), read_elan),
    LABEL_STUDIO,
    Format("tables", TABLE_SUFFIXES, ("column", "unit", "sheet"), _read_tables),
)
_LABEL_SUFFIXES = (*(suffix for kind in _FORMATS for suffix in kind.suffixes), ".xls", ".ods")


def recognise(source: Path, options: Options) -> tuple[Format, list[Path]]:
    """The format of a file or folder, and the files that hold its labels."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if frames := entries_named(source, "groundtruth"):
        files = _visible_files(frames[0], sorted(frames[0].glob("*")))
        found = [(MS_TCN, _ending_in(files, ".txt") or files)]
    elif source.is_dir():
        if source.name.lower() == "groundtruth" and any(source.glob("*.txt")):
            raise InputError(
                f"{source} is part of an MS-TCN folder. Give the folder that holds it."
            )
        videos = options.videos and options.videos.resolve()
        files = [
            file
            for file in _ending_in(_visible_files(source, files_below(source)), *_LABEL_SUFFIXES)
            if file.name != "dataset.json" and file.resolve() != videos
        ]
        # Beside labels of any other kind, a .txt file is more likely a note than a table.
        likely = [file for file in files if file.suffix.lower() != ".txt"] or files
        found = [(kind, _ending_in(likely, *kind.suffixes)) for kind in _FORMATS]
    else:
        files = [source]
        found = [(kind, _ending_in(files, *kind.suffixes)) for kind in _FORMATS]
    for kind, chosen in found:
        if chosen:
            _warn_of_unread(kind, sorted(set(files) - set(chosen)))
            return kind, chosen
    raise InputError(
        f"{source} holds no labels in a known form. Expected an MS-TCN folder with groundTruth/, "
        "ELAN's .eaf, Label Studio's .json, a .csv or an .xlsx. Save other spreadsheets as .xlsx."
    )


def read_labels(
    kind: Format, files: list[Path], options: Options, features: FeatureFolder
) -> list[Row]:
    for flag in {flag for other in _FORMATS for flag in other.flags} - set(kind.flags):
        if getattr(options, flag) not in (None, {}):
            raise InputError(f"--{flag} does not apply to {kind.name}, such as {files[0]}.")
    log.info("Reading %s: %d, from %s on.", kind.name, len(files), files[0])
    rows = kind.read(files, options, features)
    ignored = {clean_name(name).casefold() for name in options.ignore}
    if unseen := ignored - {row.step.casefold() for row in rows}:
        message = f"No step is named {', '.join(map(repr, sorted(unseen)))}, as --ignore has it."
        warnings.warn(message, MtidWarning, stacklevel=2)
    rows = [row for row in rows if row.step.casefold() not in ignored]
    if not rows:
        raise DataError(f"{files[0]}{' and the files beside it' if files[1:] else ''}: no steps.")
    return rows if options.videos is None else _with_videos(rows, options.videos)


def _ending_in(files: list[Path], *suffixes: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def _warn_of_unread(kind: Format, files: list[Path]) -> None:
    if files:
        more = f" and {len(files) - 5} more" if files[5:] else ""
        warnings.warn(
            f"The source is taken as {kind.name}, and these files are not read: "
            f"{', '.join(map(str, files[:5]))}{more}.",
            MtidWarning,
            stacklevel=3,
        )


def _visible_files(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """Leaves out hidden files, and those that Windows and Office put beside others."""
    return [
        path
        for path in paths
        if path.is_file()
        and path.name.lower() not in ("desktop.ini", "thumbs.db")
        and not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]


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
        warnings.warn(
            f"{path} overrules the source's task or split for {len(replaced)} videos, such as "
            f"{next(iter(replaced))}.",
            MtidWarning,
            stacklevel=2,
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
