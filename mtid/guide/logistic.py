"""Logistic regression that starts from prior weights, and stays near them where data is scarce."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from mtid_runtime.bundle.knowledge import Term
from mtid_runtime.core.arrays import Floats, Ints

AnyTerm = TypeVar("AnyTerm", bound=Term)


def fit_choice(
    terms: tuple[AnyTerm, ...],
    features: Floats,
    chosen: Ints,
    offsets: Floats,
    pull: float | Floats,
) -> tuple[AnyTerm, ...]:
    """The terms, with their weights fitted for softmax(weights @ features + offsets).

    `features` is (examples, terms, options) and `offsets` (examples, options). The penalty is half
    of `pull` times the squared distance from the weights that the terms came with.
    """
    if not len(chosen):
        return terms
    prior = np.array([term.weight for term in terms])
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
    for _ in range(30):  # Newton's method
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
    pairs = zip(terms, weights.tolist(), strict=True)
    return tuple(dataclasses.replace(term, weight=round(weight, 5)) for term, weight in pairs)


def fit_binary(
    terms: tuple[AnyTerm, ...], examples: Sequence[tuple[Floats, bool]], pull: float | Floats
) -> tuple[AnyTerm, ...]:
    """The same for sigmoid(weights @ features), from pairs of features and an outcome."""
    features = np.reshape([features for features, _ in examples], (-1, len(terms)))
    outcomes = np.array([outcome for _, outcome in examples], int)
    options = np.stack([np.zeros_like(features), features], axis=2)
    return fit_choice(terms, options, outcomes, np.zeros((len(options), 2)), pull)
