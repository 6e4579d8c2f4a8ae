"""A source of timed frames, and its rows. A video file, an episode and a bag are kinds of it."""

import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from mtid.footage.files import check_present
from mtid_runtime.bundle.encoder import Preprocessing, aspect_of
from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.errors import MtidWarning
from mtid_runtime.vision.pixels import fit_frame
from mtid_runtime.vision.sampling import Encode, encode_rows, held_samples
from mtid_runtime.vision.timeline import Timeline
from mtid_runtime.vision.videos import VideoSamples

Frame = Callable[[], Pixels]  # most frames are never sampled, and so never decoded


class Source(ABC):
    """`duration` and `aspects`, its frames' widths over their heights, are known once it is read.

    Whatever cannot be read raises InputError, with the name of the file.
    """

    collection = ""  # what it is part of, where its name alone does not tell it from others
    camera = ""  # or topic, where there can be several

    def __init__(self, path: Path) -> None:
        self.path = path
        self.duration = 0.0
        self.aspects: set[float] = set()
        self.assumed_fps: float | None = None  # a given rate, if it had none of its own

    @abstractmethod
    def origin(self) -> tuple[list[Path], str]:
        """The files that its rows depend on, and which stretch of them is meant."""

    @abstractmethod
    def samples(self, spec: Preprocessing) -> Iterator[Frame]:
        """The fitted frame on show at each of the encoder's moments."""

    def rows(self, spec: Preprocessing, encode: Encode) -> Iterator[Floats]:
        """Features (width,) of each second. Only one second's frames are held at a time."""
        recent: deque[Pixels] = deque(maxlen=spec.frames_per_row)
        for count, sample in enumerate(self.samples(spec), 1):
            recent.append(sample())
            if count % spec.frames_per_second == 0:
                yield encode_rows(recent, 1, spec, encode)[0].astype(np.float32)

    def features(self, spec: Preprocessing, encode: Encode) -> Floats:
        """All its rows, (seconds, width)."""
        return np.stack(list(self.rows(spec, encode)))


class VideoFile(Source):
    """`fps` is the rate of a bare stream that states none."""

    def __init__(self, path: Path, fps: float | None = None) -> None:
        super().__init__(path)
        self._fps = fps

    def origin(self) -> tuple[list[Path], str]:
        return [self.path], ""

    def samples(self, spec: Preprocessing) -> Iterator[Frame]:
        video = VideoSamples(check_present(self.path), spec, self._fps)
        yield from video
        self.duration, self.aspects = video.duration, set(video.aspects)
        self.assumed_fps = self._fps if video.fps_used else None


class RecordedFrames(Source):
    """Frames whose times a recorder has written down, and which need no repair."""

    def __init__(self, path: Path, title: str) -> None:
        super().__init__(path)
        self.title = title
        self._notes: set[str] = set()  # each is said in a warning, after the title

    @abstractmethod
    def frames(self, size: int) -> Iterator[tuple[float, Frame]]:
        """Each RGB frame with its second, in order; there is one at least. Sets `duration`.

        `size` is what the frames will be scaled to.
        """

    def samples(self, spec: Preprocessing) -> Iterator[Frame]:
        yield from held_samples(self._fitted(spec), spec.frames_per_second, lambda: self.duration)
        for note in sorted(self._notes):
            warnings.warn(f"{self.title} {note}.", MtidWarning, stacklevel=2)

    def _fitted(self, spec: Preprocessing) -> Iterator[tuple[float, Frame]]:
        timeline, now, count = Timeline[Frame](self.title, 0, 0), 0.0, 0
        for time, frame in self.frames(spec.size):
            timeline.hold(now, time - now)
            now, count = time, count + 1
            yield time, cache(partial(self._fit, frame, spec))
        # For a slow camera, a few seconds without a frame are no gap.
        if gaps := [(start, end) for start, end in timeline.gaps if end - start > 3 * now / count]:
            more = f" and {len(gaps) - 1} more" if gaps[1:] else ""
            self._notes.add(
                f"has a gap without frames from {gaps[0][0]:.1f} s to {gaps[0][1]:.1f} s{more}, "
                "where the picture is frozen"
            )

    def _fit(self, frame: Frame, spec: Preprocessing) -> Pixels:
        pixels = frame()
        self.aspects.add(aspect_of(pixels))
        return fit_frame(pixels, spec)


class ChoiceNeeded(Exception):
    """There are several cameras. Unlike a file that cannot be read, this ends the whole run."""
