"""The latest seconds of a stream: whether each is familiar, and what they show together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtid_runtime.bundle.follower import Looks
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.routing.evidence import Familiarity
from mtid_runtime.routing.router import Router

# The guide's limits are for the mean of three rows. One row has more noise, which can take this
# share off its cosines. Such a row is judged with those before it, and a stranger one at once.
_LEEWAY = 0.25


class Scene(NamedTuple):
    rows: Sequence[Floats] = ()  # in a row, and none of them plainly unfamiliar
    familiar: bool = True  # of the latest second

    def after(self, row: Floats, looks: Looks, router: Router) -> "Scene":
        scene, seen = Scene([*self.rows, row][-OBSERVATION_SECONDS:]), familiarity(row, looks)
        if router.admits(row[None], seen)[0]:
            return scene
        if router.admits(row[None], seen._replace(likeness=seen.likeness / (1 - _LEEWAY)))[0]:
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


def familiarity(row: Floats, looks: Looks) -> Familiarity:
    """What the guide's network says of three such rows. Running it would double a second's time."""
    ways = np.array([row - looks.mean, row], float)
    sizes = np.sqrt(np.square(ways).sum(axis=1, keepdims=True) + 1e-12)
    directions = (ways / sizes).astype(np.float32) @ looks.axes
    return Familiarity((directions[:, None] @ looks.references).max(axis=(1, 2)), np.log(sizes[0]))
