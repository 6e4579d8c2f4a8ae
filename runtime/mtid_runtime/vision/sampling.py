"""Which frames stand for a stretch of time, and how their features become rows."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import TypeVar

import numpy as np

from mtid_runtime.bundle.encoder import Preprocessing, encoder_inputs
from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.errors import EncoderError, InputError

Encode = Callable[[Floats], Floats]
T = TypeVar("T")

_TIMESTAMP_SLACK = 1e-4
_END_SLACK = 0.01  # of a second: 90 frames at 29.97 a second are three seconds, not four


def check_timestamp(timestamp: object) -> float:
    if not isinstance(timestamp, Real) or not math.isfinite(timestamp):
        raise InputError(f"timestamp must be a finite number of seconds, not {timestamp!r}.")
    return float(timestamp)


def samples_before(elapsed: float, rate: int) -> int:
    """How many samples precede a moment. Sample k is the frame on show at (k + 0.5) / rate."""
    return max(0, math.ceil((elapsed - _TIMESTAMP_SLACK) * rate - 0.5))


def held_samples(
    timed: Iterable[tuple[float, T]], rate: int, end: Callable[[], float]
) -> Iterator[T]:
    """The frame on show at each sample, through the last partial second. The first fills any wait.

    `timed` is in order of time. `end()` is when its last frame ends, and is asked after it.
    """
    taken, shown = 0, list[T]()
    for time, frame in timed:
        while shown and taken < samples_before(time, rate):
            taken += 1
            yield shown[0]
        shown = [frame]
    if shown:
        yield from shown * (rate * max(1, math.ceil(end() - _END_SLACK)) - taken)


def encode_rows(
    samples: Sequence[Pixels], rows: int, spec: Preprocessing, encode: Encode
) -> Floats:
    """Features (rows, width) of the last `rows` seconds of fitted samples.

    Where the samples do not reach back far enough, the earliest one is repeated.
    """
    ends = (len(samples) - row * spec.frames_per_second for row in reversed(range(rows)))
    frames = [samples[max(0, i)] for end in ends for i in range(end - spec.frames_per_row, end)]
    features = encode(encoder_inputs(frames, spec))
    return checked(features.reshape(rows, spec.inputs_per_row, -1).mean(axis=1))


def checked(features: Floats) -> Floats:
    if not np.isfinite(features).all():
        raise EncoderError("The encoder's features are not finite. Check its preprocessing.")
    return features
