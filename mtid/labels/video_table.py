"""The table of `--videos`, which gives each video's task, its split, or both."""

import dataclasses
from pathlib import Path

from mtid.labels.columns import adopt_columns, parse_split
from mtid.labels.names import loose_name
from mtid.labels.reader import Row, Split, warn
from mtid.labels.tables import read_table
from mtid_runtime.errors import DataError

_GIVEN = ("task", "split")

Listed = dict[str, tuple[str, Split | None]]


def with_videos(rows: list[Row], path: Path) -> list[Row]:
    listed, completed, replaced = _read(path), [], dict[str, None]()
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


def columns_given(path: Path | None) -> set[str]:
    """Which of task and split such a table has."""
    entries = _read(path).values() if path else ()
    return {name for entry in entries for name, cell in zip(_GIVEN, entry, strict=True) if cell}


def _read(path: Path) -> Listed:
    advice = "The header must name video, and task or split or both."
    columns = {name: name for name in ("video", *_GIVEN)}
    table = read_table(path, columns, _GIVEN, advice)
    adopt_columns(table, table.column("video"))
    if len(table.titles) == 1:
        raise DataError(f"{path} has no column named task or split. {advice}")
    listed: Listed = {}
    for line, (video, task, split) in table.records:
        try:
            entry = task, parse_split(split)
            if not video:
                raise ValueError("video is empty")
            if listed.setdefault(video, entry) != entry:
                raise ValueError(f"the video {video!r} has another task or split further up")
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}.") from None
    for column, name in enumerate(_GIVEN, 1):
        blank = [line for line, cells in table.records if not cells[column]]
        if 0 < len(blank) < len(table.records):
            raise DataError(f"{path}, line {blank[0]}: {name} is empty. Fill it in on every row.")
    return listed
