"""Masked initialisation and DDIM, as the inputs that steer each run of the `denoise` graph.

The graph computes, for the task's mask m and its own prediction x0:

    x = x × max(m, unmasked)
    x_next = keep × x + gain × x0(x, time)
"""

import math
from typing import NamedTuple

from mtid_runtime.bundle.manifest import Schedule


class DdimStep(NamedTuple):
    time: int
    keep: float
    gain: float
    unmasked: float


def ddim_steps(schedule: Schedule) -> list[DdimStep]:
    """DDIM with eta 0. Only the first step masks; the last aims at alpha 1, so it returns x0."""
    alphas = [schedule.alphas_cumprod[time] for time in schedule.times] + [1.0]
    steps = []
    for index, time in enumerate(schedule.times):
        now, following = alphas[index], alphas[index + 1]
        keep = math.sqrt((1 - following) / (1 - now))
        gain = math.sqrt(following) - keep * math.sqrt(now)
        steps.append(DdimStep(time, keep, gain, unmasked=float(index > 0)))
    return steps
