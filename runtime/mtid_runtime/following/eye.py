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


class Glimpse(NamedTuple):
    cells: Floats  # (A + 1, Q), log likelihoods
    seconds: float  # that they stand for; fewer than passed, if the scene was still


class Eye:
    """Watches one stream."""

    def __init__(self, looks: Looks, pace: Pace) -> None:
        self._looks, self._pace = looks, pace
        self._cells = looks.cells.reshape(-1, looks.cells.shape[2])
        self._weight = min(_PER_STEP / pace.usual_seconds, _MOST_PER_SECOND)
        self._total, self._seconds = np.zeros(looks.cells.shape[2]), 0.0
        self._lately = np.zeros_like(self._total)

    def see(self, rows: Floats) -> Glimpse:
        """The evidence of the next rows, (seconds, W), taken together."""
        rows, count = whiten(self._looks, rows), len(rows)
        kept = min(1.0, _ROOM_MEMORY / (self._seconds + count))
        self._total = kept * (self._total + rows.sum(axis=0))
        self._seconds = kept * (self._seconds + count)
        room = self._total / (self._seconds + ROOM_PRIOR)
        cosines = unit(rows - room).astype(np.float32) @ self._cells.T
        cosines = cosines.reshape(count, *self._looks.cells.shape[:2])

        # Time alone must complete no step, so the clock runs only while something happens.
        least, motion = self._pace.least_motion, self.motion(rows)
        tempo = 1.0 if motion >= least else (motion / least) ** 4
        return Glimpse(tempo * self._weight * cosines.sum(axis=0, dtype=float), tempo * count)

    def motion(self, rows: Floats) -> float:
        """How far whitened rows are from those just before, which they then join."""
        apart = rows - self._lately
        self._lately = self._lately + min(len(rows) / self._pace.usual_seconds, 0.5) * apart.mean(0)
        return float(np.sqrt(np.square(apart).mean()))

    def memory(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_total", "_seconds", "_lately")}

    def like_tasks(self) -> Floats:
        """(C,): the cosine between the stream so far and each task."""
        return np.asarray(self._looks.tasks @ unit(self._total @ self._looks.task_whitening))


def whiten(looks: Looks, rows: Floats) -> Floats:
    return np.asarray((rows - looks.mean) @ looks.whitening)


def unit(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True) + 1e-20))
