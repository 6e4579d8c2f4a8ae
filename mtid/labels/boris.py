"""BORIS's exports of events: aggregated, with a row for each, or tabular, with START and STOP rows.

An observation plays its media files one after another, and its times run on across them from its
time offset. Older releases put what they say of the observation above the header.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mtid.labels.columns import adopt_columns, parse_split
from mtid.labels.names import KnownVideos, without_suffix
from mtid.labels.reader import OPTIONAL_COLUMNS, Format, Labels, Options, Row, warn_of
from mtid.labels.tables import TABLE_SUFFIXES, Table, read_sheets
from mtid.labels.times import Times, parse_seconds
from mtid.labels.video_table import columns_given
from mtid_runtime.errors import DataError, InputError

_TITLES = {
    "step": "Behavior",
    "observation": "Observation id",
    "subject": "Subject",
    "start": "Start (s)",
    "end": "Stop (s)",
    "time": "Time",
    "type": "Behavior type",
    "status": "Status",
    "offset": "Time offset (s)",
    "source": "Source",
    "durations": "Media duration (s)",
    "media name": "Media file name",
    "media path": "Media file path",
    "media": "Media file",
}
_MEDIA = ("media name", "media path", "media")
_NO_MEDIA = ("", "NA", "LIVE", "Not found")
_PLAYER = re.compile(r"\|?\s*player #(\d+):?", re.IGNORECASE)
_NO_SUBJECT = "No focal subject"
_SLACK = 1.0  # seconds by which a step may pass the end of a file, and still belong to it alone

Cells = dict[str, str]
Playlist = list[tuple[str, float]]


@dataclass(frozen=True)
class _Event:
    """A step on its observation's timeline, with the cells of the row on which it starts."""

    row: Row
    cells: Cells


def _fits(file: Path, options: Options) -> bool:
    times = {options.column.get(name, "time").lower() for name in ("start", "end")}
    if not all(re.fullmatch(r"time|(start|stop)( \(s\))?", title) for title in times):
        return False  # other columns, such as those of frames, are read as in any table
    try:
        tables = read_sheets(file, _TITLES, set(_TITLES) - {"step"}, "", options.sheet, True)
    except DataError:
        return False
    signs = ({"observation", "start", "end"}, {"time", "type"}, {"time", "status", "media path"})
    return any(sign <= tables[0].titles.keys() for sign in signs)


def _read(files: list[Path], options: Options, known: KnownVideos) -> Labels:
    if options.unit not in (None, "seconds"):
        raise InputError(f"{files[0]} is from BORIS, whose times are seconds. Leave --unit out.")
    observations: dict[tuple[Path, str], list[_Event]] = defaultdict(list)
    given = columns_given(options.videos)
    for file in files:
        for table in _tables(file, options):
            adopt_columns(table, table.column("observation"), given)
            for event in _events(table):
                observations[file, event.cells["observation"]].append(event)
    subjects = {_subject(event) for events in observations.values() for event in events}
    if options.tier not in (None, *subjects):
        raise InputError(
            f"No subject named {options.tier!r} has events. Those that do are "
            f"{', '.join(map(repr, sorted(subjects)))}."
        )
    rows, unlabelled = list[Row](), list[str]()
    spans: dict[str, list[tuple[str, float, float]]] = defaultdict(list)
    for (file, name), events in observations.items():
        players = _players(events[0].cells["source"])
        chosen = [event for event in events if options.tier in (None, _subject(event))]
        media = _playlist(events, players[0], known)
        own = [row for event in chosen for row in _rows(event, media)]
        _check_only_observation(spans, f"{name!r} of {file}", own)
        rows += own
        unlabelled += [
            v for paths in players[1:] for p in paths if (v := _video(p, known)) in known
        ]
    warn_of(
        "Left out, since the export lacks the offsets of the players after the first",
        sorted(set(unlabelled) - spans.keys()),
    )
    return Labels(rows)


FORMAT = Format(
    "BORIS's events",
    "BORIS's exported events",
    _read,
    ("column", "unit", "sheet", "tier"),
    TABLE_SUFFIXES,
    fits=_fits,
)


def _tables(file: Path, options: Options) -> list[Table]:
    chosen = {ours: title for ours, title in options.column.items() if ours not in ("start", "end")}
    if chosen.get("video", "").lower() in (_TITLES[n].lower() for n in (*_MEDIA, "source")):
        del chosen["video"]
    titles = _TITLES | {name: name for name in OPTIONAL_COLUMNS} | chosen
    advice = "Export the events again, or correct --column."
    tables = read_sheets(file, titles, set(titles) - {"step", *chosen}, advice, options.sheet)
    for table in tables:
        above = [cells for cells in table.above if len(cells) > 1 and cells[1]]
        facts = {cells[0].lower(): cells[1] for cells in above}
        facts["source"] = "".join(f"{c[0]}:{c[1]}" for c in above if _PLAYER.fullmatch(c[0]))
        for name in ("observation", "offset", "source", *OPTIONAL_COLUMNS):
            if name not in table.titles and (fact := facts.get(titles[name].lower())):
                table.fill(name, titles[name], [fact] * len(table.records))
        if "observation" not in table.titles and "video" in table.titles:
            table.fill("observation", table.titles["video"], table.column("video"))
    return tables


def _events(table: Table) -> Iterator[_Event]:
    """In a tabular export, a STOP ends the earliest START of the same subject and behavior."""
    first, last = ("start", "end") if "start" in table.titles else ("time", "time")
    spans = zip(table.column(first), table.column(last), strict=True)
    # BORIS marks no thousands, and a spreadsheet may have changed its decimal point.
    mark = "." if any("." in cell for cell in table.column(last)) else ","
    clock = Times([(start.lstrip("-"), end.lstrip("-")) for start, end in spans], [mark])
    modifiers = [cells for title, cells in table.unused() if title.startswith("Modifier")]
    begun: dict[tuple[str, ...], list[_Event]] = defaultdict(list)
    for number, (line, record) in enumerate(table.records):
        cells = dict(zip(table.names, record, strict=True))
        place = f"line {line}" if table.sheet is None else f"sheet {table.sheet}, line {line}"
        status = (cells["status"] or cells["type"]).upper() if first == "time" else "POINT"
        key = (
            cells["observation"],
            cells["subject"],
            cells["step"],
            *(m[number] for m in modifiers),
        )
        try:
            offset = _signed(cells["offset"] or "0")
            start, end = (_signed(cells[name], clock) - offset for name in (first, last))
            if not cells["step"]:
                raise ValueError("the behavior is empty")
            if status not in ("START", "STOP", "POINT"):
                raise ValueError(f"expected START, STOP or POINT, not {status!r}")
            if status == "STOP" and not begun[key]:
                raise ValueError(f"{cells['step']!r} stops, but has not started")
            task, split = cells["task"], parse_split(cells["split"])
            rest = cells["labelled_by"], cells["view_of"]
            event = _Event(
                Row(table.path, place, "", task, cells["step"], start, end, split, *rest), cells
            )
            if status == "STOP":
                event = begun[key].pop(0)
                event = _Event(replace(event.row, end=end), event.cells)
            if not -_SLACK < event.row.start <= event.row.end:
                raise ValueError("the event starts before its media, or ends before it starts")
        except ValueError as error:
            raise DataError(f"{table.path}, {place}: {error}.") from None
        if status == "START":
            begun[key].append(event)
        else:
            yield event
    for event in (event for events in begun.values() for event in events):
        raise DataError(
            f"{event.row.where}: {event.row.step!r} starts, but never stops. Fix the unpaired "
            "events in BORIS, and export again."
        )


def _signed(cell: str, clock: Times | None = None) -> float:
    text = cell.removeprefix("-")
    seconds = clock.seconds(text) if clock else parse_seconds(text, {".", ","})
    return seconds if text == cell else -seconds


def _subject(event: _Event) -> str:
    return event.cells["subject"] or _NO_SUBJECT


def _players(source: str) -> list[list[str]]:
    """Each player's files, from `player #1:a.mp4;b.mp4|player #2:c.mp4`."""
    parts = _PLAYER.split(source)
    players: dict[int, list[str]] = defaultdict(list)
    for number, paths in zip(parts[1::2], parts[2::2], strict=True):
        players[int(number)] += [path.strip() for path in paths.split(";") if path.strip()]
    return [players[number] for number in sorted(players)] or [[]]


def _playlist(events: list[_Event], paths: list[str], known: KnownVideos) -> Playlist:
    """An observation's videos, with their seconds. `paths` is empty if the export lists none."""
    first = events[0]
    in_order = sorted(events, key=lambda event: event.row.start)
    paths = paths or list(dict.fromkeys(filter(None, map(_media, in_order))))
    if "video" in first.cells or not paths:  # the whole observation is one video
        return [(first.cells.get("video") or first.cells["observation"], math.inf)]
    if len(lengths := _lengths(first) or [math.inf]) != len(paths):
        raise DataError(
            f"{first.row.where}: the observation {first.cells['observation']!r} has several media "
            "files. Its times run on across them, and this export lacks each file's duration. "
            "Export it again with BORIS 8.12 or later."
        )
    lengths[-1] += _SLACK
    return [(_video(path, known), length) for path, length in zip(paths, lengths, strict=True)]


def _rows(event: _Event, files: Playlist) -> Iterator[Row]:
    """The event in the times of its media file, or of each one that it runs through."""
    row = event.row
    if event.cells.get("video"):  # from the column that the user chose
        files = [(event.cells["video"], math.inf)]
    pieces, origin = [], 0.0
    for video, length in files:
        start, end = max(row.start - origin, 0.0), min(row.end - origin, length)
        if start <= end and start < length:
            pieces.append(replace(row, video=video, start=round(start, 6), end=round(end, 6)))
        origin += length
    if not pieces or not files[0][0]:
        raise DataError(
            f"{row.where}: the event at {row.start:.10g} s is in none of the observation's media "
            "files. Check its time offset; times from the media's creation date cannot be read."
        )
    longest = max(pieces, key=lambda piece: piece.end - piece.start)
    yield from (piece for piece in pieces if piece is longest or piece.end - piece.start >= _SLACK)


def _media(event: _Event) -> str:
    return next((event.cells[name] for name in _MEDIA if event.cells[name] not in _NO_MEDIA), "")


def _lengths(event: _Event) -> list[float]:
    """The seconds of each file of the first player, or none if the export does not give them."""
    try:
        return [_signed(cell.strip()) for cell in event.cells["durations"].split("|")[0].split(";")]
    except ValueError:
        return []


def _video(path: str, known: KnownVideos) -> str:
    return known.name_in(without_suffix(path.replace("\\", "/")))


def _check_only_observation(
    spans: dict[str, list[tuple[str, float, float]]], name: str, rows: list[Row]
) -> None:
    """Note what this observation covers of each video, and refuse what another covers too."""
    for video in sorted({row.video for row in rows}):
        start = min(row.start for row in rows if row.video == video)
        end = max(row.end for row in rows if row.video == video)
        for other, other_start, other_end in spans[video]:
            if start < other_end and other_start < end:
                raise DataError(
                    f"The observations {other} and {name} both label the video {video!r}. Export "
                    "only one. If they are of videos in different folders, add --features."
                )
        spans[video].append((name, start, end))
