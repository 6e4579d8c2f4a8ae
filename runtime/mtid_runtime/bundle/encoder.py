"""Which encoder made a set of features, and how frames are prepared for it.

Feature extraction and the robot both normalise frames here. The same record is stored in
`dataset.json`, the checkpoint and the bundle's manifest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.records import Record


@dataclass(frozen=True)
class Preprocessing(Record):
    """Frames are sampled, resized, cut to their centre, then (pixel × scale − mean) / std.

    `shortest_edge` scales the shorter side to `size`; `centre_square` cuts the largest centre
    square and scales that; `stretch` ignores the aspect ratio. `clip_frames` is None for an image
    encoder, whose layout has no T.
    """

    size: Annotated[int, Field(ge=1, le=2048)]
    resize: Literal["shortest_edge", "centre_square", "stretch"] = "shortest_edge"
    crop: int | None = None
    resample: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    frames_per_second: Annotated[int, Field(ge=1, le=120)] = 2
    clip_frames: int | None = None
    layout: Literal["CHW", "HWC", "CTHW", "TCHW", "THWC"] = "CHW"

    def __post_init__(self) -> None:
        if self.crop is not None and not 1 <= self.crop <= self.size:
            raise ValueError(f"crop must be from 1 to size ({self.size}), not {self.crop}")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise ValueError("mean and std must hold three values each, and std positive ones")
        if ("T" in self.layout) != (self.clip_frames is not None):
            raise ValueError("layout must have a T axis if, and only if, clip_frames is given")
        clip = 1 if self.clip_frames is None else self.clip_frames
        if not 1 <= clip <= 256 or self.frames_per_row % clip:
            raise ValueError(
                f"clip_frames must be 1 to 256, and divide or exceed frames_per_second, not {clip}"
            )

    @property
    def side(self) -> int:
        """Height and width of a prepared frame."""
        return self.crop or self.size

    @property
    def frames_per_row(self) -> int:
        """Frames behind one second's features. A clip longer than a second reaches back."""
        return max(self.frames_per_second, self.clip_frames or 1)

    @property
    def frames_per_observation(self) -> int:
        return self.frames_per_row + (OBSERVATION_SECONDS - 1) * self.frames_per_second

    @property
    def inputs_per_row(self) -> int:
        """Images or clips that are encoded, and averaged, for one second."""
        return self.frames_per_row // (self.clip_frames or 1)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Shape of one image or clip as the encoder takes it."""
        sizes = {"C": 3, "T": self.clip_frames or 1, "H": self.side, "W": self.side}
        return tuple(sizes[axis] for axis in self.layout)


@dataclass(frozen=True)
class EncoderSpec(Record):
    """`source` is a Hugging Face name or a folder; `sha256`, of the weights, is the identity.

    In a checkpoint or bundle, `aspects` has the training videos' aspect ratios, if all are known.
    """

    source: str
    sha256: str
    width: int
    preprocessing: Preprocessing
    revision: str | None = None
    aspects: tuple[Annotated[float, Field(gt=0)], ...] = ()

    def same_features(self, other: "EncoderSpec") -> bool:
        return (self.sha256, self.preprocessing) == (other.sha256, other.preprocessing)


def aspect_of(frame: Pixels) -> float:
    """Width over height, as it is stored."""
    return round(float(frame.shape[1] / frame.shape[0]), 3)


def encoder_inputs(frames: Sequence[Pixels], spec: Preprocessing) -> Floats:
    """Fitted frames, clip after clip, as a batch of normalised images or clips."""
    pixels = np.stack(frames)[..., :: -1 if spec.channels == "bgr" else 1].astype(np.float32)
    pixels *= np.array([spec.scale / std for std in spec.std], np.float32)
    pixels -= np.divide(spec.mean, spec.std, dtype=np.float32)
    axes = "THWC" if spec.clip_frames else "HWC"
    if spec.clip_frames:
        pixels = pixels.reshape(-1, spec.clip_frames, *pixels.shape[1:])
    return np.ascontiguousarray(pixels.transpose(0, *(1 + axes.index(a) for a in spec.layout)))


def probe_inputs(spec: Preprocessing) -> Floats:
    """Two fixed inputs of coloured waves, on which an encoder's copies are compared."""
    stream = np.random.RandomState(0)
    y, x = np.mgrid[: spec.side, : spec.side][..., None] / spec.side
    waves = stream.uniform(-20, 20, (2 * (spec.clip_frames or 1), 3, 3))
    frames = [(127.5 + 127 * np.sin(a * x + b * y + c)).astype(np.uint8) for a, b, c in waves]
    return encoder_inputs(frames, spec)
