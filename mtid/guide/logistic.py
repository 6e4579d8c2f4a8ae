"""Logistic regression that starts from prior weights, and stays near them where data is scarce."""

import numpy as np

from mtid_runtime.core.arrays import Array, Floats, Ints


def fit_choice(
    features: Floats, chosen: Ints, prior: Floats, pull: float | Floats, offsets: Floats
) -> Floats:
    """Weights for softmax(weights @ features + offsets), by Newton's method.

    `features` is (examples, F, options) and `offsets` (examples, options). The penalty is half of
    `pull` times the squared distance from `prior`.
    """
    if not len(chosen):
        return prior
    rows, pulls = np.arange(len(chosen)), np.broadcast_to(pull, prior.shape)
    flat = np.ascontiguousarray(features.transpose(0, 2, 1), np.float32)

    def judge(weights: Floats) -> tuple[float, Floats]:
        products = flat.reshape(-1, len(prior)) @ weights.astype(np.float32)
        logits = products.reshape(offsets.shape) + offsets
        logits -= logits.max(axis=1, keepdims=True)
        odds = np.exp(logits)
        loss = (np.log(odds.sum(axis=1)) - logits[rows, chosen]).sum(dtype=np.float64)
        return loss + pulls @ (weights - prior) ** 2 / 2, odds / odds.sum(axis=1, keepdims=True)

    weights, (loss, chances) = prior, judge(prior)
    for _ in range(30):
        centred = flat - chances[:, None].astype(np.float32) @ flat
        gradient = pulls * (weights - prior) - centred[rows, chosen].sum(axis=0)
        spread = (centred * np.sqrt(chances, dtype=np.float32)[..., None]).reshape(-1, len(prior))
        step = np.linalg.solve(spread.T @ spread + np.diag(pulls), gradient)
        if gradient @ step < 0.02:
            break
        for size in 0.5 ** np.arange(12):
            if (trial := judge(weights - size * step))[0] < loss:
                weights, (loss, chances) = weights - size * step, trial
                break
    return weights


def fit_binary(features: Floats, outcomes: Array, prior: Floats, pull: float | Floats) -> Floats:
    """Weights for sigmoid(features @ weights), from features (examples, F)."""
    features = np.reshape(features, (-1, len(prior)))
    options = np.stack([np.zeros_like(features), features], axis=2)
    return fit_choice(options, np.asarray(outcomes, int), prior, pull, np.zeros((len(options), 2)))
