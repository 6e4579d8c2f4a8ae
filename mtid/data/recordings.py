"""The recordings format: `steps.csv`, `features/<video>.npy` and an optional `dataset.json`."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from mtid.data.catalog import Catalog, Skipped, Step, UnusableVideo, Video, check_starts
from mtid.data.feature_files import FeatureFolder, as_seconds
from mtid.data.plausibility import FeatureFit
from mtid.labels.checks import check_video, label_doubts, number_names
from mtid.labels.folders import entries_named
from mtid.labels.names import loose_name
from mtid.labels.reader import MAX_FPS, MIN_FPS, ONLY_TASK, Options, Row, Split, warn
from mtid.labels.steps_csv import has_header, read_steps
from mtid.text_files import read_json
from mtid_runtime.bundle.encoder import EncoderSpec
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.records import Record, from_plain
from mtid_runtime.errors import DataError

# The last two are what Windows makes of the name when it hides suffixes.
_STEPS_FILES = ("steps.csv", "steps.xlsx", "steps.tsv", "steps.csv.csv", "steps.csv.txt")


@dataclass(frozen=True)
class Description(Record):
    """`dataset.json`."""

    fps: Annotated[float, Field(ge=MIN_FPS, le=MAX_FPS)] = 1.0
    encoder: EncoderSpec | None = None
    aspects: dict[str, tuple[Annotated[float, Field(gt=0)], ...]] = field(default_factory=dict)
    """Each video's width over its height, by its name under features/."""
    partly_labelled: bool = False
    """The labels stop long before the videos do, which is otherwise a sign of a wrong rate."""


def steps_files(root: Path) -> list[Path]:
    return entries_named(root, *_STEPS_FILES)


def description_files(root: Path) -> list[Path]:
    return entries_named(root, "dataset.json", "dataset.json.txt")


def features_path(root: Path) -> Path:
    return next(iter(entries_named(root, "features")), root / "features")


def read_description(root: Path) -> Description:
    for path in description_files(root):
        plain = read_json(path)
        if isinstance(plain, dict):
            plain = _known_keys(path, plain)
        try:
            return from_plain(Description, plain)
        except ValueError as error:
            raise DataError(f'{path}: {error}. An example: {{"fps": 15}}') from None
    return Description()


def read_recordings(root: Path) -> Catalog:
    """Read the first table that has steps; a template may lie beside the workbook made of it."""
    files, description = steps_files(root), read_description(root)
    for position, path in enumerate(files, 1):
        labels = read_steps(path, Options())
        if not labels.rows:
            continue
        for other in files[position:]:
            if not has_header(other):  # such as the source that `mtid convert` was given
                continue
            if _content(read_steps(other, Options()).rows) not in (set(), _content(labels.rows)):
                raise DataError(
                    f"{path} and {other.name} hold different steps. Move away the one that is "
                    "out of date."
                )
        features = FeatureFolder(features_path(root))
        # `mtid features` may have extracted more videos after it wrote the template.
        unfilled = [*labels.unfilled, *(features.named if description.encoder else ())]
        catalog = catalog_of(root, labels.rows, features, description, unfilled)
        return dataclasses.replace(catalog, split_source=f"split from {path.name}")
    raise DataError(
        f"{files[0]} has no steps. Add a row for each step, such as: clip1,Make tea,boil water,0,12"
    )


def _content(rows: list[Row]) -> set[tuple[object, ...]]:
    """To a tenth of a second, since a spreadsheet saves times as it shows them."""
    return {(r.video, r.task, r.step, round(r.start, 1), round(r.end, 1), r.split) for r in rows}


def catalog_of(
    root: Path,
    rows: list[Row],
    features: FeatureFolder,
    description: Description,
    unfilled: Iterable[str] = (),
) -> Catalog:
    """Check labels, wherever they were read, and pair them with their feature files."""
    if (without := next((row for row in rows if not row.task), None)) and any(r.task for r in rows):
        raise DataError(f"{without.where}: task is empty. Fill it in on every row, or on none.")
    tasks, steps = number_names(rows, "task"), number_names(rows, "step")
    by_video = defaultdict(list)
    for row in rows:
        by_video[features.video_name(row.video)].append(row)
    empty = {features.video_name(name) for name in unfilled} - set(by_video)
    files, extracted = features.match(by_video), bool(description.encoder) and description.fps == 1
    fit = FeatureFit(description.fps, description.partly_labelled, extracted)

    def read(name: str, split: Split | None, annotation: list[Step]) -> tuple[Floats, list[Step]]:
        if (file := files.get(name)) is None:
            raise UnusableVideo(features.why_missing(name))
        stored = features.read(file)
        fit.add(name, split, stored, annotation)
        seconds = as_seconds(stored, file, description.fps)
        if len(stored) > 1 and (stored == stored[0]).all():
            raise UnusableVideo(f"{file.name} is {'constant' if stored[0].any() else 'all zero'}")
        return seconds, check_starts(annotation, len(seconds))

    def aspects_of(file: Path | None) -> tuple[float, ...]:
        if file is None:
            return ()
        return description.aspects.get(
            file.relative_to(features.path).with_suffix("").as_posix(), ()
        )

    has_split, videos = any(row.split for row in rows), []
    for name, own in sorted(by_video.items()):
        split = check_video(name, own, has_split)
        annotation = [Step(steps[row.step], row.start, row.end) for row in own]
        annotation.sort(key=lambda step: (step.start, step.end, step.id))
        by_model = sum(row.is_model_labelled for row in own)
        task, aspects = tasks[own[0].task], aspects_of(files.get(name))
        view_of = features.video_name(max(row.view_of for row in own))
        reader = partial(read, name, split, annotation)
        videos.append(Video(name, task, split, reader, by_model, aspects, view_of))
    respelt = {loose_name(name) for name in files if name not in features.named}
    unlabelled = sorted(name for name in empty if loose_name(name) not in respelt)
    slips = cache(partial(label_doubts, by_video.values()))  # after any limit is checked
    return Catalog(
        "recordings",
        root,
        tuple(task or ONLY_TASK for task in tasks),
        tuple(steps),
        None,
        videos,
        [Skipped(name, "no steps in steps.csv yet") for name in unlabelled],
        description.encoder,
        published=False,
        split_source="split as given",
        doubts=slips,
        mismatch=fit.mismatch,
    )


def _known_keys(path: Path, plain: dict[str, object]) -> dict[str, object]:
    known = [key.name for key in dataclasses.fields(Description)]
    if unknown := [key for key in plain if key.lower() not in known]:
        is_rate = any(re.search("rate|fp|fs|hz|freq|second", key.lower()) for key in unknown)
        warn(
            f"{path}: {', '.join(map(repr, unknown[:10]))} is not known, and has no effect."
            + (" The key for the rows a second is fps." if is_rate else "")
        )
    return {key.lower(): value for key, value in plain.items() if key.lower() in known}
