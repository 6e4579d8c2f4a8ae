"""Made-up recordings with named tasks and steps, for the demo and the GPU check."""

import csv
from functools import partial
from pathlib import Path

import numpy as np

from mtid.data.catalog import Catalog, Step, Video
from mtid_runtime.core.arrays import Floats

# Steps in one tuple happen in any order.
PROCEDURES: dict[str, tuple[tuple[str, ...], ...]] = {
    "Make tea": (
        ("fill kettle",),
        ("boil water", "fetch cup"),
        ("add tea bag",),
        ("pour water",),
        ("stir",),
    ),
    "Make coffee": (
        ("fill kettle",),
        ("boil water", "grind beans"),
        ("fill filter",),
        ("pour water",),
        ("serve",),
    ),
    "Repot a plant": (
        ("fetch pot",),
        ("add soil", "loosen roots"),
        ("place plant",),
        ("press soil",),
        ("pour water",),
    ),
}


def synthetic_catalog(videos_per_task: int = 14, width: int = 16) -> Catalog:
    """A row is noise, plus a vector for the task and one for the step under way."""
    stream, tasks, videos = np.random.RandomState(0), sorted(PROCEDURES), []
    names = sorted({step for stages in PROCEDURES.values() for stage in stages for step in stage})
    vectors = {name: stream.standard_normal(width) for name in sorted([*names, *tasks])}
    for task, stages in PROCEDURES.items():
        for take in range(videos_per_task):
            rows, steps = [vectors[task]] * 3, []
            for step in (str(step) for stage in stages for step in stream.permutation(stage)):
                seconds = stream.randint(4, 9)
                steps.append(Step(names.index(step), len(rows), len(rows) + seconds - 1))
                rows += [vectors[task] + vectors[step]] * seconds
            features = rows + 0.5 * stream.standard_normal((len(rows), width))
            read = partial(_held, features.astype(np.float32), steps)
            videos.append(Video(f"{task.split()[-1]}-{take:02d}", tasks.index(task), None, read))
    return Catalog(
        "recordings", Path("synthetic"), tuple(tasks), tuple(names), None, videos, published=False
    )


def write_recordings(folder: Path, videos_per_task: int = 14, width: int = 16) -> None:
    catalog = synthetic_catalog(videos_per_task, width)
    (folder / "features").mkdir(parents=True)
    with (folder / "steps.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "task", "step", "start", "end"])
        for video in catalog.videos:
            features, steps = video.read()
            np.save(folder / "features" / f"{video.name}.npy", features)
            for step, *times in steps:
                table.writerow([video.name, catalog.tasks[video.task], catalog.steps[step], *times])


def _held(features: Floats, steps: list[Step]) -> tuple[Floats, list[Step]]:
    return features, steps
