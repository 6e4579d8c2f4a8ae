"""Order the cuts, from those that cost the fewest plans for their time to those that cost most.

A cut is made if its harm is below a price on the time that it saves, and the price doubles when
none is left. Each is measured on top of those before it, since losses come as a cliff.
"""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

from mtid_export.fast.branches import branch_cuts
from mtid_export.fast.linear import join_linear
from mtid_export.fast.ranks import RankCuts
from mtid_export.fast.rehearsal import Rehearsal
from mtid_export.fast.variant import Cut, Variant, Width, shapes_by_query
from mtid_export.queries import Queries
from mtid_runtime.core.progress import progress

# The harm allowed for making a plan e times as fast, in budgets.
_PRICES = tuple(2.0**power for power in range(-2, 6))
_STEPS_PRICE = 1.0  # Most steps go before all else, which makes every trial after that quicker.
_LEAST_BUDGET = 0.002
_LEAST_SAVING = 0.003  # of a plan's cost; the rest is not worth a trial


def descend(
    start: Variant,
    rehearsal: Rehearsal,
    fit: Queries,
    budget: float,
    width: Width,
    fewest_steps: int,
) -> list[Variant]:
    """Ever cheaper variants, from `start` to well past the `budget`, a share of the plans."""
    descent = _Descent(start, rehearsal, fit, max(budget, _LEAST_BUDGET), width)
    fewer = [Cut(("steps", n), partial(_with_steps, n)) for n in range(fewest_steps, start.steps)]
    with progress("Cutting the model down", len(_PRICES)) as advance:
        descent.make_all([[cut] for cut in fewer], _STEPS_PRICE)
        between = range(start.steps - 1, descent.path[-1].steps, -1)  # to back off to
        descent.path[1:-1] = [dataclasses.replace(start, steps=steps) for steps in between]
        for price in _PRICES:
            if not descent.spent:
                # Layers are narrowed once the branches that cost nothing have gone.
                ladders = descent.survey(with_ranks=price > _PRICES[0])
                descent.make_all(ladders + [[cut] for cut in fewer], price)
            advance(note=f"1/{start.cost(width) / descent.cost:.1f} of the work is left")
    return descent.path


def _with_steps(steps: int, old: Variant) -> Variant | None:
    return dataclasses.replace(old, steps=steps) if steps < old.steps else None


class _Descent:
    def __init__(
        self, start: Variant, rehearsal: Rehearsal, fit: Queries, budget: float, width: Width
    ) -> None:
        self._rehearsal, self._fit, self._budget, self._width = rehearsal, fit, budget, width
        self.path, self.cost, self._trial = [start], start.cost(width), rehearsal.run(start)
        self._ranks = RankCuts()
        # What each cut saved and what harm it added, when it was last looked at.
        self._saved: dict[object, float] = {}
        self._harms: dict[object, float] = {}

    @property
    def spent(self) -> bool:
        """Whether the count of changed plans is past anything that more queries could excuse."""
        return self._trial.missed > 2 * self._budget + 0.015

    def survey(self, with_ranks: bool) -> list[list[Cut]]:
        """The cuts that the last variant allows. Those of one ladder exclude each other."""
        variant, ladders = self.path[-1], []
        fit = self._fit if with_ranks else self._fit.first(len(self._fit.start) // 4)
        for name, feeds in self._rehearsal.feeds(variant, fit).items():
            graph = variant.graphs[name]
            shapes = shapes_by_query(graph, feeds[0])
            ladders += [[cut] for cut in branch_cuts(name, graph, shapes, feeds)]
            ladders += self._ranks.ladders(name, graph, shapes, feeds) if with_ranks else []
        return ladders

    def make_all(self, ladders: Sequence[Sequence[Cut]], price: float) -> None:
        """The largest go first. Each cut makes the others' savings a larger share of the rest."""
        self._saved.clear()
        for ladder in ladders:
            self._apply(ladder[-1])
        ladders = sorted(ladders, key=lambda ladder: -self._saved[ladder[-1].key])
        made = -1
        while made < len(self.path):
            made = len(self.path)
            for ladder in ladders:
                for cut in ladder:
                    if self.spent or not self._try(cut, price * self._budget):
                        break

    def _apply(self, cut: Cut) -> Variant | None:
        variant = cut.apply(self.path[-1])
        self._saved[cut.key] = 0 if variant is None else self.cost - variant.cost(self._width)
        return variant

    def _allowed(self, cut: Cut, price: float) -> float | None:
        """The harm that a cut may do, by its last known saving; None if that is next to nothing."""
        share = self._saved.get(cut.key, self.cost) / self.cost
        if share < _LEAST_SAVING:
            return None
        # A cut that might leap over the budget waits, until finer ones have had their chance.
        return min(-price * math.log(max(1 - share, 1e-9)), max(self._budget, price / 4) / 2)

    def _try(self, cut: Cut, price: float) -> bool:
        """Make the cut if it is worth it. False if it does too much harm."""
        harm, allowed = self._harms.get(cut.key, 0), self._allowed(cut, price)
        if allowed is None or harm > allowed:
            return allowed is None
        variant, allowed = self._apply(cut), self._allowed(cut, price)
        if variant is None or allowed is None or harm > allowed:
            return allowed is None
        trial = self._rehearsal.run(variant, self._trial)
        self._harms[cut.key] = trial.harm - self._trial.harm
        if not self._harms[cut.key] <= allowed:
            return False
        if cut.key[0] == "branch":
            variant = self._joined(variant)
        self.path.append(variant)
        self.cost = variant.cost(self._width)
        self._trial = dataclasses.replace(trial, variant=variant)  # joining changes no result
        return True

    def _joined(self, variant: Variant) -> Variant:
        feeds = self._rehearsal.feeds(dataclasses.replace(variant, steps=1), self._fit.first(3))
        for name, graph in variant.graphs.items():
            if graph is not self.path[-1].graphs[name]:
                shapes = shapes_by_query(graph, feeds[name][0])
                variant = variant.replacing(name, join_linear(graph, shapes, self._width))
        return variant
