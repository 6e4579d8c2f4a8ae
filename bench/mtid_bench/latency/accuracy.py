"""What is plotted against latency."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mtid_bench.latency.lineup import stored_queries, untouched_scores
from mtid_bench.latency.worker import Queries
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.plan import best_steps
from mtid_runtime.sampling.noise import seeded_noise

_MAX_WINDOWS = 256


@dataclass(frozen=True)
class Accuracy:
    queries: Queries
    percent: Callable[[Floats], float]


Measure = tuple[str, dict[Path, Accuracy]]  # its description, and how it judges each bundle


def agreement_accuracy(bundles: Sequence[Bundle]) -> Measure:
    """Each bundle is judged against the answers that it stores, which are its own checkpoint's."""
    answers = {bundle.root: untouched_scores(bundle) for bundle in bundles}
    which = f"{len(answers[bundles[0].root])}" if len(bundles) == 1 else "each bundle's own"
    return f"plans equal to PyTorch's on {which} stored queries (give --data for SR)", {
        bundle.root: Accuracy(stored_queries(bundle), partial(_agreement, answers[bundle.root]))
        for bundle in bundles
    }


def _agreement(answers: Floats, scores: Floats) -> float:
    return 100 * float(plans_agree(answers, scores).mean())


def success_rate_accuracy(
    bundles: Sequence[Bundle], checkpoint: Path, data: Path, allow_trained_videos: bool
) -> Measure:
    """The windows are the checkpoint's, so a bundle that was made for others gets no figure."""
    from mtid.checkpoint import load_model
    from mtid.evaluation.matching import check_unseen, load_for_model
    from mtid.evaluation.metrics import score

    model = load_model(checkpoint)
    problem = model.problem
    dataset = load_for_model(data, problem, model.config.data, ["test"])
    seen = check_unseen(model, dataset, checkpoint, allow_trained_videos)
    test = dataset.require("test").spread(_MAX_WINDOWS)
    noise = np.repeat(seeded_noise(0, 1, problem.horizon, len(problem.steps)), len(test), axis=0)
    accuracy = Accuracy(
        (test.start, test.goal, noise), lambda scores: score(best_steps(scores), test.steps).sr
    )
    judged = {bundle.root: accuracy for bundle in bundles if _same_problem(bundle, bundles[0])}
    measure = f"SR on {len(test)} test windows, seed 0"
    if seen:
        measure += f"; too high, since the model was trained on {seen} of their videos"
    if len({b.manifest.source.sha256 for b in bundles if b.root in judged}) > 1:
        measure += f"; only the bundles of {checkpoint.name} were checked for trained-on videos"
    return measure, judged


def _same_problem(one: Bundle, other: Bundle) -> bool:
    keys = ("horizon", "observation_dim", "steps", "window")
    return all(getattr(one.manifest, key) == getattr(other.manifest, key) for key in keys)
