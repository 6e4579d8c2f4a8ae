"""Sample a video as a player shows it: what stands for second N is what is on show at second N."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from mtid_runtime.bundle.encoder import Preprocessing, aspect_of
from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.extras import require
from mtid_runtime.errors import InputError, MtidWarning
from mtid_runtime.vision.display import displayed
from mtid_runtime.vision.pixels import as_rgb, fit_frame
from mtid_runtime.vision.sampling import held_samples
from mtid_runtime.vision.timeline import Timeline, check_length

# Raise this when a video may give other samples than before: `mtid features` then reads it again.
READER_VERSION = 3
MAX_FRAME_PIXELS = 70_000_000

_RATES = (0.01, 1000)  # that may be given for a bare stream
_TRUNCATION_SLACK = 0.5


class VideoSamples:
    """A video's samples, through the end of its last partial second, without holding any.

    Each is a function that returns the fitted frame, so that unused ones are never converted.
    `duration` and `aspects` are known once they have all been taken, and whatever had to be worked
    around has then been named in a warning. `fps` is the rate of a bare stream that states none,
    and `fps_used` says whether this is one.
    """

    def __init__(self, path: Path, spec: Preprocessing, fps: float | None = None) -> None:
        if fps is not None and not _RATES[0] <= fps <= _RATES[1]:
            raise InputError(f"--fps must be from {_RATES[0]} to {_RATES[1]}, not {fps}.")
        self._path, self._spec, self._fps = path, spec, fps
        self._notes: set[str] = set()
        self.duration, self.fps_used = 0.0, False
        self.aspects: set[float] = set()

    def __iter__(self) -> Iterator[Callable[[], Pixels]]:
        with open_video(self._path) as container:
            yield from self._sample(container, self._main_stream(container))
        for note in sorted(self._notes):
            warnings.warn(f"{self._path} {note}.", MtidWarning, stacklevel=2)

    def _main_stream(self, container: Any) -> Any:
        """Not a cover or thumbnail; then, as players choose, the default one or the largest."""
        flag = require("av").stream.Disposition
        covers = flag.attached_pic | flag.timed_thumbnails
        streams = [
            s for s in container.streams.video if s.codec_context and not s.disposition & covers
        ]
        if not streams:
            raise InputError(f"{self._path} has no video stream that can be decoded.")
        if len(streams) > 1:  # few thumbnails are marked as such, and headers may lack a count
            with open_video(self._path) as again:
                counts = Counter(p.stream.index for p in again.demux() if p.size)
            most = max(counts[stream.index] for stream in streams)
            streams = [stream for stream in streams if counts[stream.index] >= most / 8]
        return max(streams, key=lambda s: (bool(s.disposition & flag.default), s.width * s.height))

    def _sample(self, container: Any, stream: Any) -> Iterator[Callable[[], Pixels]]:
        aspect = float(stream.sample_aspect_ratio or 1)
        self._check_size(stream, aspect)
        timeline, interval = self._timeline(container, stream)
        last_time, last_length = 0.0, None

        def timed() -> Iterator[tuple[float, Callable[[], Pixels]]]:
            nonlocal last_time, last_length
            for last_time, frame in timeline.place(self._frames(container, stream)):
                self._check_size(frame, aspect)
                sample = cache(partial(self._fit, frame, aspect))
                if last_length is None:  # what cannot be shown is known before the rest is decoded
                    sample()
                last_length = 0 if self.fps_used else (frame.duration or 0) * stream.time_base
                yield last_time, sample
            if last_length is None:
                raise InputError(f"{self._path} holds no frame that can be decoded.")

        def end() -> float:
            self.duration = timeline.hold(last_time, float(last_length or interval))
            self._note_repairs(timeline)
            return self.duration

        return held_samples(timed(), self._spec.frames_per_second, end)

    def _timeline(self, container: Any, stream: Any) -> tuple[Timeline[Any], float]:
        flag = require("av").format.Flags
        if _lacks_rate(container, stream):
            if self._fps is None:
                raise InputError(
                    f"{self._path} is a bare stream, with neither timestamps nor a frame rate. "
                    "Give the rate at which it was recorded with --fps."
                )
            self.fps_used = True
            return Timeline(str(self._path), None, 1 / self._fps), 1 / self._fps
        rate = float(stream.guessed_rate or stream.average_rate or 30)
        if not container.format.flags & flag.ts_discont.value:  # else the length is a guess
            check_length(str(self._path), (container.duration or 0) / 1e6)
        # Playback starts with the first stream of any kind, and the sound may precede the picture.
        known = container.start_time is not None and not _lacks_display_times(container, stream)
        origin = container.start_time / 1e6 if known else None
        return Timeline(str(self._path), origin, 1 / rate), 1 / rate

    def _frames(self, container: Any, stream: Any) -> Iterator[tuple[float | None, Any]]:
        """Each frame with its timestamp, passing over what is damaged."""
        failure = require("av").FFmpegError
        stream.thread_type = "AUTO"
        if stream.codec_context.name == "mjpeg":  # which would fill in a frame that stops half-way
            stream.codec_context.options = {"err_detect": "explode"}
        by_arrival = _lacks_display_times(container, stream)
        good = damaged = 0
        for packet in self._packets(container, stream):
            try:
                frames = stream.decode(packet)
            except failure:
                frames, damaged = [], damaged + 1
            for frame in frames:
                if frame.is_corrupt:
                    damaged += 1
                    continue
                good += 1
                if self._fps and self.fps_used:  # a damaged frame had its turn too
                    yield (good + damaged - 1) / self._fps, frame
                    continue
                ticks = frame.dts if by_arrival else frame.pts
                yield (None if ticks is None else float(ticks * stream.time_base)), frame
        if damaged > good:
            raise InputError(f"{self._path} is damaged: most of its frames cannot be decoded.")
        if damaged:
            self._notes.add(f"has damaged frames; {damaged} of {damaged + good} were skipped")

    def _packets(self, container: Any, stream: Any) -> Iterator[Any]:
        """The stream's packets, then None, which drains a decoder. Checks that none is missing."""
        reached, first_byte, last_byte = 0.0, None, 0
        for packet in container.demux():
            if packet.pts is not None:
                end = (packet.pts + (packet.duration or 0)) * packet.time_base
                reached = max(reached, float(end))
            if packet.stream is stream and packet.size:  # an empty one repeats the frame
                if packet.pos is not None:
                    first_byte = packet.pos if first_byte is None else first_byte
                    last_byte = packet.pos + packet.size
                yield packet
        promised = (container.duration or 0) / 1e6
        if container.format.name == "avi":  # FFmpeg scales a cut file's duration to what is left
            promised = max(promised, float(stream.frames * stream.time_base))
        if reached and reached < promised - max(_TRUNCATION_SLACK, 2 / (stream.average_rate or 30)):
            raise InputError(
                f"{self._path} is truncated: it ends at {reached:.1f} s of {promised:.1f} s."
            )
        if container.format.name == "mpegts":  # which has no header to promise a length
            share = (last_byte - (first_byte or 0)) / container.size
            if share < 0.75:
                raise InputError(
                    f"{self._path} has its picture in only {share:.0%} of the file. If recordings "
                    "with different streams were joined, keep them as separate files. If it is "
                    "one recording, copy it into an MP4."
                )
        yield None

    def _check_size(self, picture: Any, aspect: float) -> None:
        width, height = round(picture.width * max(aspect, 1)), picture.height
        if width * height > MAX_FRAME_PIXELS:
            raise InputError(
                f"{self._path} has frames of {width:,} × {height:,} pixels, and the limit is "
                f"{MAX_FRAME_PIXELS // 10**6} million. Scale it down."
            )

    def _note_repairs(self, timeline: Timeline[Any]) -> None:
        if strays := [f"{time:.1f} s" for time in timeline.strays]:
            self._notes.add(f"has stray timestamps at {_some(strays)}; those frames were skipped")
        if restarts := [f"{time:.1f} s" for time in timeline.restarts]:
            self._notes.add(
                f"has timestamps that restart at {_some(restarts)}. Its parts were read one after "
                "the other; check that the times of its steps count that way too"
            )
        if gaps := [f"from {start:.1f} s to {end:.1f} s" for start, end in timeline.gaps]:
            self._notes.add(f"has a gap without frames {_some(gaps)}, where the picture is frozen")

    def _fit(self, frame: Any, aspect: float) -> Pixels:
        pixels = frame_pixels(self._path, frame, aspect, self._spec.size, self._notes)
        self.aspects.add(aspect_of(pixels))
        return fit_frame(pixels, self._spec)


@contextmanager
def open_video(path: Path) -> Iterator[Any]:
    """A PyAV container. FFmpeg's errors, for as long as it is open, name the file."""
    av = require("av")
    try:
        # A playlist named like a video must not send FFmpeg to the network. As plain
        # `options`, this crashes PyAV 17.0 on files whose streams have no header.
        options = {"protocol_whitelist": "file"}
        with av.open(f"file:{path}", container_options=options, metadata_errors="ignore") as video:
            yield video
    except av.FFmpegError as error:
        raise InputError(
            f"{path} is truncated, damaged or not a video ({error.strerror})."
        ) from None


def frame_pixels(path: Path, frame: Any, aspect: float, size: int, notes: set[str]) -> Pixels:
    """As `displayed`, with errors that name the file."""
    try:
        return as_rgb(displayed(frame, aspect, size, notes))
    except require("av").FFmpegError as error:
        raise InputError(
            f"{path} has colours that FFmpeg cannot turn into RGB ({frame.format.name}, "
            f"colour matrix {frame.colorspace}: {error.strerror}). Encode it again as BT.709."
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _lacks_rate(container: Any, stream: Any) -> bool:
    """FFmpeg makes up timestamps for such a stream, at 25 frames a second."""
    untimed = container.format.flags & require("av").format.Flags.no_timestamps.value
    return (
        untimed or container.format.name.endswith("_pipe")
    ) and not stream.codec_context.framerate


def _lacks_display_times(container: Any, stream: Any) -> bool:
    """AVI has only decoding times. With B-frames, they trail the display by a constant delay."""
    return container.format.name == "avi" and bool(stream.codec_context.has_b_frames)


def _some(places: Sequence[str]) -> str:
    return ", ".join(places[:3]) + (f" and {len(places) - 3} more" if places[3:] else "")
