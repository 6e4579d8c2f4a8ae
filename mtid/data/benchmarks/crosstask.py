"""CrossTask (Zhukov et al., 2019), with S3D features or its own."""

from functools import partial
from pathlib import Path

from mtid.config import DataConfig
from mtid.data.benchmarks import published_layout, split_lists
from mtid.data.benchmarks.s3d import read_s3d
from mtid.data.catalog import Catalog, Step, UnusableVideo, Video, check_starts
from mtid.data.feature_files import as_seconds, read_rows
from mtid.labels.reader import Split
from mtid.text_files import read_json, read_text
from mtid_runtime.core.arrays import Floats

_UNSHARED = {133: {"data.crosstask_steps": 133}}


def read_crosstask(root: Path, config: DataConfig) -> Catalog:
    release = root / "crosstask_release"
    table = _read_tasks(release / "tasks_primary.txt")
    ids: dict[tuple[str, str], int] = {}
    # With 105 steps, tasks share the steps that have the same name.
    shared = config.crosstask_steps == 105
    task_steps = tuple(
        tuple(
            ids.setdefault(("" if shared else f"{key}/{n}", name), len(ids))
            for n, name in enumerate(names)
        )
        for key, (_, names) in table.items()
    )
    task_ids = {key: index for index, key in enumerate(table)}

    entries: list[tuple[int, str, Split | None]] = []
    for split, path in (lists := split_lists(release, "train_list.json", "test_list.json")).items():
        with published_layout(path):
            for entry in read_json(path):
                name = Path(f"{entry['task']}_{entry['vid']}").name
                entries.append((task_ids[str(entry["task"])], name, split))
    if not lists:
        for path in sorted(release.glob("annotations/*.csv")):
            if (key := path.stem.partition("_")[0]) in task_ids:
                entries.append((task_ids[key], path.stem, None))

    # Some copies of the S3D features unpack inside the folder of CrossTask's own.
    nested = root / "crosstask_features" / "processed_data"
    folder = nested if nested.is_dir() else root / "processed_data"
    wanted = config.crosstask_features
    s3d = folder if wanted == "s3d" or (wanted == "auto" and folder.is_dir()) else None
    videos = [
        Video(name, task, split, partial(_read, root, name, task_steps[task], s3d))
        for task, name, split in entries
    ]
    tasks, steps = tuple(title for title, _ in table.values()), tuple(name for _, name in ids)
    return Catalog("crosstask", root, tasks, steps, task_steps, videos, other_numberings=_UNSHARED)


def _read_tasks(path: Path) -> dict[str, tuple[str, list[str]]]:
    """Title and step names by task key. A task is five lines: key, title, link, count, steps."""
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    with published_layout(path):
        return {
            lines[i]: (lines[i + 1], lines[i + 4].split(",")) for i in range(0, len(lines) or 1, 5)
        }


def _read(
    root: Path, name: str, step_ids: tuple[int, ...], s3d: Path | None
) -> tuple[Floats, list[Step]]:
    if s3d:
        features, _ = read_s3d(s3d / f"{name}.npy")
    else:
        own = root / "crosstask_features" / f"{name.partition('_')[2]}.npy"
        features = as_seconds(read_rows(own), own)
    path = root / "crosstask_release" / "annotations" / f"{name}.csv"
    if not path.is_file():
        raise UnusableVideo(f"no annotation file annotations/{path.name}")
    id_of_number = dict(enumerate(step_ids, 1))
    with published_layout(path):
        rows = [line.split(",") for line in read_text(path).split()]
        steps = [Step(id_of_number[int(n)], float(s), float(e)) for n, s, e in rows]
    return features, check_starts(steps, len(features))
