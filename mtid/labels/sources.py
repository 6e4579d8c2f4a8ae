"""Recognise a source of labels, and add the tasks and splits that it lacks."""

import dataclasses
import difflib
from functools import cache
from pathlib import Path

from mtid.labels import bags, boris, elan, label_studio, lerobot, ms_tcn, steps_csv
from mtid.labels.folders import ending_in, files_below, visible_files
from mtid.labels.names import KnownVideos, clean_name
from mtid.labels.reader import Format, Labels, Options, Row, warn, warn_of_unread
from mtid.labels.spellings import name_key, one_spelling
from mtid.labels.video_table import with_videos
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError, InputError

# A source that holds several is read as the first, so formats with a layout lead. Bags come last
# unless --topic asks for them, since most hold no labels.
FORMATS = (
    ms_tcn.FORMAT,
    lerobot.FORMAT,
    elan.FORMAT,
    label_studio.FORMAT,
    boris.FORMAT,
    steps_csv.FORMAT,
    bags.FORMAT,
)
_LABEL_SUFFIXES = (*(suffix for kind in FORMATS for suffix in kind.suffixes), ".xls", ".ods")


def recognise(source: Path, options: Options) -> tuple[Format, list[Path]]:
    """The format of a file or folder, and the files that hold its labels."""
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    listed = cache(lambda: _label_files(source, options) if source.is_dir() else [source])
    for kind in (bags.FORMAT, *FORMATS) if options.topic else FORMATS:
        if kind.find and (found := kind.find(source)):
            return kind, found
        files = listed() if kind.suffixes else []
        # Beside labels of any other kind, a .txt file is more likely a note than a table.
        likely = [file for file in files if file.suffix.lower() != ".txt"] or files
        candidates = ending_in(likely, *kind.suffixes)
        if chosen := [file for file in candidates if not kind.fits or kind.fits(file, options)]:
            warn_of_unread(kind, set(files) - set(chosen))
            return kind, chosen
    raise InputError(
        f"{source} holds no labels in a known form. Expected "
        f"{', '.join(kind.sign for kind in FORMATS)}. Save other spreadsheets as .xlsx."
    )


def read_labels(kind: Format, files: list[Path], options: Options, videos: KnownVideos) -> Labels:
    for flag in {flag for other in FORMATS for flag in other.flags} - set(kind.flags):
        if getattr(options, flag) not in (None, {}):
            flag = flag.replace("_", "-")
            raise InputError(f"--{flag} does not apply to {kind.name}, such as {files[0]}.")
    more = f" and {len(files) - 1} more" if files[1:] else ""
    log.info("Reading %s: %s%s.", kind.name, files[0], more)
    labels = kind.read(files, options, videos)
    if labels.outline:
        return _with_listed_videos(labels, files[0], options.videos) if options.videos else labels
    rows = _without(labels.rows, options.ignore, kind)
    if not rows:
        raise DataError(f"{files[0]}{' and the files beside it' if files[1:] else ''}: no steps.")
    if options.videos is not None:
        rows = with_videos(rows, options.videos)
    return dataclasses.replace(labels, rows=one_spelling(rows))


def _with_listed_videos(labels: Labels, source: Path, table: Path) -> Labels:
    blank = [
        Row(source, video, video, task, "", 0, 0, split)
        for video, (task, split) in labels.outline.items()
    ]
    return Labels([], outline={r.video: (r.task, r.split) for r in with_videos(blank, table)})


def _without(rows: list[Row], ignore: tuple[str, ...], kind: Format) -> list[Row]:
    keys = {step: name_key(step) for step in {row.step for row in rows}}
    ignored = {name_key(clean_name(name)): name for name in ignore}
    kept = {key: step for step, key in sorted(keys.items()) if key not in ignored}
    for key in sorted(ignored.keys() - {*keys.values(), *map(name_key, kind.not_steps)}):
        problem = f"No step is named {ignored[key]!r}, as --ignore has it"
        for near in difflib.get_close_matches(key, kept, 1, 0.75):
            raise InputError(f"{problem}. Correct it to {kept[near]!r}, or leave it out.")
        warn(f"{problem}.")
    return [row for row in rows if keys[row.step] not in ignored]


def _label_files(folder: Path, options: Options) -> list[Path]:
    videos = options.videos and options.videos.resolve()
    files = ending_in(visible_files(folder, files_below(folder)), *_LABEL_SUFFIXES)
    return [file for file in files if file.name != "dataset.json" and file.resolve() != videos]
