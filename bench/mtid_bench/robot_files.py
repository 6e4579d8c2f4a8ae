"""Write frames as a video, a LeRobot dataset or a ROS bag, for benchmarks and tests."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require

CAMERA = "observation.images.top"

# Nanoseconds, a topic, and a string, a frame, or the bytes of a JPEG or PNG.
Message = tuple[int, str, str | Pixels | bytes]


def write_lossless_video(path: Path, frames: Iterable[Pixels], fps: int) -> Path:
    """H.264 in RGB, with a key frame every seven."""
    av = require("av")
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        options = {"crf": "0", "preset": "ultrafast", "g": "7"}
        stream = container.add_stream("libx264rgb", rate=fps, options=options, pix_fmt="rgb24")
        for count, pixels in enumerate(frames):
            if not count:
                stream.height, stream.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def picture_bytes(pixels: Pixels, form: str = "PNG") -> bytes:
    require("PIL.Image").fromarray(pixels).save(content := io.BytesIO(), form)
    return content.getvalue()


def write_lerobot(
    root: Path,
    version: str,
    episodes: Sequence[Sequence[Pixels]],
    tasks: Sequence[Sequence[str]],
    fps: int,
    pictures: bool = False,
) -> Path:
    """`tasks` has a name for each frame of each episode. `version` is v2.0, v2.1 or v3.0."""
    arrow, shared = require("pyarrow"), version == "v3.0"
    names = sorted(set(chain(*tasks)))
    edges = [0, *accumulate(map(len, episodes))]
    tables, records = [], []
    for index, (frames, own) in enumerate(zip(episodes, tasks, strict=True)):
        columns: dict[str, Any] = {
            "timestamp": (np.arange(len(frames)) / fps).astype(np.float32),
            "frame_index": np.arange(len(frames)),
            "episode_index": np.full(len(frames), index),
            "task_index": [names.index(name) for name in own],
        }
        if pictures:
            columns[CAMERA] = [{"bytes": picture_bytes(f), "path": "frame.png"} for f in frames]
        tables.append(arrow.table(columns))
        records.append({"episode_index": index, "tasks": sorted(set(own)), "length": len(frames)})
    if shared:
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        files = [(arrow.concat_tables(tables), chain[Pixels](*episodes))]
        for record, first, last in zip(records, edges, edges[1:], strict=False):
            for place in ("data", f"videos/{CAMERA}"):
                record |= {f"{place}/chunk_index": 0, f"{place}/file_index": 0}
            record[f"videos/{CAMERA}/from_timestamp"] = first / fps
            record[f"videos/{CAMERA}/to_timestamp"] = last / fps
        episodes_file = root / "meta/episodes/chunk-000/file-000.parquet"
        _write_table(episodes_file, arrow.Table.from_pylist(records))
        named = {"task_index": range(len(names)), "__index_level_0__": names}
        _write_table(root / "meta/tasks.parquet", arrow.table(named))
    else:
        data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        files = [(table, chain(frames)) for table, frames in zip(tables, episodes, strict=True)]
        _write_lines(root / "meta/episodes.jsonl", records)
        rows = [{"task_index": index, "task": name} for index, name in enumerate(names)]
        _write_lines(root / "meta/tasks.jsonl", rows)
    for index, (table, shown) in enumerate(files):
        fields = {"episode_chunk": 0, "episode_index": index, "chunk_index": 0, "file_index": 0}
        _write_table(root / data.format(**fields), table)
        if not pictures:
            write_lossless_video(root / video.format(video_key=CAMERA, **fields), shown, fps)
    info = {
        "codebase_version": version,
        "fps": fps,
        "chunks_size": 1000,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": data,
        "video_path": None if pictures else video,
        "features": {CAMERA: {"dtype": "image" if pictures else "video"}},
    }
    _write_lines(root / "meta/info.json", [info])
    return root


def write_bag(path: Path, kind: str, messages: Iterable[Message], compression: str = "") -> Path:
    """`kind` is ros1, sqlite3 or mcap. `compression` is a name that rosbags has for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "ros1":
        writer = require("rosbags.rosbag1").Writer(path)
        if compression:
            writer.set_compression(writer.CompressionFormat[compression.upper()])
    else:
        ros2 = require("rosbags.rosbag2")
        writer = ros2.Writer(path, version=8, storage_plugin=ros2.StoragePlugin[kind.upper()])
        if compression:
            mode = ros2.CompressionMode[compression.upper()]
            writer.set_compression(mode, ros2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for time, topic, content in messages:
            name, data = serialised(content, ros1 := kind == "ros1")
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, name, typestore=_types(ros1))
            writer.write(connections[topic], time, data)
    return path


def serialised(content: str | Pixels | bytes, ros1: bool) -> tuple[str, bytes]:
    """A message's type and bytes. Its header's stamp is zero. Floats are depths."""
    store = _types(ros1)
    zero = store.types["builtin_interfaces/msg/Time"](0, 0)
    header = store.types["std_msgs/msg/Header"](*([0] if ros1 else []), zero, "camera")
    fields: tuple[object, ...]
    if isinstance(content, str):
        name, fields = "std_msgs/msg/String", (content,)
    elif isinstance(content, bytes):
        name = "sensor_msgs/msg/CompressedImage"
        form = "png" if content.startswith(b"\x89PNG") else "jpeg"
        fields = header, form, np.frombuffer(content, np.uint8)
    else:
        name, encoding = "sensor_msgs/msg/Image", "rgb8" if content.ndim == 3 else "32FC1"
        values = np.frombuffer(content.tobytes(), np.uint8)
        fields = header, *content.shape[:2], encoding, 0, len(values) // len(content), values
    serialise = store.serialize_ros1 if ros1 else store.serialize_cdr
    return name, bytes(serialise(store.types[name](*fields), name))


@cache
def _types(ros1: bool) -> Any:
    typesys = require("rosbags.typesys")
    return typesys.get_typestore(typesys.Stores["ROS1_NOETIC" if ros1 else "ROS2_HUMBLE"])


def _write_table(path: Path, table: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    require("pyarrow.parquet").write_table(table, path)


def _write_lines(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), "utf-8")
