"""Share the budget between cuts and precision, by planning with the real, lowered graphs."""

import bisect
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnx import NodeProto

from mtid_export.draft import Draft
from mtid_export.encoder import ExportedEncoder
from mtid_export.fast.variant import Variant
from mtid_export.precision.lowering import UNSCOPED, Kept, is_within, scopes_in
from mtid_export.queries import SearchQueries
from mtid_export.speed import plan_ms
from mtid_export.verification import answers, checking_backend
from mtid_runtime.backends.base import Answer
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.core.precisions import INTEGER, Precision
from mtid_runtime.core.progress import log

_CALIBRATION_QUERIES = 64
_BYTES: dict[Precision, float] = {"fp32": 4, "int8": 1, "int4": 0.5}
_LEAST_GAIN = 0.985  # A lower precision must take the cost below this share.
_TIMING_TIE = 0.9  # The wider precision wins unless the other takes less than this share.


class Layout(NamedTuple):
    """The precision of each part of the model."""

    parts: tuple[tuple[str, Precision], ...]

    @property
    def precision(self) -> Precision:
        return min((precision for _, precision in self.parts), key=_BYTES.__getitem__)

    @property
    def kept(self) -> Kept:
        wider = [(part, own) for part, own in self.parts if own != self.precision]
        return Kept(*(tuple(part for part, own in wider if own == p) for p in ("fp32", "int8")))

    def lowering(self, part: str, precision: Precision) -> "Layout":
        return Layout(tuple((dict(self.parts) | {part: precision}).items()))

    def width(self, node: NodeProto) -> float:
        own = (_BYTES[precision] for part, precision in self.parts if is_within(node, [part]))
        return max(own, default=_BYTES[self.precision])


class Choice(NamedTuple):
    place: int  # on the path
    layout: Layout


class Selection:
    """Whatever has been measured is remembered, so choosing again with less budget is quick."""

    def __init__(
        self, exact: Draft, path: Sequence[Variant], queries: SearchQueries, expected: Answer
    ) -> None:
        self._exact, self._path, self._queries, self._expected = exact, path, queries, expected
        self._missed: dict[Choice, float] = {}
        unscoped = {UNSCOPED} & scopes_in(path[0].graphs.values())
        self._fp32 = Layout(
            tuple((part, "fp32") for part in [*exact.scopes, *unscoped] or [UNSCOPED])
        )

    def finalists(self, budget: float, fixed: Sequence[Precision]) -> dict[Precision, Choice]:
        """The cheapest choice that keeps to `budget`, in FP32 and in each precision that gains.

        Each of `fixed` gets a choice if any part can bear it, whether it gains or not.
        """
        if (best := self._edge(budget)) is None:
            return {}
        found = {best.layout.precision: best}
        for index, precision in enumerate(INTEGER):
            if fixed and not set(fixed) & set(INTEGER[index:]):
                break
            steps = [(part, precision) for part, _ in best.layout.parts]
            variant, layout = self._path[best.place], best.layout
            steps.sort(key=lambda step: variant.cost(layout.lowering(*step).width))
            for step in steps:
                forced = precision in fixed and precision not in found
                if lower := self._lowered(best, best.layout.lowering(*step), budget, forced):
                    found[precision] = best = lower
        return found

    def quickest(self, choices: Mapping[Precision, Choice]) -> Precision:
        """By the clock, since a small model's integers can be slower than its floats."""
        if len(choices) == 1:
            return next(iter(choices))
        with tempfile.TemporaryDirectory(dir=self._exact.folder) as scratch:
            drafts = {p: self._written(choice, Path(scratch, p)) for p, choice in choices.items()}
            times = plan_ms([(d.bundle, p) for p, d in drafts.items()], self._queries.search)
        for precision, ms in zip(choices, times, strict=True):
            log.info("The best candidate in %s takes %.2f ms.", precision, ms)
        return next(
            p for p, ms in zip(choices, times, strict=True) if _TIMING_TIE * ms <= min(times)
        )

    def draft(self, index: int, folder: Path, encoder: ExportedEncoder | None = None) -> Draft:
        """An empty bundle of a variant, with the exact one's guide."""
        exact, variant = self._exact, self._path[index]
        folder.mkdir(exist_ok=True)
        graphs, source = {**exact.graphs, **variant.graphs}, exact.manifest.source
        return Draft(folder, exact.model, graphs, source, encoder, variant.steps)

    def calibrate(self, draft: Draft) -> None:
        fit = self._queries.fit.first(_CALIBRATION_QUERIES)
        draft.calibrate(fit.start, fit.goal)

    def _edge(self, budget: float) -> Choice | None:
        """Walk back from the cheap end in growing strides, since the early variants are slow."""
        index, stride = len(self._path) - 1, 2
        while not self._passes(Choice(index, self._fp32), budget):
            if index == 0:
                return None
            index, stride = max(index - stride, 0), 2 * stride
        return self._furthest(self._fp32, index, min(index + stride // 2, len(self._path)), budget)

    def _lowered(self, best: Choice, layout: Layout, budget: float, forced: bool) -> Choice | None:
        """The layout with as many cuts undone as it needs, if that is still cheaper than `best`."""
        limit = _LEAST_GAIN * self._path[best.place].cost(best.layout.width)
        cheaper = [i for i in range(best.place + 1) if self._path[i].cost(layout.width) <= limit]
        if (cheaper or forced) and self._passes(Choice(best.place, layout), budget):
            return Choice(best.place, layout)
        first = 0 if forced else min(cheaper, default=None)
        if first is None or not self._passes(Choice(first, layout), budget):
            return None
        return self._furthest(layout, first, best.place, budget)

    def _furthest(self, layout: Layout, passes: int, fails: int, budget: float) -> Choice:
        between = range(passes + 1, fails)
        count = bisect.bisect(
            between, False, key=lambda i: not self._passes(Choice(i, layout), budget)
        )
        return Choice(passes + count, layout)

    def _passes(self, choice: Choice, budget: float) -> bool:
        if choice not in self._missed:
            precision = choice.layout.precision
            with tempfile.TemporaryDirectory(dir=self._exact.folder) as scratch:
                bundle = self._written(choice, Path(scratch)).bundle
                with checking_backend(bundle, precision) as backend:
                    scores = answers(backend, self._queries.search).scores
            self._missed[choice] = 1 - float(plans_agree(self._expected.scores, scores).mean())
            log.info(
                "Reading %.1f MB a plan in %s keeps %.1f%% of the plans.",
                bundle.manifest.weight_bytes(precision) / 1e6,
                precision,
                100 * (1 - self._missed[choice]),
            )
        return self._missed[choice] <= budget

    def _written(self, choice: Choice, folder: Path) -> Draft:
        draft = self.draft(choice.place, folder)
        if choice.layout.precision == "int4":
            self.calibrate(draft)
        draft.write(choice.layout.precision, choice.layout.kept)
        return draft
