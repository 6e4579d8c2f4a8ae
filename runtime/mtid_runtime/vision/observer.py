"""`Planner.vision`: observations from pictures, clips and frames."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.encoder import aspect_of, encoder_inputs
from mtid_runtime.bundle.manifest import Manifest
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.errors import InputError, MtidWarning
from mtid_runtime.vision.pictures import read_picture
from mtid_runtime.vision.pixels import Channels, aspect_names, fit_frame, is_trained_aspect
from mtid_runtime.vision.rolling import MAX_AGE, OnSecond, RollingBuffer
from mtid_runtime.vision.sampling import Encode, check_timestamp, checked, encode_rows
from mtid_runtime.vision.stream import MAX_GAP, unit_hint
from mtid_runtime.vision.videos import VideoSamples


class Observer:
    """Every method gives a plain array (3, O/3), which can be kept and planned with many times."""

    def __init__(self, manifest: Manifest, encode: Encode) -> None:
        if manifest.encoder is None:
            raise InputError(
                "This bundle has no encoder, so it cannot read pictures, clips or frames. Give "
                f"features of {manifest.observation_dim} values (.npy), or train on a dataset "
                "made by `mtid features`, whose encoder then travels into the bundle."
            )
        self._spec, self.encode = manifest.encoder.preprocessing, encode
        self._aspects, self._manifest = manifest.encoder.aspects, manifest

    @property
    def takes_live_camera(self) -> bool:
        """False for a model whose observations reach into the step that it is asked for."""
        return self._manifest.window == "before"

    def picture(self, picture: str | Path | ArrayLike, *, channels: Channels = "rgb") -> Floats:
        """A picture file, PIL image or frame, taken as three seconds of a still scene.

        `channels` is a frame's order, which is "bgr" if it comes from OpenCV.
        """
        rgb = read_picture(picture, self._spec.size, channels)
        self._note_aspects("The picture", [aspect_of(rgb)])
        still = [fit_frame(rgb, self._spec)] * (self._spec.clip_frames or 1)
        row = checked(self.encode(encoder_inputs(still, self._spec)))
        return np.repeat(row, OBSERVATION_SECONDS, axis=0)

    def clip(self, path: str | Path, fps: float | None = None) -> Floats:
        """The last three of the rows that `mtid features` gives for a video.

        `fps` is the rate of a bare stream that states none.
        """
        video = VideoSamples(Path(path), self._spec, fps)
        last = deque(video, maxlen=self._spec.frames_per_observation)
        if video.duration < OBSERVATION_SECONDS - 0.05:
            warnings.warn(
                f"{path} lasts {video.duration:.1f} s and an observation covers "
                f"{OBSERVATION_SECONDS} s, so its first and last frames stand in for the rest.",
                MtidWarning,
                stacklevel=2,
            )
        fitted = [sample() for sample in last]
        self._note_aspects(str(path), video.aspects)
        return encode_rows(fitted, OBSERVATION_SECONDS, self._spec, self.encode)

    def frames(
        self,
        frames: Sequence[ArrayLike],
        timestamps: Sequence[float],
        *,
        channels: Channels = "rgb",
    ) -> Floats:
        """The last three seconds of frames, each with its time in seconds.

        As in a clip, a frame stays on show through a gap, and a still picture is no fault.
        """
        if len(frames) != len(timestamps):
            raise InputError(f"Got {len(frames)} frames and {len(timestamps)} timestamps.")
        times = [check_timestamp(timestamp) for timestamp in timestamps]
        intervals = np.diff(np.unique(times))
        if len(intervals) > 1 and intervals.min() > MAX_GAP:
            raise InputError(
                f"{unit_hint(float(np.median(intervals)))} For one frame alone, use `picture`."
            )
        buffer = RollingBuffer(
            self._spec,
            self.encode,
            aspects=self._aspects,
            max_age=None,
            max_gap=None,
            noiseless=True,
        )
        for index in np.argsort(times, kind="stable"):
            buffer.add(frames[index], times[index], channels=channels)
        if len(frames) > 1:  # the last frame stays on show as long as the others did on average
            interval = (max(times) - min(times)) / (len(frames) - 1)
            buffer.add(frames[index], times[index] + interval, channels=channels)
        return buffer.observation()

    def rolling_buffer(
        self,
        *,
        background: bool = False,
        max_age: float | None = MAX_AGE,
        max_gap: float | None = MAX_GAP,
        noiseless: bool = False,
        clock: Callable[[], float] | None = None,
        on_second: OnSecond | None = None,
    ) -> RollingBuffer:
        """A buffer for a live camera. With `background`, a thread encodes frames as they arrive.

        It refuses to observe once its newest frame is `max_age` seconds old, and starts afresh
        when two timestamps are more than `max_gap` seconds apart. None lifts either limit. A
        simulator's camera may be `noiseless`, so that it is never taken for frozen, and have a
        `clock` that gives the simulated seconds, so that it may run slower than real time.
        """
        if not self.takes_live_camera:
            manifest = self._manifest
            raise InputError(
                f"This model was trained with the {manifest.window} window, so it expects to see "
                "its next step under way, and a live camera shows only what came before. Train it "
                f"again, and export that: mtid train --data DIR --model {manifest.model} --horizon "
                f"{manifest.horizon} --window before --out X.pt"
            )
        return RollingBuffer(
            self._spec,
            self.encode,
            aspects=self._aspects,
            background=background,
            max_age=max_age,
            max_gap=max_gap,
            noiseless=noiseless,
            clock=clock,
            on_second=on_second,
        )

    def _note_aspects(self, name: str, aspects: Iterable[float]) -> None:
        """A photo or clip is framed by a person, often with another camera, so it is let in."""
        if others := [one for one in aspects if not is_trained_aspect(one, self._aspects)]:
            warnings.warn(
                f"{name} has an aspect ratio of {aspect_names(others)}, and the model was trained "
                f"on {aspect_names(self._aspects)}. Frame the scene as the training videos do.",
                MtidWarning,
                stacklevel=3,
            )
