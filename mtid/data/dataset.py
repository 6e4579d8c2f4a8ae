"""Read a dataset into windows. Each feature file is read once, and only its windows are kept."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mtid.config import DataConfig, WindowSetting, default_window
from mtid.data.catalog import Catalog, Skipped, Step, UnusableVideo, Video, set_aside
from mtid.data.copies import fingerprint, group_copies, sketch
from mtid.data.layouts import DataSource, read_catalog
from mtid.data.windows import WindowCollector, Windows, cut_windows
from mtid.labels.reader import Split
from mtid_runtime.core.arrays import Floats, Ints
from mtid_runtime.core.limits import check_horizon
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.progress import log, progress
from mtid_runtime.errors import DataError, MtidWarning

TEST_SHARE = 0.3
_LATEST_SECOND = 2.0**40
_EXAMPLES = 5


class SkippedWarning(MtidWarning):
    """Some videos cannot be used. `Dataset.skipped` has them all."""


@dataclass(frozen=True)
class LabelledVideo:
    """A whole video. `features` is (seconds, width), unscaled; `steps` are never padded."""

    name: str
    task: int
    features: Floats
    steps: list[Step]


@dataclass(frozen=True)
class Dataset:
    """`videos` names the videos of the splits that were read; `usable` has those not skipped.

    `fingerprints` holds a hash of each usable video's features, by name, and `sketches` what tells
    its near copies, by that hash. `task_ids` and `step_ids` turn the catalog's ids into those of
    the windows and of `read_videos`.
    `step_counts` says how often each of the catalog's steps occurs in the usable videos.
    """

    catalog: Catalog
    observation_dim: int
    windows: dict[Split, Windows]
    videos: tuple[str, ...]
    skipped: list[Skipped]
    split_source: str
    window: WindowSetting
    usable: dict[Split, list[Video]]
    fingerprints: dict[str, str]
    sketches: dict[str, Floats]
    task_ids: Ints
    step_ids: Ints
    step_counts: Ints

    def read_videos(self, split: Split) -> Iterator[LabelledVideo]:
        """Read the usable videos of a split again, one at a time."""
        for video in self.usable[split]:
            try:
                features, steps = video.read()
            except UnusableVideo as reason:
                raise DataError(f"{video.name} changed while it was in use: {reason}.") from None
            steps = [step._replace(id=int(self.step_ids[step.id])) for step in steps]
            yield LabelledVideo(video.name, int(self.task_ids[video.task]), features, steps)

    def renumbered(self, tasks: Ints, steps: Ints) -> "Dataset":
        """The same data with task i called `tasks[i]` and step j `steps[j]`. The catalog stays."""
        windows = {
            split: dataclasses.replace(part, task=tasks[part.task], steps=steps[part.steps])
            for split, part in self.windows.items()
        }
        return dataclasses.replace(
            self, windows=windows, task_ids=tasks[self.task_ids], step_ids=steps[self.step_ids]
        )

    def knowing(self, sketches: Mapping[str, Floats]) -> "Dataset":
        """The same data, able to tell near copies of other videos too, such as a checkpoint's."""
        if sketches.keys() <= self.sketches.keys():
            return self
        return dataclasses.replace(self, sketches={**sketches, **self.sketches})

    @cached_property
    def _groups(self) -> dict[str, str]:
        videos = (video for split in self.usable.values() for video in split)
        return _same_footage(videos, self.fingerprints, self.sketches)

    def footage(self, split: Split) -> list[str]:
        """For each usable video, a fingerprint that it shares with its copies and other views."""
        return [self._groups[self.fingerprints[video.name]] for video in self.usable[split]]

    def videos_among(self, split: Split, fingerprints: Iterable[str]) -> list[str]:
        """The names of the split's videos that are, or nearly are, those of these fingerprints."""
        wanted = {self._groups.get(key, key) for key in fingerprints}
        pairs = zip(self.usable[split], self.footage(split), strict=True)
        return [video.name for video, footage in pairs if footage in wanted]

    def copies_across(self, split: Split) -> dict[str, str]:
        """The split's videos that have a copy in another split that was read, each with one."""
        elsewhere = {
            footage: f"{video.name!r} in {other}"
            for other, videos in self.usable.items()
            if other != split
            for video, footage in zip(videos, self.footage(other), strict=True)
        }
        pairs = zip(self.usable[split], self.footage(split), strict=True)
        return {video.name: elsewhere[footage] for video, footage in pairs if footage in elsewhere}

    def describe_copies_across(self, split: Split) -> str | None:
        if not (copies := self.copies_across(split)):
            return None
        name, original = next(iter(copies.items()))
        return (
            f"{len(copies)} of the {len(self.usable[split])} {split} videos of {self.catalog.root} "
            f"are copies, near copies or other views of videos in another split, such as {name!r} "
            f"of {original}, so their scores would be too high. Give them the same split, or "
            "remove them."
        )

    def require(self, split: Split) -> Windows:
        if not len(self.windows[split]):
            raise DataError(
                f"{self.catalog.root} has no {split} windows ({self.split_source}). Add videos to "
                "that split or shorten the horizon; `mtid data` lists what was skipped."
            )
        return self.windows[split]

    def task_steps(self) -> tuple[tuple[int, ...], ...]:
        """Each task's steps: the dataset's own table, else those seen with it in training."""
        if self.catalog.task_steps is not None:
            return self.catalog.task_steps
        train = self.windows["train"]
        return tuple(
            tuple(np.unique(train.steps[train.task == task]).tolist())
            for task in range(len(self.catalog.tasks))
        )


def load_dataset(
    source: DataSource,
    horizon: int,
    config: DataConfig,
    splits: Collection[Split] = ("train", "test"),
) -> Dataset:
    """Read the windows of `splits`. Other feature files are opened only to draw a seeded split."""
    check_horizon(horizon)
    catalog = read_catalog(source, config)
    dataset = read_windows(catalog, horizon, config, splits)
    log.info("Read %s as %s (%s).", catalog.root, catalog.kind, dataset.split_source)
    for doubt in catalog.doubts():
        warnings.warn(doubt, stacklevel=2)
    if skipped := dataset.skipped:
        more = "\n  `mtid data` lists them all." if skipped[_EXAMPLES:] else ""
        message = f"Videos skipped: {len(skipped)}.{_examples(skipped)}{more}"
        warnings.warn(message, SkippedWarning, stacklevel=2)
    return dataset


def read_windows(
    catalog: Catalog, horizon: int, config: DataConfig, splits: Collection[Split]
) -> Dataset:
    """The work of `load_dataset`, with its errors but none of its notices and warnings."""
    videos, split_source = _assign_splits(catalog, config)
    videos = [video for video in videos if video.split in splits]
    if catalog.videos and not videos:
        raise DataError(
            f"{catalog.root} has no video in the {' or '.join(splits)} split ({split_source})."
        )
    window = config.window or default_window(catalog.kind)
    collectors = {split: WindowCollector(horizon) for split in splits}
    skipped, widths = list(catalog.skipped), dict[int, str]()
    usable: dict[Split, list[Video]] = {split: [] for split in splits}
    fingerprints, sketches, counts = {}, {}, np.zeros(len(catalog.steps), np.int64)
    with progress("Reading features", len(videos)) as advance:
        for index, video in enumerate(videos):
            try:
                features, steps = video.read()
                padded = _usable_steps(catalog, steps, horizon)
                windows = cut_windows(features, padded, horizon, window, video.task, index)
            except UnusableVideo as reason:
                skipped.append(Skipped(video.name, str(reason)))
            else:
                widths.setdefault(features.shape[1], video.name)
                _check_one_width(catalog, widths)
                collectors[video.split or "train"].add(windows)
                usable[video.split or "train"].append(video)
                fingerprints[video.name] = key = fingerprint(features)
                sketches[key] = sketch(features)
                np.add.at(counts, [step.id for step in steps], 1)
            advance()
    catalog.check_fit()
    if not widths:
        causes = "".join(f"\n{doubt}" for doubt in catalog.doubts())
        raise DataError(
            f"{catalog.root} has no usable video ({split_source}); {len(skipped)} skipped."
            f"{_examples(skipped)}{causes}"
        )
    width = OBSERVATION_SECONDS * next(iter(widths))
    return Dataset(
        catalog=catalog,
        observation_dim=width,
        windows={split: collector.finish(width) for split, collector in collectors.items()},
        videos=tuple(video.name for video in videos),
        skipped=skipped,
        split_source=split_source,
        window=window,
        usable=usable,
        fingerprints=fingerprints,
        sketches=sketches,
        task_ids=np.arange(len(catalog.tasks)),
        step_ids=np.arange(len(catalog.steps)),
        step_counts=counts,
    )


def _assign_splits(catalog: Catalog, config: DataConfig) -> tuple[list[Video], str]:
    videos, source = catalog.videos, catalog.split_source
    if not any(video.split for video in videos):
        videos = _divide(videos, TEST_SHARE, config.split_seed)
        source = f"seeded 70/30 split by video within each task, seed {config.split_seed}"
    if config.holdout:
        train, val = ([v for v in videos if v.split == split] for split in ("train", "val"))
        videos = _divide(train, config.holdout, config.split_seed) + val
        source += f"; a holdout of {config.holdout:g} stands in for the test split"
    return videos, source


def _divide(videos: list[Video], share: float, seed: int) -> list[Video]:
    """Draw a test split. Copies and views go where the first of them does, so all are opened."""
    fingerprints, sketches = {}, {}
    with progress("Looking for copies", len(videos)) as advance:
        for video in videos:
            with suppress(UnusableVideo):  # it is listed as skipped when its split is read
                features, _ = video.read()
                fingerprints[video.name] = key = fingerprint(features)
                sketches[key] = sketch(features)
            advance()
    groups, firsts = _same_footage(videos, fingerprints, sketches), dict[str, Video]()
    leader = {video.name: video for video in videos}
    # Where all are copies of one, no draw is right, and scoring the usual one is refused for that.
    if len(set(groups.values())) > 1:
        for name, key in fingerprints.items():
            leader[name] = firsts.setdefault(groups[key], leader[name])
    test = set_aside([video for video in videos if leader[video.name] is video], share, seed)
    return [
        dataclasses.replace(video, split="test" if leader[video.name].name in test else "train")
        for video in videos
    ]


def _same_footage(
    videos: Iterable[Video], fingerprints: Mapping[str, str], sketches: Mapping[str, Floats]
) -> dict[str, str]:
    """For each fingerprint, the least among those of its copies and of their other cameras."""
    groups, views = group_copies(sketches), defaultdict(list)
    for video in videos:
        for name in {video.name, video.view_of} - {""} if video.name in fingerprints else ():
            views[name].append(fingerprints[video.name])
    members = defaultdict(list)
    for key, group in groups.items():
        members[group].append(key)
    for keys in views.values():
        first, *others = sorted({groups[key] for key in keys})
        joined = [key for other in others for key in members.pop(other)]
        members[first] += joined
        groups |= dict.fromkeys(joined, first)
    return groups


def _usable_steps(catalog: Catalog, steps: list[Step], horizon: int) -> list[Step]:
    if not all(abs(time) < _LATEST_SECOND for step in steps for time in (step.start, step.end)):
        raise UnusableVideo("a step's start or end is not a usable number")
    if not steps or (len(steps) < horizon and not catalog.published):
        raise UnusableVideo(f"{len(steps)} steps, fewer than the horizon of {horizon}")
    return steps[:1] * (horizon - len(steps)) + steps


def _check_one_width(catalog: Catalog, widths: dict[int, str]) -> None:
    if len(widths) > 1:
        found = " and ".join(f"{width} wide for {name}" for width, name in widths.items())
        advice = catalog.mismatch() or "Use one encoder for all videos."
        raise DataError(f"{catalog.root}: features are {found}. {advice}")


def _examples(skipped: list[Skipped]) -> str:
    return "".join(f"\n  {entry.video}: {entry.reason}" for entry in skipped[:_EXAMPLES])
