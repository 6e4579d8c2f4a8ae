"""`--fast`: the quickest bundle that still gives the untouched ten-step model's plans.

`descent` orders the cuts: fewer steps, `branches` (with `linear` to fold what is left) and `ranks`,
each tried in a `rehearsal`. `selection` finds how far down that path to go, and in what precision.
Here its choice is judged on queries that neither has seen.
"""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mtid.models.base import DDIM_STEPS
from mtid_export.draft import Draft
from mtid_export.encoder import ExportedEncoder
from mtid_export.fast.branches import dropped_modules
from mtid_export.fast.descent import descend
from mtid_export.fast.ranks import narrowed
from mtid_export.fast.rehearsal import Rehearsal
from mtid_export.fast.selection import Choice, Selection
from mtid_export.fast.variant import Variant
from mtid_export.precision.lowering import Kept
from mtid_export.queries import MIN_PLANS, SearchQueries
from mtid_export.speed import plan_ms
from mtid_export.step_search import VARIETY_SAMPLES, agreement_by_steps, distinct_plans
from mtid_export.verification import (
    answers,
    checking_backend,
    reference_answers,
    stored_answers,
)
from mtid_runtime.bundle.manifest import FastSearch, Manifest
from mtid_runtime.core.precisions import INTEGER, Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import ExportError

MIN_AGREEMENT = 98.0
# The share of the budget that the search may spend, at first and after each miss. It never has it
# all, since the best of many candidates does better on the search's queries than on others.
_SHARES = (0.7, 0.45, 0.2, 0.0)
_STEPS_SHARE = _SHARES[1]  # the most for fewer steps alone, so that they outlast a back-off


class Wishes(NamedTuple):
    """The budget, and the levers that the user has fixed."""

    min_agreement: float
    ddim_steps: int | None = None
    precisions: tuple[Precision, ...] = ()

    @property
    def budget(self) -> float:
        return 1 - self.min_agreement / 100

    def inexact_flags(self, exact_steps: int) -> str:
        """Those that the exact bundle would not obey."""
        fewer = self.ddim_steps not in (None, DDIM_STEPS) and exact_steps > 1
        flags = [f"--ddim-steps {self.ddim_steps}"] if fewer else []
        return " ".join(flags + [f"--precision {p}" for p in self.precisions if p in INTEGER])


def write_fast(target: Draft, queries: SearchQueries, wishes: Wishes) -> Manifest | None:
    """Fill the empty folder of an exact draft with a quicker bundle, or say that there is none."""
    if not target.manifest.pipeline:
        log.warning("A guide alone has nothing to cut, so the bundle is the exact one.")
        return None
    with tempfile.TemporaryDirectory(dir=target.folder) as scratch:
        graphs = dict(target.graphs)
        graphs.pop("encoder", None)  # which no candidate needs
        exact = Draft(Path(scratch), target.model, graphs, target.manifest.source)
        manifest = _Search(exact, target.encoder, queries, wishes).run()
        for path in Path(scratch, "chosen").iterdir() if manifest else ():
            path.rename(target.folder / path.name)
    if manifest:
        return manifest
    plans = f"{wishes.min_agreement:g}% of the untouched model's plans"
    if flags := wishes.inexact_flags(target.manifest.ddim_steps):
        raise ExportError(
            f"With {flags}, no candidate keeps {plans}, so no bundle was written. Leave that to "
            "the search, or accept a lower --min-agreement."
        )
    log.warning("Nothing quicker keeps %s, so the bundle is the exact one.", plans)
    return None


class _Search:
    def __init__(
        self, exact: Draft, encoder: ExportedEncoder | None, queries: SearchQueries, wishes: Wishes
    ) -> None:
        self._exact, self._encoder, self._queries, self._wishes = exact, encoder, queries, wishes
        reference = reference_answers(exact.model, queries.judge, DDIM_STEPS)
        # The exact graphs are verified first, and then stand in for PyTorch, being much quicker.
        exact.require("fp32", queries.judge.first(MIN_PLANS), reference.first(MIN_PLANS), 0)
        self._reference = dataclasses.replace(reference, by_plans=True)
        log.info("Planning the search's queries with the exact graphs.")
        with checking_backend(exact.bundle, "fp32") as backend:
            expected = answers(backend, queries.search)
        rehearsal = Rehearsal(exact.model, exact.manifest, queries.search, expected)
        stepped = exact.manifest.ddim_steps > 1
        start = Variant(
            {name: exact.graphs[name].contiguous() for name in exact.manifest.pipeline},
            (wishes.ddim_steps or DDIM_STEPS) if stepped else 1,
        )
        width = 1 if not wishes.precisions or set(wishes.precisions) & set(INTEGER) else 4
        fewest = start.steps
        if stepped and wishes.ddim_steps is None:
            # Fewer steps upset a few queries a lot, which only a count over all of them shows.
            enough = 100 * (1 - _STEPS_SHARE * wishes.budget)
            full = expected.scores
            fewest = len(
                agreement_by_steps(exact.bundle, exact.model, queries.search, full, enough)
            )
        self._path = descend(start, rehearsal, queries.fit, wishes.budget, lambda _: width, fewest)
        self._selection = Selection(exact, self._path, queries, expected)

    def run(self) -> Manifest | None:
        """Write the first candidate that passes into the folder `chosen`."""
        folder = self._exact.folder / "chosen"
        for back_offs, (index, kept) in enumerate(self._candidates()):
            draft = self._selection.draft(index, folder, self._encoder)
            if self._passes(draft, kept):
                return self._finish(draft, self._path[index], [*kept], back_offs)
            log.info("That candidate misses on new queries. Backing off to a safer one.")
            shutil.rmtree(folder)
        return None

    def _candidates(self) -> Iterator[tuple[int, dict[Precision, Kept | None]]]:
        """Ever safer places on the path, with each precision to hold and the CPU's first."""
        tried, fixed = [], self._wishes.precisions
        for share in _SHARES:
            finalists = self._selection.finalists(share * self._wishes.budget, fixed)
            choices = self._held(finalists) if finalists else {}
            if not choices or choices in tried:
                continue
            tried.append(choices)
            index = min(choice.place for choice in choices.values())
            kept = {p: c.layout.kept if p in INTEGER else None for p, c in choices.items()}
            untouched = index == 0 and self._path[0].steps == self._exact.manifest.ddim_steps
            if untouched and not kept.keys() & set(INTEGER):
                return
            yield index, kept

    def _held(self, finalists: Mapping[Precision, Choice]) -> dict[Precision, Choice]:
        """The choice for each precision that the bundle is to hold; none if one has no choice."""
        fixed = self._wishes.precisions
        if not set(fixed) & set(INTEGER) <= finalists.keys():
            return {}
        allowed = {p: choice for p, choice in finalists.items() if p in fixed or not fixed}
        first = self._selection.quickest(allowed) if allowed else "fp16"
        return {p: finalists.get(p, finalists["fp32"]) for p in (first, *(fixed or ["fp16"]))}

    def _passes(self, draft: Draft, kept: Mapping[Precision, Kept | None]) -> bool:
        if "int4" in kept:
            self._selection.calibrate(draft)
        if "fp32" not in kept:
            draft.write("fp32", Kept())  # for the self-test's answers
        judge = (self._queries.judge, self._reference, self._wishes.min_agreement)
        return all(draft.add(precision, *judge, own).passed for precision, own in kept.items())

    def _finish(
        self, draft: Draft, variant: Variant, precisions: list[Precision], back_offs: int
    ) -> Manifest | None:
        queries, exact, precision = self._queries, self._exact.bundle, precisions[0]
        both = [(draft.bundle, precision), (exact, "fp32")]
        ms, exact_ms = plan_ms(both, queries.judge)
        if ms >= exact_ms and precision != "fp16":  # which is not meant for a CPU
            if not self._wishes.inexact_flags(exact.manifest.ddim_steps):
                return None
            log.warning("On this CPU, what was asked for is no quicker than the exact bundle.")
        variety = []
        for bundle, own in both:
            with checking_backend(bundle, own) as backend:
                variety.append(distinct_plans(backend, queries.judge))
        record = FastSearch(
            min_agreement=self._wishes.min_agreement,
            precision=precision,
            dropped=tuple(dropped_modules(self._path[0], variant)),
            narrowed=tuple(narrowed(variant)),
            untouched_times=exact.manifest.schedule.times if exact.manifest.schedule else (),
            weight_bytes=draft.manifest.weight_bytes(precision),
            exact_weight_bytes=exact.manifest.weight_bytes("fp32"),
            plan_ms=ms,
            exact_plan_ms=exact_ms,
            samples=VARIETY_SAMPLES,
            distinct_plans=variety[0],
            exact_distinct_plans=variety[1],
            searched_on=queries.searched_on,
            back_offs=back_offs,
        )
        selftest = stored_answers(draft.bundle, queries.judge, self._reference)
        return draft.finish(precisions, selftest, judged_on=queries.judged_on, fast=record)
