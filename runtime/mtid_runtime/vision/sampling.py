"""Which frames stand for a stretch of time, and how their features become rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mtid_runtime.bundle.encoder import Preprocessing, encoder_inputs
from mtid_runtime.core.arrays import Floats, Pixels
from mtid_runtime.errors import EncoderError

Encode = Callable[[Floats], Floats]

_TIMESTAMP_SLACK = 1e-4


def samples_before(elapsed: float, rate: int) -> int:
    """How many samples precede a moment. Sample k is the frame on show at (k + 0.5) / rate."""
    return max(0, math.ceil((elapsed - _TIMESTAMP_SLACK) * rate - 0.5))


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
