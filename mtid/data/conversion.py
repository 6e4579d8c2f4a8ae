"""Check a source's labels against their features, then write both as recordings."""

import dataclasses
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import get_args

import numpy as np

from mtid.config import DataConfig
from mtid.data.catalog import Catalog, UnusableVideo
from mtid.data.dataset import read_windows
from mtid.data.feature_files import FeatureFolder
from mtid.data.journals import convert_journal
from mtid.data.layouts import read_catalog
from mtid.data.recordings import (
    Description,
    catalog_of,
    description_files,
    features_path,
    read_description,
    steps_files,
)
from mtid.labels.reader import ONLY_TASK, Format, Labels, Options, Row, Split, warn_of
from mtid.labels.sources import read_labels, recognise
from mtid.labels.steps_csv import is_template, steps_file, template
from mtid_runtime.core.atomic import check_output, publish, write_bytes
from mtid_runtime.core.limits import MIN_HORIZON
from mtid_runtime.core.progress import log, progress
from mtid_runtime.errors import DataError, InputError, OutputError
from mtid_runtime.robot.journal.reader import journal_file


def convert(source: str | Path, out: str | Path, options: Options | None = None) -> bool:
    """Write `out/steps.csv`, and the features where there are any. Says whether there are.

    `out` may be a folder from `mtid features`. Nothing is written if no video would be usable.
    """
    source, out, options = Path(source), Path(out), options or Options()
    if journal_file(source):
        convert_journal(source, out, options)
        return True
    kind, files = recognise(source, options)
    folder = _features_folder(source if kind.has_features else out, out, options)
    copying = folder.resolve() != features_path(out).resolve()
    _check_out(source, out, folder if copying else None)
    features = FeatureFolder(folder)
    if options.features is not None and features.is_empty:
        raise InputError(f"--features {options.features} holds no .npy or .npz file.")

    if features.is_empty:
        description = Description(options.feature_fps or 1)
    else:
        description = _describe(kind, source, folder, options)
    labels = read_labels(kind, files, options, features.videos)
    if not labels.rows:  # the source has tasks, and no steps
        names = sorted({*labels.outline, *features.videos.names})
        write_bytes(out / "steps.csv", template(names, labels.outline))
        return False
    _orient(features, labels, options, own=kind.has_features and options.features is None)
    catalog = catalog_of(source, labels.rows, features, description)
    if not features.is_empty:
        _check_usable(catalog)

    rows = [dataclasses.replace(row, video=features.video_name(row.video)) for row in labels.rows]
    if out.exists():
        _write(out, rows, features, description, copying)
    else:
        with publish(out) as draft:
            _write(draft, rows, features, description, copying)
            check_output(out, lambda _: False, "a dataset of this conversion")
    return not features.is_empty


def _orient(features: FeatureFolder, labels: Labels, options: Options, own: bool) -> None:
    """Where every frame is labelled, their number shows which way time runs in the features."""
    row_a_frame, uneven = own and options.feature_fps in (None, options.fps), []
    for video, file in features.match(labels.frames).items():
        with suppress(UnusableVideo):  # it is listed as skipped later
            length = features.orient(file, frames := labels.frames[video], transposed=own)
            if row_a_frame and abs(length - frames) > max(1, options.fps or 1):
                uneven.append(f"{video}, with {frames} labels for {length} frames")
    if uneven and options.feature_fps is None:
        raise DataError(
            f"The labels and the features differ in length: {'; '.join(uneven[:3])}. Check that "
            "each frame has a line. If one file only stops early, or the features have another "
            "rate, give their rate with --feature-fps."
        )
    warn_of("The labels and the features differ in length, and are aligned at their start", uneven)


def _check_usable(catalog: Catalog) -> None:
    """Raise as `mtid data` would. Its warnings are left for when the result is read."""
    try:
        read_windows(catalog, MIN_HORIZON, DataConfig(), get_args(Split))
    except DataError as error:
        raise DataError(f"Nothing was written. {error}") from None


def _features_folder(home: Path, out: Path, options: Options) -> Path:
    """--features, which may be a whole dataset, else those of `home`, else those of `out`."""
    if options.features is None:
        return features_path(home if any(features_path(home).glob("*")) else out)
    if not options.features.is_dir():
        raise InputError(f"--features {options.features} is not a folder.")
    inner = features_path(options.features)
    return inner if inner.is_dir() else options.features


def _check_out(source: Path, out: Path, copied: Path | None) -> None:
    for folder in (source, copied):
        if (
            folder is not None
            and folder.is_dir()
            and out.resolve().is_relative_to(folder.resolve())
        ):
            raise OutputError(f"--out {out} is within {folder}, which is never changed.")
    check_output(out, Path.is_dir, "a folder")
    for path in steps_files(out):
        if not is_template(path):
            raise OutputError(
                f"{path} already has labels, so it was left alone. Move it away or choose "
                "another --out."
            )
    if out.is_dir() and not steps_files(out) and _holds_dataset(out):
        raise OutputError(f"{out} already holds a dataset, so it was left alone.")
    if copied is not None and (any(features_path(out).glob("*")) or description_files(out)):
        raise OutputError(
            f"{out} already has features or a dataset.json, so it was left alone. Choose another "
            f"--out, or use its own with --features {features_path(out)}."
        )


def _holds_dataset(folder: Path) -> bool:
    with suppress(DataError):
        return bool(read_catalog(folder, DataConfig()))
    return False


def _describe(kind: Format, source: Path, folder: Path, options: Options) -> Description:
    """The features' rate comes from a dataset that they are part of, or from a flag."""
    root = folder.parent if folder.name.lower() == "features" else folder
    if described := description_files(root):
        description = read_description(root)
        if options.feature_fps not in (None, description.fps):
            raise InputError(
                f"{described[0]} gives {description.fps:g} rows a second, and --feature-fps "
                f"{options.feature_fps:g}. Correct the one that is wrong."
            )
    elif options.feature_fps is not None:
        description = Description(options.feature_fps)
    elif any(options.fps is None or not path.samefile(source) for path in steps_files(root)):
        description = Description()
    elif kind.own_rate:
        raise InputError(
            f"Nothing says how many rows a second the features in {folder} have. Add "
            f"--feature-fps: the frames of {kind.name} need not be those of the video."
        )
    elif options.fps is not None:
        description = Description(options.fps)
    else:
        raise InputError(
            f"Nothing says how many rows a second the features in {folder} have. "
            "Add --feature-fps, or --fps if they have a row for each frame."
        )
    log.info("The features' rate is taken as %g rows a second.", description.fps)
    return description


def _write(
    out: Path, rows: list[Row], features: FeatureFolder, description: Description, copying: bool
) -> None:
    """The labels go last, so that a folder is a dataset only once it is whole."""
    if copying:
        files = features.match({row.video for row in rows}).values()
        with (
            publish(out / "features") as draft,
            progress("Copying features", len(files)) as advance,
        ):
            draft.mkdir()
            for file in files:
                target = draft / file.relative_to(features.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                if file in features.transposed:
                    np.save(target.with_suffix(".npy"), features.read(file))
                elif file.is_file():
                    shutil.copyfile(file, target)
                advance()
    if not description_files(out) and (not features.is_empty or description != Description()):
        plain = {key: value for key, value in dataclasses.asdict(description).items() if value}
        write_bytes(out / "dataset.json", json.dumps(plain, indent=1).encode())
    rows = [dataclasses.replace(row, task=row.task or ONLY_TASK) for row in rows]
    rows.sort(key=lambda row: (row.video, row.start, row.end))
    write_bytes(out / "steps.csv", steps_file(rows))
