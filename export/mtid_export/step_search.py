"""`--ddim-steps auto`: the fewest steps that keep the ten-step plans."""

import dataclasses

import numpy as np

from mtid.models.base import DDIM_STEPS, PlannerModel
from mtid_export.queries import Queries
from mtid_export.verification import answers, checking_backend
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import StepSearch
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.plan import best_steps, rank_plans
from mtid_runtime.core.progress import log
from mtid_runtime.sampling.noise import seeded_noise

_DIVERSITY_QUERIES = 32
_DIVERSITY_SAMPLES = 16


def search_steps(
    bundle: Bundle, model: PlannerModel, queries: Queries, min_agreement: float
) -> StepSearch:
    """The chosen number of steps is the length of the result's `agreement`.

    The bundle's FP32 graphs make the plans, since they do under a third of PyTorch's arithmetic.
    """

    def scores(asked: Queries, steps: int) -> Floats:
        manifest = dataclasses.replace(bundle.manifest, schedule=model.schedule(steps))
        with checking_backend(Bundle(bundle.root, manifest), "fp32") as backend:
            return answers(backend, asked).scores

    def distinct_plans(steps: int) -> float:
        rows = slice(None, None, max(1, len(queries.start) // _DIVERSITY_QUERIES))
        start, goal = queries.start[rows], queries.goal[rows]
        noise = seeded_noise(0, _DIVERSITY_SAMPLES, *queries.noise.shape[2:])
        sampled = scores(Queries(start, goal, np.stack([noise] * len(start))), steps)
        return float(np.mean([len(rank_plans(plans)) for plans in best_steps(sampled)]))

    full = scores(queries, DDIM_STEPS)
    agreement: list[float] = []
    for steps in range(1, DDIM_STEPS + 1):
        found = full if steps == DDIM_STEPS else scores(queries, steps)
        agreement.append(100 * float(plans_agree(full, found).mean()))
        log.info("--ddim-steps %d keeps %.1f%% of the ten-step plans.", steps, agreement[-1])
        if agreement[-1] >= min_agreement:
            break
    distinct = {steps: distinct_plans(steps) for steps in {len(agreement), DDIM_STEPS}}
    return StepSearch(
        min_agreement=min_agreement,
        plans=full.shape[0] * full.shape[1],
        agreement=tuple(agreement),
        samples=_DIVERSITY_SAMPLES,
        distinct_plans=distinct[len(agreement)],
        distinct_plans_at_ten=distinct[DDIM_STEPS],
    )
