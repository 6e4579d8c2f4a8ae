"""Time and peak memory of reading each kind of robot data, at one and at ten times the length.

The encoder only averages pixels, so the figures are those of reading, decoding and resizing.
"""

import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mtid.data.conversion import convert
from mtid.features.extraction import extract_features
from mtid.labels.reader import Options
from mtid_bench.isolation import Isolated
from mtid_bench.machine import memory_mb
from mtid_bench.robot_files import Message, write_bag, write_lerobot, write_lossless_video
from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.core.progress import progress

SCALES = (1, 10)

_FPS, _HEIGHT, _WIDTH = 10, 120, 160
_EPISODES = 3
_STEPS = ("reach", "grasp", "lift")
_STEP_SECONDS = 3


@dataclass(frozen=True)
class Reading:
    source: str
    command: str
    scale: int
    source_mib: float
    seconds: float  # with the start of its process
    peak_mib: float


def measure_reading(seconds: int = 30) -> list[Reading]:
    """`seconds` is the length of the shorter recording. Each run has a process of its own."""
    writers: dict[str, Callable[[Path, list[Pixels]], Path]] = {
        "MP4": lambda path, frames: write_lossless_video(path.with_suffix(".mp4"), frames, _FPS),
        "LeRobot v2.1": partial(_dataset, version="v2.1"),
        "LeRobot v3.0": partial(_dataset, version="v3.0"),
        "LeRobot v3.0, pictures": partial(_dataset, version="v3.0", pictures=True),
        "ROS 1": lambda path, frames: write_bag(path.with_suffix(".bag"), "ros1", _topics(frames)),
        "ROS 2, SQLite": lambda path, frames: write_bag(path, "sqlite3", _topics(frames)),
        "ROS 2, MCAP": lambda path, frames: write_bag(path, "mcap", _topics(frames)),
    }
    readings = []
    with tempfile.TemporaryDirectory() as scratch, progress("Reading", len(writers)) as advance:
        encoder, work = _write_encoder(Path(scratch)), Path(scratch, "work")
        for name, write in writers.items():
            for scale in SCALES:
                source = write(work / "source", _frames(scale * seconds * _FPS))
                size = sum(f.stat().st_size for f in work.rglob("*") if f.is_file()) / 2**20
                jobs: dict[str, Callable[[], object]] = {
                    "features": partial(extract_features, source, work / "rows", str(encoder))
                }
                if name != "MP4":
                    options = Options(topic="/steps" if name.startswith("ROS") else None)
                    jobs["convert"] = partial(convert, source, work / "labels", options)
                for command, job in jobs.items():
                    began = time.perf_counter()
                    with closing(Isolated(job)) as process:
                        peak = process.call(_peak_mib)
                        taken = time.perf_counter() - began
                    readings.append(Reading(name, command, scale, size, taken, peak))
                shutil.rmtree(work)
            advance()
    return readings


def reading_table(readings: list[Reading]) -> tuple[list[str], list[list[str]]]:
    """Titles, and a row for each source and command."""
    figures = {"Seconds": "seconds", "Peak MiB": "peak_mib", "Source MiB": "source_mib"}
    titles = [f"{title}, {scale} ×" for title in figures for scale in SCALES]
    rows = []
    for source, command in dict.fromkeys((each.source, each.command) for each in readings):
        own = [each for each in readings if (each.source, each.command) == (source, command)]
        cells = [f"{getattr(each, field):.1f}" for field in figures.values() for each in own]
        rows.append([source, command, *cells])
    return ["Source", "Command", *titles], rows


def _peak_mib(job: Callable[[], object]) -> float:
    job()
    return memory_mb()[1] * 1e6 / 2**20


def _frames(count: int) -> list[Pixels]:
    """Views of one field of noise, each at its own place, so that no format stores two as one."""
    field = np.random.default_rng(0).integers(256, size=(_HEIGHT + count, _WIDTH, 3), dtype="u1")
    return [field[top : top + _HEIGHT] for top in range(count)]


def _step(frame: int) -> str:
    return _STEPS[frame // (_FPS * _STEP_SECONDS) % len(_STEPS)]


def _dataset(path: Path, frames: list[Pixels], version: str, pictures: bool = False) -> Path:
    length = len(frames) // _EPISODES
    episodes = [frames[n * length : (n + 1) * length] for n in range(_EPISODES)]
    tasks = [[_step(frame) for frame in range(length)]] * _EPISODES
    return write_lerobot(path, version, episodes, tasks, _FPS, pictures)


def _topics(frames: list[Pixels]) -> Iterator[Message]:
    for count, frame in enumerate(frames):
        yield (now := count * 10**9 // _FPS), "/camera", frame
        if count % (_FPS * _STEP_SECONDS) == 0:
            yield now, "/steps", _step(count)


def _write_encoder(folder: Path) -> Path:
    onnx = require("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
    encoder (float[n, 3, 224, 224] pixels) => (float[n, 3, 1, 1] features)
    { features = GlobalAveragePool(pixels) }"""
    onnx.save(require("onnx.parser").parse_model(text), folder / "model.onnx")
    (folder / "encoder.json").write_text(json.dumps({"preprocessing": {"size": 224}}))
    return folder
