"""The steps of a LeRobot dataset. Each way of storing them is a tier, named after its column."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from mtid.footage.files import reading
from mtid.footage.folder import find_footage
from mtid.footage.lerobot import Dataset, Episode, Frames
from mtid.labels.columns import parse_split
from mtid.labels.names import KnownVideos, clean_name
from mtid.labels.reader import ONLY_TASK, Format, Labels, Options, Row, Split, warn, warn_of
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError, InputError

_TASKS, _SUBTASKS, _LANGUAGE = "task_index", "subtask_index", "language_persistent"
_SARM_PREFIXES = ("sparse_", "dense_", "")  # without one, the columns are a copy of the sparse

Span = tuple[str, float, float]
Names = Callable[[str], dict[int, str]]


@dataclass(frozen=True)
class _Labelled:
    file: Path
    task: str  # empty if it changes within the episode
    tiers: dict[str, list[Span]]  # those that have steps


def _find(source: Path) -> list[Path]:
    return [source] if source.is_dir() and find_footage(source).datasets else []


def _read(files: list[Path], options: Options, _: KnownVideos) -> Labels:
    rows, outline = [], dict[str, tuple[str, Split | None]]()
    for prefix, root in find_footage(files[0]).datasets.items():
        dataset = Dataset(root)
        episodes, splits = _episodes(dataset), _splits(dataset)
        tier = _choose_tier(root, list(episodes.values()), options.tier)
        for episode in dataset.episodes:
            if (found := episodes.get(episode.index)) is None:
                continue
            video, split = prefix + episode.name, splits.get(episode.index)
            task = "" if tier == _TASKS else found.task
            if not (spans := found.tiers.get(tier or "")):
                outline[video] = task, split
            for step, start, end in spans or ():
                place = f"{episode.name} at {start:g} s"
                times = round(start, 4), round(end, 4)
                rows.append(Row(found.file, place, video, task, step, *times, split))
    if not rows:
        return Labels([], outline=outline)
    warn_of("Left out, for want of steps", outline)
    if any(row.task for row in rows) and not options.videos:
        rows = [dataclasses.replace(row, task=row.task or ONLY_TASK) for row in rows]
    return Labels(rows)


FORMAT = Format("LeRobot datasets", "a LeRobot dataset", _read, ("tier",), find=_find)


def _episodes(dataset: Dataset) -> dict[int, _Labelled]:
    """A download of some episodes is common, so those whose table is unreadable are only named."""
    names, found, problems = cache(dataset.names), {}, dict[str, int]()
    for episode in dataset.episodes:
        try:
            frames = dataset.frames(episode)
        except InputError as error:
            problems[str(error)] = problems.get(str(error), 0) + 1
        else:
            found[episode.index] = _labelled(dataset, episode, frames, names)
    reasons = "".join(f"\n  {problem}" for problem in list(problems)[:5])
    if not found:
        raise DataError(f"No episode of {dataset.root} could be read.{reasons}")
    if problems:
        warn(f"Episodes left out, since they cannot be read: {sum(problems.values())}.{reasons}")
    return found


def _labelled(dataset: Dataset, episode: Episode, frames: Frames, names: Names) -> _Labelled:
    tiers = {
        column: list(_indexed(frames, column, names))
        for column in (_TASKS, _SUBTASKS)
        if column in frames.numbers
    }
    with reading(frames.file, f"labelled as LeRobot does it in {episode.name}"):
        if _LANGUAGE in frames.columns:
            tiers[_LANGUAGE] = _spoken(frames, dataset.repeated_list(frames, _LANGUAGE))
    for prefix in _SARM_PREFIXES:
        if prefix or not tiers["sparse_subtask_names"]:
            tiers[f"{prefix}subtask_names"] = _listed(dataset, episode, frames, prefix)
    listed = episode.record.get("tasks") or []
    tasks = {step for step, _, _ in tiers.get(_TASKS, ())} or {
        clean_name(str(task)) for task in (listed if isinstance(listed, list) else [listed])
    }
    task = tasks.pop() if len(tasks) == 1 else ""
    return _Labelled(frames.file, task, {tier: spans for tier, spans in tiers.items() if spans})


def _indexed(frames: Frames, column: str, names: Names) -> Iterator[Span]:
    """Runs of frames with one name. An index that is empty or negative is no step."""
    kind, indexes = column.removesuffix("_index"), np.nan_to_num(frames.numbers[column], nan=-1)
    edges, position = [*frames.times.tolist(), frames.duration], 0
    used = {int(index) for index in np.unique(indexes) if index >= 0}
    if unnamed := [index for index in sorted(used) if index not in names(kind)]:
        raise DataError(
            f"{frames.file} has {column} {unnamed[0]}, which meta/{kind}s does not name."
        )
    steps = {index: clean_name(names(kind)[index]) for index in used}
    for step, run in groupby(indexes.tolist(), lambda index: steps.get(int(index))):
        first, position = position, position + len(list(run))
        if step:
            yield step, edges[first], edges[position]


def _spoken(frames: Frames, entries: list[dict[str, Any]]) -> list[Span]:
    """Each subtask lasts until the next. Their times are on the clock of the frames' timestamps."""
    starts = defaultdict[float, set[str]](set)
    for entry in entries:
        if entry["style"] == "subtask":
            starts[float(entry["timestamp"])].add(clean_name(entry["content"] or ""))
    if any(len(steps) > 1 for steps in starts.values()):
        time, steps = max(starts.items(), key=lambda item: len(item[1]))
        raise DataError(
            f"{frames.file}: the subtasks {' and '.join(map(repr, sorted(steps)))} both begin at "
            f"{time:g} s. Keep one."
        )
    times = sorted(starts)
    zero = frames.first_stamp if times and times[0] > frames.first_stamp - 1 else 0
    edges = [*(max(0.0, time - zero) for time in times), frames.duration]
    spans = [(min(starts[t]), edges[i], max(edges[i : i + 2])) for i, t in enumerate(times)]
    return [span for span in spans if span[0]]


def _listed(dataset: Dataset, episode: Episode, frames: Frames, prefix: str) -> list[Span]:
    """The lists that the SARM annotator writes into the table of episodes."""
    column = f"{prefix}subtask_"
    steps = episode.record.get(f"{column}names")
    if not isinstance(steps, list) or steps in ([], ["task"]):  # which stands for a whole episode
        return []
    timed = episode.record.get(f"{column}start_times") is not None
    unit, scale = ("times", 1.0) if timed else ("frames", 1 / dataset.fps)
    try:
        starts, ends = (episode.record[f"{column}{edge}_{unit}"] for edge in ("start", "end"))
        spans = [
            (clean_name(step or ""), scale * start, scale * end)
            for step, start, end in zip(steps, starts, ends, strict=True)
        ]
    except (KeyError, TypeError, ValueError):
        spans = None
    if spans is None or not all(0 <= start <= end < np.inf for _, start, end in spans):
        raise DataError(
            f"{dataset.root}/meta/episodes: each of the {column}names of {episode.name} needs a "
            "start, and an end that is not before it."
        )
    return [
        (step, start, max(start, min(end, frames.duration))) for step, start, end in spans if step
    ]


def _choose_tier(root: Path, episodes: list[_Labelled], wanted: str | None) -> str | None:
    """None if the dataset has no steps. A tier may be named by the start of its name."""
    found = {tier for episode in episodes for tier in episode.tiers}
    if all(len(episode.tiers.get(_TASKS, ())) < 2 for episode in episodes):
        found.discard(_TASKS)
    listing = ", ".join(map(repr, sorted(found)))
    if wanted is not None:
        start = wanted.strip().lower().removesuffix("s")
        found = {tier for tier in found if tier.startswith(start)}
        if not found:
            others = (
                f"Those that do are {listing}." if listing else "It has none: leave --tier out."
            )
            raise InputError(f"No tier of {root} named {wanted!r} has steps. {others}")
    if len(found) > 1:
        raise InputError(f"{root} has steps on several tiers: {listing}. Choose one with --tier.")
    if found:
        log.info("The steps of %s come from %s.", root, *found)
    return min(found, default=None)


def _splits(dataset: Dataset) -> dict[int, Split | None]:
    """Ranges such as {"train": "0:40", "test": "40:50"}. One name for everything is no split."""
    given = dataset.info.get("splits")
    if not isinstance(given, dict) or len(given) < 2:
        return {}
    splits: dict[int, set[Split | None]] = {episode.index: set() for episode in dataset.episodes}
    try:
        for name, text in given.items():
            if not (ends := re.fullmatch(r"(\d*):(\d*)", str(text).replace(" ", ""))):
                raise ValueError(f"{name} is {text!r}; expected a range such as '0:40'")
            for index in splits:
                if int(ends[1] or 0) <= index < float(ends[2] or "inf"):
                    splits[index].add(parse_split(name))
        if odd := [index for index, found in splits.items() if len(found) != 1]:
            raise ValueError(f"episode {odd[0]} is in {len(splits[odd[0]])} of them, not in one")
    except ValueError as error:
        raise DataError(
            f"{dataset.root}/meta/info.json, splits: {error}. Correct them, or remove them."
        ) from None
    chosen = {index: found.pop() for index, found in splits.items()}
    return chosen if len(set(chosen.values())) > 1 else {}
