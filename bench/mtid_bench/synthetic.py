"""Made-up recordings with named tasks and steps, for the demo."""

import csv
from pathlib import Path

import numpy as np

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


def write_recordings(folder: Path, videos_per_task: int = 14, width: int = 16) -> None:
    """A row is noise, plus a vector for the task and one for the step under way."""
    stream = np.random.RandomState(0)
    steps = {step for stages in PROCEDURES.values() for stage in stages for step in stage}
    vectors = {name: stream.standard_normal(width) for name in sorted(steps | set(PROCEDURES))}
    (folder / "features").mkdir(parents=True)
    with (folder / "steps.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "task", "step", "start", "end"])
        for task, stages in PROCEDURES.items():
            for take in range(videos_per_task):
                video, rows = f"{task.split()[-1]}-{take:02d}", [vectors[task]] * 3
                for step in (str(step) for stage in stages for step in stream.permutation(stage)):
                    seconds = stream.randint(4, 9)
                    table.writerow([video, task, step, len(rows), len(rows) + seconds - 1])
                    rows += [vectors[task] + vectors[step]] * seconds
                features = rows + 0.5 * stream.standard_normal((len(rows), width))
                np.save(folder / "features" / f"{video}.npy", features.astype(np.float32))
