"""One camera of a LeRobot episode as a source: its part of a video, or its pictures."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mtid.features.source import ChoiceNeeded, Frame, RecordedFrames
from mtid.footage.files import check_present
from mtid.footage.lerobot import Dataset, Episode, Frames
from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.progress import log
from mtid_runtime.errors import InputError
from mtid_runtime.vision.pictures import decode_picture, read_picture
from mtid_runtime.vision.videos import MAX_FRAME_PIXELS, frame_pixels, open_video

_SHORTFALL = 0.5  # seconds that a video may lack at the end of its episode
_REORDERED = 1.0  # seconds past an episode's end after which none of its packets can come


def episode_sources(dataset: Dataset, camera: str | None) -> dict[str, RecordedFrames]:
    """Each episode by its name."""
    chosen = _named_camera(dataset, camera) if camera else _only_camera(dataset)
    if dataset.holds_depths(chosen):
        raise InputError(f"{dataset.root}: {chosen} holds depths. Choose a colour --camera.")
    form = dataset.stored_as(chosen) or dataset.cameras[chosen]["dtype"]
    kind = _Video if form == "video" else _Pictures
    return {episode.name: kind(dataset, episode, chosen) for episode in dataset.episodes}


def _named_camera(dataset: Dataset, wanted: str) -> str:
    """By its whole name, or by the end of it, as `top` for observation.images.top."""
    alike = [name for name in dataset.cameras if name.endswith(f".{wanted}")]
    if wanted not in dataset.cameras and len(alike) != 1:
        names = ", ".join(dataset.cameras) or "none"
        raise InputError(f"{dataset.root} has no camera {wanted}. It has {names}.")
    return wanted if wanted in dataset.cameras else alike[0]


def _only_camera(dataset: Dataset) -> str:
    listed = list(dataset.cameras)
    if not listed:
        raise InputError(f"{dataset.root} has no camera: no feature is a video or an image.")
    colour = [name for name in listed if not dataset.holds_depths(name)] or listed
    usable = [name for name in colour if dataset.stored_as(name)] or colour
    if len(usable) > 1:
        raise ChoiceNeeded(
            f"{dataset.root} has several cameras: {', '.join(usable)}. Choose one with --camera."
        )
    if others := ", ".join(name for name in listed if name not in usable):
        log.info("Reading %s. These hold depths, or have no files: %s.", usable[0], others)
    return usable[0]


class _EpisodeCamera(RecordedFrames):
    def __init__(self, dataset: Dataset, episode: Episode, camera: str) -> None:
        super().__init__(dataset.root, f"{episode.name} of {dataset.root}")
        self._dataset, self._episode, self.camera = dataset, episode, camera
        self.collection = str(dataset.root.resolve())

    def _table(self) -> Frames:
        table = self._dataset.frames(self._episode)
        self.duration = table.duration
        return table


class _Video(_EpisodeCamera):
    def origin(self) -> tuple[list[Path], str]:
        start, end = self._dataset.video_span(self._episode, self.camera)
        return [self._file(), self._table().file], f"from {start} to {end}"

    def frames(self, size: int) -> Iterator[tuple[float, Frame]]:
        path, table = self._file(), self._table()
        seconds = self._seconds(path, table)
        start, _ = self._span()
        with open_video(path) as video:
            stream = _stream_from(video, path, start)
            stream.thread_type = "AUTO"
            aspect = float(stream.sample_aspect_ratio or 1)
            for frame in video.decode(stream):
                if (time := seconds.pop(frame.pts, None)) is not None:
                    if frame.is_corrupt:
                        raise InputError(f"{path} is damaged at {frame.time:.1f} s.")
                    yield time, partial(frame_pixels, path, frame, aspect, size, self._notes)
                if not seconds:
                    return
        raise InputError(f"{path} is damaged: {len(seconds)} frames of {self.title} do not decode.")

    def _file(self) -> Path:
        return check_present(self._dataset.video_file(self._episode, self.camera))

    def _span(self) -> tuple[float, float]:
        """Half a frame early, since the stated times are sums that were rounded."""
        start, end = self._dataset.video_span(self._episode, self.camera)
        return start - 0.5 / self._dataset.fps, end - 0.5 / self._dataset.fps

    def _seconds(self, path: Path, table: Frames) -> dict[int, float]:
        """The second in the episode of each of its frames, by the frame's timestamp in the file."""
        start, end = self._span()
        half = 0.5 / self._dataset.fps
        with open_video(path) as video:
            stream = _stream_from(video, path, start)
            tick, stamps = float(stream.time_base), []
            for packet in video.demux(stream):
                if packet.pts is None or packet.is_discard or not packet.size:
                    continue
                if packet.pts * tick > end + _REORDERED:
                    break
                if start <= packet.pts * tick < end:
                    stamps.append(packet.pts)
        stamps.sort()
        if len(stamps) == len(table.times):
            return dict(zip(stamps, table.times.tolist(), strict=True))
        # The video has more frames than the table, or fewer, so they are matched by time.
        first, last = (stamps[0] * tick, stamps[-1] * tick) if stamps else (0.0, -2 * half)
        stated = max(start + half, 0) + table.first_stamp
        zero = stated if first <= stated <= last - table.times[-1] + half else first
        if not stamps or last - zero < table.times[-1] - max(_SHORTFALL, 3 * half):
            raise InputError(
                f"{path} is truncated, or is another video: it has {last - zero + 2 * half:.1f} s "
                f"of {self._episode.name}, which lasts {table.duration:.1f} s."
            )
        times = {stamp: stamp * tick - zero for stamp in stamps}
        return {s: max(t, 0) for s, t in times.items() if -half <= t < table.duration - half}


class _Pictures(_EpisodeCamera):
    def origin(self) -> tuple[list[Path], str]:
        return [self._table().file], ""

    def frames(self, size: int) -> Iterator[tuple[float, Frame]]:
        table = self._table()
        if self.camera in table.columns:
            cells = self._dataset.cells(table, self.camera)
        else:
            files = self._dataset.picture_files(self._episode, self.camera)
            if len(files) != len(table.times):
                raise InputError(
                    f"{files[0].parent} has {len(files)} pictures for {len(table.times)} frames."
                )
            cells = (str(file.relative_to(self.path)) for file in files)
        for number, (time, cell) in enumerate(zip(table.times.tolist(), cells, strict=True)):
            name = f"Frame {number} of {self._episode.name} in {table.file}"
            yield time, partial(self._pixels, cell, name, size)

    def _pixels(self, cell: object, name: str, size: int) -> Pixels:
        """A cell has a picture's bytes, or the path of its file."""
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return decode_picture(cell, name, size)
        if not isinstance(cell, str):
            raise InputError(f"{name} has neither a picture's bytes nor its path.")
        # LeRobot stores the path that the file had on the machine that recorded it.
        moved = self.path / "images" / cell.rpartition("images/")[2]
        file = moved if moved.is_file() and "images/" in cell else self.path / cell
        return read_picture(check_present(file), size)


def _stream_from(video: Any, path: Path, second: float) -> Any:
    """The video's stream, wound to a key frame that is shown no later than `second`."""
    if not video.streams.video or not video.streams.video[0].codec_context:
        raise InputError(f"{path} has no video stream that can be decoded.")
    stream = video.streams.video[0]
    if stream.width * stream.height > MAX_FRAME_PIXELS:
        raise InputError(f"{path} has frames of over {MAX_FRAME_PIXELS // 10**6} million pixels.")
    wanted, beginning = second / stream.time_base, stream.start_time or 0
    if wanted > beginning:
        # FFmpeg seeks by decoding times, and B-frames are shown before the key frame they follow.
        target = int(wanted)
        while target > beginning:
            video.seek(target, stream=stream)
            landed = next(video.demux(stream)).pts
            if landed is not None and landed <= wanted:
                break
            target = max(beginning, target - int(1 / stream.time_base) - 1)
        video.seek(target, stream=stream)
    return stream
