"""Extract features from a folder of videos, one second at a time."""

import dataclasses
import io
import json
import re
import warnings
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mtid.data.catalog import Skipped
from mtid.data.recordings import Description, read_description
from mtid.features.encoders import DEFAULT_ENCODER, Encoder, load_encoder
from mtid.features.video_folder import find_videos
from mtid.labels.steps_csv import template
from mtid_runtime.core.arrays import Floats, Pixels, map_npy
from mtid_runtime.core.atomic import check_output, write_bytes
from mtid_runtime.core.progress import log, progress
from mtid_runtime.errors import InputError, MtidWarning, OutputError
from mtid_runtime.vision.sampling import encode_rows
from mtid_runtime.vision.videos import READER_VERSION, VideoSamples

# Trailing bytes, which NumPy ignores, tie features to their video and reader in one atomic write.
_STAMP = re.compile(rb"\nvideo \d+ -?\d+(?: reader (\d+))?\Z")


@dataclass(frozen=True)
class Extraction:
    encoder: str
    width: int
    extracted: list[str] = field(default_factory=list)
    reused: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def extract_features(videos: str | Path, out: str | Path, encoder: str | None = None) -> Extraction:
    """Write the recordings format to `out`. Run again, it does only what is out of date.

    That is new or changed videos, and those whose rows an older reader may have misread.
    `encoder` defaults to the one that `out` already uses, else to DINOv2-small.
    """
    out = Path(out)
    named, ignored = find_videos(Path(videos), out)
    check_output(out, _may_extend, "a folder of features")
    recorded = read_description(out).encoder
    if encoder is None and recorded is not None:
        model = load_encoder(recorded.source, recorded.revision)
    else:
        model = load_encoder(encoder or DEFAULT_ENCODER)
    if recorded is None:
        description = dataclasses.asdict(Description(1, model.spec))
        write_bytes(out / "dataset.json", json.dumps(description, indent=1).encode())
    elif not recorded.same_features(model.spec):
        raise OutputError(
            f"{out} holds features from another encoder or preprocessing ({recorded.source}), so "
            "it was left alone. Choose another --out."
        )

    report = Extraction(model.spec.source, model.spec.width, skipped=ignored)
    if again := _read_by_older_reader(out) & named.keys():
        log.info("Extracting again what an older reader may have misread: %d videos.", len(again))
    with progress("Extracting features", len(named)) as advance:
        for name, path in named.items():
            advance(0, note=name)
            target = out / "features" / f"{name}.npy"
            try:
                fresh = _extract(path, target, model)
            except InputError as error:
                reason = str(error)
                if target.exists():
                    reason += f" Its earlier features stay in use until you delete {target}."
                report.skipped.append(Skipped(name, reason))
            else:
                (report.extracted if fresh else report.reused).append(name)
            advance()
    if not report.extracted and not report.reused:
        reasons = "".join(f"\n  {entry.video}: {entry.reason}" for entry in report.skipped)
        raise InputError(f"No video in {videos} could be read.{reasons}")
    if left := sorted(_read_by_older_reader(out) - named.keys()):
        warnings.warn(
            f"An older reader may have misread {len(left)} videos in {out}, such as {left[0]}, "
            f"which are not in {videos}. Run `mtid features` on their folder too.",
            MtidWarning,
            stacklevel=2,
        )
    if not (out / "steps.csv").exists():
        write_bytes(out / "steps.csv", template(sorted(report.extracted + report.reused)))
    return report


def video_features(path: Path, encoder: Encoder) -> Floats:
    """A row for each second, (seconds, width). Only one second's frames are held at a time."""
    spec = encoder.spec.preprocessing
    recent: deque[Pixels] = deque(maxlen=spec.frames_per_row)
    rows = bytearray()
    for count, sample in enumerate(VideoSamples(path, spec), 1):
        recent.append(sample())
        if count % spec.frames_per_second == 0:
            rows += encode_rows(recent, 1, spec, encoder.encode).astype(np.float32).tobytes()
    return np.frombuffer(rows, np.float32).reshape(-1, encoder.spec.width)


def _extract(video: Path, target: Path, encoder: Encoder) -> bool:
    """Write `target` unless it is up to date, and say whether it was written."""
    if not video.is_file():
        raise InputError(f"{video} is not a file.")
    status = video.stat()
    stamp = f"\nvideo {status.st_size} {status.st_mtime_ns} reader {READER_VERSION}".encode()
    if target.is_file() and _tail(target).endswith(stamp) and _is_whole(target):
        return False
    content = io.BytesIO()
    np.save(content, video_features(video, encoder))
    write_bytes(target, content.getvalue() + stamp)
    return True


def _read_by_older_reader(out: Path) -> set[str]:
    """The videos in `out` whose rows came from an earlier version of the video reader."""
    folder = out / "features"
    stamps = {file: _STAMP.search(_tail(file)) for file in folder.rglob("*.npy") if file.is_file()}
    return {
        file.relative_to(folder).with_suffix("").as_posix()
        for file, stamp in stamps.items()
        if stamp and int(stamp[1] or 1) < READER_VERSION
    }


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 128))
        return file.read()


def _is_whole(path: Path) -> bool:
    try:
        map_npy(path)
    except ValueError:
        return False
    return True


def _may_extend(out: Path) -> bool:
    """Whether nothing in `out` would be overwritten, or mixed with other features."""
    if not out.is_dir():
        return False
    if (out / "dataset.json").exists():
        return read_description(out).encoder is not None
    return not any(out.glob("features/*"))
