"""COIN (Tang et al., 2019), with S3D features."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mtid.data.benchmarks import published_layout, split_lists
from mtid.data.benchmarks.s3d import read_s3d
from mtid.data.catalog import Catalog, Step, UnusableVideo, Video
from mtid.text_files import read_json
from mtid_runtime.core.arrays import Floats

TRAIN_LIST, TEST_LIST, ANNOTATIONS = "coin_train_70.json", "coin_test_30.json", "COIN.json"
TASK_COUNT, STEP_COUNT = 180, 778


def read_coin(root: Path) -> Catalog:
    tasks = [f"task {index}" for index in range(TASK_COUNT)]
    steps = [f"step {index}" for index in range(STEP_COUNT)]
    task_steps = defaultdict(set)
    videos, unsplit = [], [(None, root / ANNOTATIONS)]
    for split, path in split_lists(root, TRAIN_LIST, TEST_LIST).items() or unsplit:
        with published_layout(path):
            for key, entry in _entries(read_json(path)):
                task = range(TASK_COUNT).index(int(entry["recipe_type"]))
                tasks[task] = str(entry["class"])
                annotation = []
                for segment in entry["annotation"]:
                    step = range(STEP_COUNT).index(int(segment["id"]) - 1)
                    steps[step] = str(segment["label"])
                    task_steps[task].add(step)
                    annotation.append(Step(step, *map(float, segment["segment"])))
                name = Path(f"{tasks[task]}_{task}_{key}").name
                read = partial(_read, root / "full_npy" / f"{name}.npy", annotation)
                videos.append(Video(name, task, split, read))
    table = tuple(tuple(sorted(task_steps[task])) for task in range(TASK_COUNT))
    return Catalog("coin", root, tuple(tasks), tuple(steps), table, videos)


def _entries(content: Any) -> Iterator[tuple[str, Any]]:
    for group in [content["database"]] if isinstance(content, dict) else content:
        yield from group.items()


def _read(path: Path, steps: list[Step]) -> tuple[Floats, list[Step]]:
    features, _ = read_s3d(path)
    if steps and steps[-1].end > len(features):
        raise UnusableVideo(
            f"features end at {len(features)} s, before the last step does at {steps[-1].end:g} s"
        )
    return features, steps
