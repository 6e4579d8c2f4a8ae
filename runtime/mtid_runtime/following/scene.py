"""The latest seconds of a stream: whether each is familiar, and what they show together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.routing.router import Router

# The guide's limits are for the mean of three rows. One row has more noise, which can take this
# share off its cosines. Such a row is judged with those before it, and a stranger one at once.
_LEEWAY = 0.25


class Scene(NamedTuple):
    rows: Sequence[Floats] = ()  # in a row, and none of them plainly unfamiliar
    familiar: bool = True  # of the latest second

    def after(self, row: Floats, router: Router) -> "Scene":
        alone = np.tile(row, (1, OBSERVATION_SECONDS))
        scene = Scene([*self.rows, row][-OBSERVATION_SECONDS:])
        if router.recognises(alone)[0]:
            return scene
        if router.recognises(alone, _LEEWAY)[0]:
            return scene._replace(familiar=scene.observation(router) is not None)
        return Scene(familiar=False)

    def observation(self, router: Router) -> Floats | None:
        """None if it is unfamiliar, as the mean of familiar seconds of two steps can be."""
        if not self.rows:
            return None
        seen = np.concatenate(
            [*[self.rows[0]] * (OBSERVATION_SECONDS - len(self.rows)), *self.rows]
        )
        return seen if router.recognises(seen[None])[0] else None
