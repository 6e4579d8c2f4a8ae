"""Cut a video into windows: T consecutive steps with their start and goal observations."""

import math
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mtid.config import WindowSetting
from mtid.data.catalog import Step, UnusableVideo
from mtid_runtime.core.arrays import Array, Floats, Ints
from mtid_runtime.core.atomic import check_output, publish
from mtid_runtime.core.observations import OBSERVATION_SECONDS

# First row of the start observation relative to s, and of the goal relative to e.
OFFSETS: dict[WindowSetting, tuple[int, int]] = {
    "pdpp": (0, -2),
    "kepp": (-1, -1),
    "before": (-3, -2),
}
_NPZ_MARK = b"mtid windows"


@dataclass(frozen=True)
class Windows:
    start: Floats  # (windows, O), unscaled
    goal: Floats  # (windows, O), unscaled
    steps: Ints  # (windows, T)
    task: Ints  # (windows,)
    video: Ints  # (windows,), indices into Dataset.videos
    seconds: Ints  # (windows, 2), s of the first step and e of the last

    def __len__(self) -> int:
        return len(self.task)

    def take(self, rows: Ints | slice) -> "Windows":
        return Windows(**{name: column[rows] for name, column in vars(self).items()})

    def spread(self, count: int) -> "Windows":
        """At most `count` windows, evenly spaced."""
        return self.take(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))


class WindowCollector:
    """Joins videos' windows by growing in place, where concatenating would hold them twice."""

    def __init__(self, horizon: int) -> None:
        self._bytes = {name: bytearray() for name in Windows.__dataclass_fields__}
        self._horizon = horizon

    def add(self, windows: Windows) -> None:
        for name, column in vars(windows).items():
            self._bytes[name] += column.tobytes()

    def finish(self, observation_dim: int) -> Windows:
        def column(name: str, dtype: type, *shape: int) -> Array:
            return np.frombuffer(self._bytes[name], dtype).reshape(-1, *shape)

        return Windows(
            column("start", np.float32, observation_dim),
            column("goal", np.float32, observation_dim),
            column("steps", np.int64, self._horizon),
            column("task", np.int64),
            column("video", np.int64),
            column("seconds", np.int64, 2),
        )


def observe(features: Floats, first_row: int | Ints) -> Floats:
    """The observation, (O,), that starts at a row; or (N, O) for N rows.

    An observation that would leave the video is shifted inside it.
    """
    inside = np.clip(first_row, 0, len(features) - OBSERVATION_SECONDS)
    seconds: Floats = features[inside[..., None] + np.arange(OBSERVATION_SECONDS)]
    return seconds.reshape(*inside.shape, OBSERVATION_SECONDS * features.shape[1])


def cut_windows(
    features: Floats, steps: list[Step], horizon: int, setting: WindowSetting, task: int, video: int
) -> Windows:
    """Every window of a video with at least `horizon` steps; `features` is (seconds, width)."""
    rows = len(features)
    if rows < OBSERVATION_SECONDS:
        raise UnusableVideo(f"features cover {rows} s; an observation needs {OBSERVATION_SECONDS}")
    first = np.array([math.floor(step.start) for step in steps], np.int64)[: 1 - horizon]
    last = np.array([min(math.ceil(step.end), rows - 1) for step in steps], np.int64)[horizon - 1 :]
    ids = np.array([step.id for step in steps], np.int64)
    start_offset, goal_offset = OFFSETS[setting]
    return Windows(
        observe(features, first + start_offset),
        observe(features, last + goal_offset),
        np.lib.stride_tricks.sliding_window_view(ids, horizon),
        np.full(len(first), task, np.int64),
        np.full(len(first), video, np.int64),
        np.stack([first, last], axis=1),
    )


def sub_chain_positions(horizon: int) -> list[list[int]]:
    """Positions of Skip-Plan's sub-chains (a_1, a_t, a_T), counted from zero."""
    return [[0, middle, horizon - 1] for middle in range(1, horizon - 1)]


def save_windows(windows: Windows, path: Path) -> None:
    """Write `start`, `goal`, `steps` and `task` as an `.npz`."""
    check_output(path, _is_windows_file, "a windows file")
    with publish(path) as draft:
        with draft.open("wb") as file:
            np.savez(
                file, start=windows.start, goal=windows.goal, steps=windows.steps, task=windows.task
            )
        with zipfile.ZipFile(draft, "a") as archive:
            archive.comment = _NPZ_MARK


def _is_windows_file(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _NPZ_MARK
    except (OSError, zipfile.BadZipFile):
        return False
