"""Turn the runs in a robot's journal into recordings: one video for each."""

import dataclasses
import json
import re
import time
from pathlib import Path
from typing import get_args

from numpy.lib.format import write_array_header_1_0

from mtid.config import DataConfig
from mtid.data.dataset import read_windows
from mtid.data.feature_files import FeatureFolder
from mtid.data.recordings import Description, catalog_of
from mtid.labels.names import KnownVideos, clean_name
from mtid.labels.reader import MODEL, ONLY_TASK, Format, Labels, Options, Row, Split, warn_of
from mtid.labels.runs import RunSteps
from mtid.labels.sources import read_labels
from mtid.labels.steps_csv import steps_file
from mtid_runtime.core.atomic import check_output, publish
from mtid_runtime.core.limits import MIN_HORIZON
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.progress import progress
from mtid_runtime.errors import DataError, InputError, OutputError
from mtid_runtime.robot.journal import reader
from mtid_runtime.robot.journal.format import RunRecord

_TAIL_SECONDS = 30  # kept after the last step, since a camera runs on between jobs


def convert_journal(journal: Path, out: Path, options: Options) -> None:
    """Write a new dataset, or nothing if no run would be usable."""
    for flag in ("features", "fps", "feature_fps"):
        if getattr(options, flag) is not None:
            raise InputError(
                f"--{flag.replace('_', '-')} does not apply to a journal, which holds its own "
                "features, at a row a second."
            )
    if out.resolve().is_relative_to(journal.resolve()):
        raise OutputError(f"--out {out} is within {journal}, which is never changed.")
    _check_new(out)
    if not (runs := reader.runs(journal)):
        raise DataError(f"The journal {journal} holds no runs.")
    with publish(out) as draft:
        (folder := draft / "features").mkdir(parents=True)
        kept: list[RunRecord] = []

        def read(_: list[Path], __: Options, ___: KnownVideos) -> Labels:
            return Labels(_read_runs(journal, runs, folder, kept))

        kind = Format("a journal", "a journal's folder", read, flags=())
        rows = read_labels(kind, [journal], options, KnownVideos()).rows
        warn_of("No task was given or recognised", {row.video for row in rows if not row.task})
        rows = [dataclasses.replace(row, task=row.task or ONLY_TASK) for row in rows]
        description = _describe(kept)
        catalog = catalog_of(journal, rows, FeatureFolder(folder), description)
        try:
            read_windows(catalog, MIN_HORIZON, DataConfig(), get_args(Split))
        except DataError as error:
            raise DataError(f"Nothing was written. {error}") from None
        plain = {key: value for key, value in dataclasses.asdict(description).items() if value}
        (draft / "dataset.json").write_text(json.dumps(plain, indent=1))
        rows.sort(key=lambda row: (row.video, row.start, row.end))
        (draft / "steps.csv").write_bytes(steps_file(rows))
        _check_new(out)


def video_name(run: RunRecord) -> str:
    """It has the time, in UTC, so that the runs of several journals can share a dataset."""
    session = re.sub(r"\W+", "_", run.session).encode()[:64].decode(errors="ignore")
    return f"{session}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(run.began))}-run{run.id}"


def _check_new(out: Path) -> None:
    if out.is_dir() and any(out.iterdir()):
        raise OutputError(f"{out} is not empty, so it was left alone. Choose a new --out.")
    check_output(out, Path.is_dir, "a folder")


def _read_runs(
    journal: Path, runs: list[RunRecord], folder: Path, kept: list[RunRecord]
) -> list[Row]:
    """Write their features and add them to `kept`. The newest usable run sets the encoder."""
    rows: list[Row] = []
    unseen, inferred, foreign = [], [], []
    with progress("Reading runs", len(runs)) as advance:
        for run in reversed(runs):
            if kept and not run.bundle.same_features(kept[0].bundle):
                foreign.append(video_name(run))
            else:
                own = _read_run(journal, run, folder, steps := RunSteps())
                unseen += [f"{row.video}, {row.step!r}" for row in own if row.start >= row.end][:1]
                if seen := [row for row in own if row.start < row.end]:
                    rows += seen
                    kept.append(run)
                    if names := steps.inferred():
                        inferred.append(f"{video_name(run)}, {', '.join(map(repr, names))}")
            advance()
    if not rows:
        raise DataError(
            f"No run in {journal} has a step with features. A run needs frames or rows, and steps "
            "that it was told of or followed."
        )
    warn_of("Runs with the features of an earlier encoder are left out", foreign)
    warn_of("Steps of which no second was seen are left out", unseen)
    warn_of("The follower inferred steps without seeing when, so add their rows", inferred)
    return rows


def _read_run(journal: Path, run: RunRecord, folder: Path, steps: RunSteps) -> list[Row]:
    """The rows go straight to their file, so memory does not grow with a run's length."""
    video = video_name(run)
    width = run.bundle.observation_dim // OBSERVATION_SECONDS
    header = {"descr": "<f4", "fortran_order": False, "shape": (0, width)}
    with (path := folder / f"{video}.npy").open("wb") as file:
        write_array_header_1_0(file, header)  # padded, so that the count can be filled in
        for event in reader.events(journal, run.id):
            steps.add(event)
            if event.kind == "row" and event.features is not None:
                file.write(event.features.tobytes())
        spans = steps.spans()
        end = max((span.end for span in spans if span.start < span.end), default=0)
        length = min(steps.rows, end + min(_TAIL_SECONDS, end // 2))
        file.seek(0)
        write_array_header_1_0(file, header | {"shape": (length, width)})
        file.truncate(file.tell() + 4 * length * width)
    if not length:
        path.unlink()
    task = clean_name(steps.task or "")
    return [
        Row(
            journal,
            f"run {run.id}, second {span.start}",
            video,
            task,
            clean_name(span.step),
            float(span.start),
            float(span.end),
            labelled_by=MODEL if span.believed else "",
        )
        for span in dict.fromkeys(spans)
    ]


def _describe(runs: list[RunRecord]) -> Description:
    """A run's frames had one of its bundle's aspect ratios, or they would have been refused."""
    encoders = {video_name(run): run.bundle.encoder for run in runs if run.bundle.encoder}
    if len(encoders) < len(runs):
        return Description()
    encoder = dataclasses.replace(next(iter(encoders.values())), aspects=())
    aspects = {video: spec.aspects for video, spec in encoders.items() if spec.aspects}
    return Description(encoder=encoder, aspects=aspects)
