"""`--ddim-steps auto`: the fewest steps that keep the ten-step plans."""

import dataclasses

import numpy as np

from mtid.models.base import DDIM_STEPS, PlannerModel
from mtid_export.queries import Queries
from mtid_export.verification import answers, checking_backend
from mtid_runtime.backends.base import Backend
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import StepSearch
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.plan import best_steps, rank_plans
from mtid_runtime.core.progress import log
from mtid_runtime.sampling.noise import seeded_noise

_VARIETY_QUERIES = 32
VARIETY_SAMPLES = 16


def search_steps(
    bundle: Bundle, model: PlannerModel, queries: Queries, min_agreement: float
) -> StepSearch:
    """The chosen number of steps is the length of the result's `agreement`.

    The bundle's FP32 graphs make the plans, since they do under a third of PyTorch's arithmetic.
    """
    with _with_steps(bundle, model, DDIM_STEPS) as backend:
        full = answers(backend, queries).scores
    agreement = agreement_by_steps(bundle, model, queries, full, min_agreement)
    distinct = {}
    for steps in {len(agreement), DDIM_STEPS}:
        with _with_steps(bundle, model, steps) as backend:
            distinct[steps] = distinct_plans(backend, queries)
    return StepSearch(
        min_agreement=min_agreement,
        plans=full.shape[0] * full.shape[1],
        agreement=tuple(agreement),
        samples=VARIETY_SAMPLES,
        distinct_plans=distinct[len(agreement)],
        distinct_plans_at_ten=distinct[DDIM_STEPS],
    )


def agreement_by_steps(
    bundle: Bundle, model: PlannerModel, queries: Queries, full: Floats, enough: float
) -> list[float]:
    """With the ten-step scores `full`, in percent, for 1, 2, ... steps until it is `enough`."""
    agreement = []
    for steps in range(1, DDIM_STEPS):
        with _with_steps(bundle, model, steps) as backend:
            found = answers(backend, queries).scores
        agreement.append(100 * float(plans_agree(full, found).mean()))
        log.info("--ddim-steps %d keeps %.1f%% of the ten-step plans.", steps, agreement[-1])
        if agreement[-1] >= enough:
            return agreement
    return [*agreement, 100.0]


def distinct_plans(backend: Backend, queries: Queries) -> float:
    """The mean number of `alternatives` among `VARIETY_SAMPLES` samples."""
    rows = slice(None, None, max(1, len(queries.start) // _VARIETY_QUERIES))
    start, goal = queries.start[rows], queries.goal[rows]
    noise = seeded_noise(0, VARIETY_SAMPLES, *queries.noise.shape[2:])
    sampled = answers(backend, Queries(start, goal, np.stack([noise] * len(start)))).scores
    return float(np.mean([len(rank_plans(plans)) for plans in best_steps(sampled)]))


def _with_steps(bundle: Bundle, model: PlannerModel, steps: int) -> Backend:
    manifest = dataclasses.replace(bundle.manifest, schedule=model.schedule(steps))
    return checking_backend(Bundle(bundle.root, manifest), "fp32")
