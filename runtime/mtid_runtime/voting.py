"""Which of a query's sampled plans wins."""

from collections import Counter
from typing import NamedTuple

from mtid_runtime.arrays import Ints


class Candidate(NamedTuple):
    step_ids: tuple[int, ...]
    share: float
    first_sample: int


def rank_plans(samples: Ints) -> list[Candidate]:
    """The distinct rows of (samples, T), most frequent first; the earlier one wins a tie."""
    plans = [tuple(plan) for plan in samples.tolist()]
    first = {plan: index for index, plan in reversed(list(enumerate(plans)))}
    return [
        Candidate(plan, count / len(plans), first[plan])
        for plan, count in Counter(plans).most_common()
    ]
