"""How well sampled plans cover the plans that people followed (section 4.4)."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Floats, Ints

_SHARPNESS = 10


class Uncertainty(NamedTuple):
    kl: float
    nll: float
    mode_prec: float  # percent
    mode_rec: float  # percent


class References:
    """A window's references are all the test windows with the same first and last step."""

    def __init__(self, true: Ints, steps: int) -> None:
        self._steps = steps
        self._plans: defaultdict[tuple[int, int], Counter[tuple[int, ...]]] = defaultdict(Counter)
        for plan in true.tolist():
            self._plans[plan[0], plan[-1]][tuple(plan)] += 1

    def measure(self, true: Ints, samples: Ints) -> Uncertainty:
        """Score the samples (samples, T) of the window whose plan is `true` (T,)."""
        reference = self._plans[int(true[0]), int(true[-1])]
        sampled = Counter(tuple(plan) for plan in samples.tolist())
        log_p, log_q = self._log_softmax(reference), self._log_softmax(sampled)
        shared = reference.keys() & sampled.keys()
        return Uncertainty(
            kl=float((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()),
            nll=float(-(np.exp(log_p) * log_q).sum(axis=1).mean()),
            mode_prec=100 * sum(sampled[plan] for plan in shared) / sampled.total(),
            mode_rec=100 * sum(reference[plan] for plan in shared) / reference.total(),
        )

    def _log_softmax(self, plans: Counter[tuple[int, ...]]) -> Floats:
        """Of ten times the step frequencies at each position, (T, A)."""
        shares = np.array(list(plans.values())) / plans.total()
        positions = np.array(list(plans)).T
        logits = _SHARPNESS * np.stack([np.bincount(p, shares, self._steps) for p in positions])
        result: Floats = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return result
