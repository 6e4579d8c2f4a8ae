"""`Planner.vision`: observations from pictures, clips and frames."""

import warnings
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.encoder import encoder_inputs
from mtid_runtime.bundle.manifest import Manifest
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.errors import InputError, MtidWarning
from mtid_runtime.vision.pictures import read_picture
from mtid_runtime.vision.pixels import fit_frame
from mtid_runtime.vision.rolling import MAX_GAP, RollingBuffer, unit_hint
from mtid_runtime.vision.sampling import Encode, checked, encode_rows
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
        self._spec, self._encode = manifest.encoder.preprocessing, encode
        self._window = manifest.window

    def picture(self, picture: str | Path | ArrayLike) -> Floats:
        """A picture file, PIL image or RGB frame, taken as three seconds of a still scene."""
        rgb = read_picture(picture, self._spec.size)
        still = [fit_frame(rgb, self._spec)] * (self._spec.clip_frames or 1)
        row = checked(self._encode(encoder_inputs(still, self._spec)))
        return np.repeat(row, OBSERVATION_SECONDS, axis=0)

    def clip(self, path: str | Path) -> Floats:
        """The last three of the rows that `mtid features` gives for a video."""
        video = VideoSamples(Path(path), self._spec)
        last = deque(video, maxlen=self._spec.frames_per_observation)
        if video.duration < OBSERVATION_SECONDS - 0.05:
            warnings.warn(
                f"{path} lasts {video.duration:.1f} s and an observation covers "
                f"{OBSERVATION_SECONDS} s, so its first and last frames stand in for the rest.",
                MtidWarning,
                stacklevel=2,
            )
        fitted = [sample() for sample in last]
        return encode_rows(fitted, OBSERVATION_SECONDS, self._spec, self._encode)

    def frames(self, frames: Sequence[ArrayLike], timestamps: Sequence[float]) -> Floats:
        """The last three seconds of RGB frames, each with its time in seconds.

        As in a clip, a frame stays on show through a gap of any length.
        """
        if len(frames) != len(timestamps):
            raise InputError(f"Got {len(frames)} frames and {len(timestamps)} timestamps.")
        buffer = RollingBuffer(self._spec, self._encode, max_gap=None)
        for index in np.argsort(timestamps):
            buffer.add(frames[index], timestamps[index])
        if len(frames) > 1:  # the last frame stays on show as long as the others did on average
            interval = (max(timestamps) - min(timestamps)) / (len(frames) - 1)
            buffer.add(frames[index], timestamps[index] + interval)
            intervals = np.diff(np.unique(timestamps))
            if len(intervals) > 1 and intervals.min() > MAX_GAP:
                warnings.warn(unit_hint(float(np.median(intervals))), MtidWarning, stacklevel=2)
        return buffer.observation()

    def rolling_buffer(
        self,
        *,
        background: bool = False,
        max_age: float | None = None,
        max_gap: float | None = MAX_GAP,
    ) -> RollingBuffer:
        """A buffer for a live camera. With `background`, a thread encodes frames as they arrive.

        It refuses to observe once its newest frame is `max_age` seconds old, and starts afresh
        when two timestamps are more than `max_gap` seconds apart. None lifts either limit.
        """
        return RollingBuffer(
            self._spec,
            self._encode,
            background=background,
            max_age=max_age,
            max_gap=max_gap,
            window=self._window,
        )
