"""NIV (Alayrac et al., 2016), with S3D features. The download holds ids only."""

from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np

from mtid.data.benchmarks import published_layout, split_lists
from mtid.data.benchmarks.s3d import read_s3d
from mtid.data.catalog import Catalog, Step, UnusableVideo, Video
from mtid.labels.reader import Split
from mtid.text_files import read_json
from mtid_runtime.core.arrays import Floats

TRAIN_LIST, TEST_LIST = "train70.json", "test30.json"

# By task id: the prefix of its videos, its name and its step ids. Spellings are the dataset's.
_TASKS = (
    ("changing_tire", "Changing a car tire", range(11)),
    ("coffee", "making coffee", range(19, 29)),
    ("cpr", "perform cardio pulmonary ressucitation", range(29, 36)),
    ("jump_car", "jump car battery", range(36, 48)),
    ("repot", "repotting plant", range(11, 19)),
)
_STEPS = (
    "start loose", "jack up", "unscrew wheel", "withdraw wheel", "put wheel", "screw wheel",
    "jack down", "tight wheel", "brake on", "get things out", "put things back",
    "put soil", "take plant", "loosen root", "place plant", "add top", "water plant", "tap pot",
    "cover hole",
    "fill water", "add coffee", "even surface", "put filter", "screw top", "see coffee",
    "withdraw stove", "pour cofee", "put stove", "grind coffe",
    "check breathing", "check response", "give breath", "give compression", "check pulse",
    "open airway", "call emergency",
    "get car", "connect redempty", "connect redfull", "connect black", "ground black",
    "start fullcar", "start emptycar", "remove ground", "remove black", "disconnect redfull",
    "disconnect redempty", "open hood",
)  # fmt: skip


def unlisted_videos(root: Path) -> list[tuple[int, str]]:
    """Task and name of each feature file that is named like one of NIV's."""
    return [
        (task, path.stem)
        for task, (prefix, _, _) in enumerate(_TASKS)
        for path in sorted(root.glob(f"processed_data/{prefix}_*.npy"))
    ]


def read_niv(root: Path) -> Catalog:
    entries: list[tuple[int, str, Split | None]] = []
    for split, path in (lists := split_lists(root, TRAIN_LIST, TEST_LIST)).items():
        with published_layout(path):
            for entry in read_json(path):
                task = range(len(_TASKS)).index(int(entry["task_id"]))
                # The lists hold paths on their authors' machines, with either kind of slash.
                entries.append((task, PureWindowsPath(entry["feature"]).stem, split))
    if not lists:
        entries = [(task, name, None) for task, name in unlisted_videos(root)]
    videos = [
        Video(name, task, split, partial(_read, root / "processed_data" / f"{name}.npy"))
        for task, name, split in entries
    ]
    tasks = tuple(name for _, name, _ in _TASKS)
    return Catalog("niv", root, tasks, _STEPS, tuple(tuple(ids) for _, _, ids in _TASKS), videos)


def _read(path: Path) -> tuple[Floats, list[Step]]:
    features, record = read_s3d(path)
    try:
        columns = (np.ravel(record[key]) for key in ("steps_ids", "steps_starts", "steps_ends"))
        return features, [
            Step(range(len(_STEPS)).index(step), float(start), float(end))
            for step, start, end in zip(*columns, strict=True)
        ]
    except (KeyError, TypeError, ValueError):
        raise UnusableVideo(
            f"{path.name} lacks valid steps_ids, steps_starts and steps_ends"
        ) from None
