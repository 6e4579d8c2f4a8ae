"""From a stream's rows to evidence for each cell of each step."""

from typing import Any, NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import Looks, Pace
from mtid_runtime.core.arrays import Floats

# A row is judged apart from its room, which is the stream's own mean. The training mean counts as
# this many seconds of that, so that the first step is not taken for the room.
ROOM_PRIOR = 60
_ROOM_MEMORY = 1800  # seconds
# Neighbouring rows say nearly the same, so evidence is counted by the step: over one of usual
# length, a cosine adds this much log likelihood. Cosines, since a new room's rows are fainter than
# training's, and by distance they would look like no step at all.
_PER_STEP = 40.0
_MOST_PER_SECOND = 12.0
# Motion compares running means of the rows, over these many steps and at least these many seconds.
# A row beside the second of them tells a frozen scene at once. The first beside the third tells,
# later, one that flickers and gets nowhere. That is a share of the flicker, since rooms differ.
_SPANS, _LEAST_SPANS = (0.5, 1.0, 3.0), (3.0, 2.0, 12.0)
_STILL = 0.7  # the share of the least motion of work at which the clock stands


class Glimpse(NamedTuple):
    cells: Floats  # (A + 1, Q), log likelihoods
    seconds: float  # that they stand for; fewer than passed, if the scene was still


class Eye:
    """Watches one stream."""

    def __init__(self, looks: Looks, pace: Pace) -> None:
        self._looks = looks
        self._cells = looks.cells.reshape(-1, looks.cells.shape[2])
        self._weight = min(_PER_STEP / pace.usual_seconds, _MOST_PER_SECOND)
        self._total, self._seconds = np.zeros(looks.cells.shape[2]), 0.0
        self._spans = np.maximum(np.multiply(_SPANS, pace.usual_seconds), _LEAST_SPANS)[:, None]
        self._lately = np.zeros((len(_SPANS), len(self._total)))
        self._flicker = 0.0
        self._least_motion = np.array(pace.least_motion) + 1e-9

    def see(self, rows: Floats) -> Glimpse:
        """The evidence of the next rows, (seconds, W), taken together."""
        rows, count = whiten(self._looks, rows), len(rows)
        # Time alone must complete no step, so the clock runs only while something happens.
        share = min(1.0, float((self.motion(rows) / self._least_motion).min()))
        tempo = max(0.0, (share - _STILL) / (1 - _STILL)) ** 2

        kept = _ROOM_MEMORY / max(_ROOM_MEMORY, self._seconds + tempo * count)
        self._total = kept * (self._total + tempo * rows.sum(axis=0))
        self._seconds = kept * (self._seconds + tempo * count)
        room = self._total / (self._seconds + ROOM_PRIOR)
        cosines = unit(rows - room).astype(np.float32) @ self._cells.T
        cosines = cosines.reshape(count, *self._looks.cells.shape[:2])
        return Glimpse(tempo * self._weight * cosines.sum(axis=0, dtype=float), tempo * count)

    def motion(self, rows: Floats) -> Floats:
        """(2,): how much the scene changes, quickly and lastingly, with these whitened rows."""
        quick = np.square(rows - self._lately[1]).mean()
        shares = np.minimum(len(rows) / self._spans, 0.5)
        self._lately = self._lately + shares * (rows.mean(axis=0) - self._lately)
        lasting = np.square(self._lately[0] - self._lately[2]).mean()
        self._flicker += float(shares[0, 0] * (quick - self._flicker))
        return np.sqrt([quick, lasting / (self._flicker + 1e-12)])

    def memory(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_total", "_seconds", "_lately", "_flicker")}

    def like_tasks(self) -> Floats:
        """(C,): the cosine between the stream so far and each task."""
        return np.asarray(self._looks.tasks @ unit(self._total @ self._looks.task_whitening))


def whiten(looks: Looks, rows: Floats) -> Floats:
    return np.asarray((rows - looks.mean) @ looks.whitening)


def unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True) + 1e-20))
