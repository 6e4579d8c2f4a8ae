"""Scores that are sums of terms. Each also gives its terms' features, which is what a fit needs."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from mtid_runtime.bundle.knowledge import DEPTHS, StepTerm, Term
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.errors import MtidError
from mtid_runtime.routing.evidence import Evidence
from mtid_runtime.routing.features import OF_CONTEXT, OF_OBSERVATION, OF_PROGRESS, Features
from mtid_runtime.routing.order import END, Order, Progress

T = TypeVar("T")


class Linear(Generic[T]):
    def __init__(self, declared: Features[T], terms: Sequence[Term]) -> None:
        _check_declared(terms, declared)
        self._values = [declared[term.feature] for term in terms]
        self._weights = np.array([term.weight for term in terms], np.float32)

    def features(self, clues: T) -> Floats:
        """(terms, ...)."""
        return np.array([value(clues) for value in self._values])

    def __call__(self, clues: T) -> Floats:
        return self._weights @ self.features(clues)


class NextStep:
    """The logit of each slot as the next step, from order and from the start observation."""

    def __init__(self, order: Order, terms: Sequence[StepTerm]) -> None:
        _check_declared(terms, {*OF_CONTEXT, *OF_PROGRESS, *OF_OBSERVATION})
        self._order, self._terms = order, terms
        contexts = np.arange(len(order.followed))
        table: Floats = np.zeros((1, *order.followed.shape), np.float32)
        for name, weights in self._weights_of(OF_CONTEXT).items():
            table = table + weights[:, None] * OF_CONTEXT[name].value(order, contexts)
        self._by_context = list(np.broadcast_to(table, (DEPTHS, *order.followed.shape)))
        of_progress, of_start = self._weights_of(OF_PROGRESS), self._weights_of(OF_OBSERVATION)
        self._of_progress = [OF_PROGRESS[name].value for name in of_progress]
        self._of_start = [OF_OBSERVATION[name] for name in of_start]
        self._progress_weights, self._start_weights = map(self._stack, (of_progress, of_start))

    def logits(self, start: Evidence | None, allowed: Array) -> Callable[[Progress, int], Floats]:
        """A function of H histories and their depth, (H, S). `allowed` is (C, S)."""
        order = self._order
        fixed = np.zeros((DEPTHS, *allowed.shape), np.float32)
        if start is not None and self._of_start:
            seen = np.array([value(start) for value in self._of_start]).take(order.step_ids, 1)
            fixed = np.einsum("fcs,dfs->dcs", seen, self._start_weights)
        fixed = np.where(allowed, fixed, np.float32(-np.inf))

        def logits(progress: Progress, depth: int) -> Floats:
            depth = min(depth, DEPTHS - 1)
            total = self._by_context[depth].take(progress.context, axis=0)
            total += fixed[depth].take(progress.task, axis=0)
            if values := [value(order, progress) for value in self._of_progress]:
                total += np.einsum("fhs,fs->hs", np.array(values), self._progress_weights[depth])
            return np.asarray(total)

        return logits

    def features(self, progress: Progress, starts: Sequence[Evidence], depth: int) -> Floats:
        """(H, terms, S), for H histories that each have a start of their own."""
        order, columns = self._order, []
        for term in self._terms:
            if term.feature in OF_CONTEXT:
                values = OF_CONTEXT[term.feature].value(order, progress.context)
            elif term.feature in OF_PROGRESS:
                values = OF_PROGRESS[term.feature].value(order, progress)
            else:
                seen = np.array([OF_OBSERVATION[term.feature](start) for start in starts])
                values = np.take_along_axis(seen, order.step_ids[progress.task], axis=1)
            counts = np.broadcast_to(self._counts(term), (DEPTHS, order.size))
            columns.append(values * counts[min(depth, DEPTHS - 1)])
        return np.stack(columns, axis=1)

    def _counts(self, term: StepTerm) -> Floats:
        """1 where the term counts, (DEPTHS, S); or (1, S), if that is the same at every depth."""
        depths = [True] if term.depth is None else np.arange(DEPTHS) == term.depth
        slots = (np.arange(self._order.size) == END) | (not term.end_only)
        return np.outer(depths, slots).astype(np.float32)

    def _weights_of(self, declared: Container[str]) -> dict[str, Floats]:
        """The sum of each feature's terms, shaped like `_counts`."""
        weights: dict[str, Floats] = {}
        for term in self._terms:
            if (name := term.feature) in declared:
                weights[name] = weights.get(name, 0) + term.weight * self._counts(term)
        return weights

    def _stack(self, weights: Mapping[str, Floats]) -> Floats:
        """(DEPTHS, features, S)."""
        stacked = np.zeros((DEPTHS, len(weights), self._order.size), np.float32)
        for index, part in enumerate(weights.values()):
            stacked[:, index] = part
        return stacked


def _check_declared(terms: Sequence[Term], declared: Container[str]) -> None:
    for term in terms:
        if term.feature not in declared:
            raise MtidError(
                f"The guide weighs {term.feature!r}, which this release does not know. "
                "Upgrade MTID, or fit the guide again with `mtid guide`."
            )
