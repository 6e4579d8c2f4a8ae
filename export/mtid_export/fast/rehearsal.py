"""Try a variant on a few hundred queries, and estimate the share of plans that it would change.

Counting changed plans would rank cuts by luck, since a good cut changes none of so few. So every
query's error is set against every query's margin.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mtid.models.base import PlannerModel
from mtid_export.fast.variant import Variant
from mtid_export.graph import Values
from mtid_export.queries import Queries
from mtid_export.runs import first_buffers, real_inputs, run_graph
from mtid_runtime.backends.base import Answer
from mtid_runtime.backends.program import build_program
from mtid_runtime.bundle.manifest import GraphName, Manifest
from mtid_runtime.core.agreement import TIE_MARGIN, margins, plans_agree
from mtid_runtime.core.arrays import Floats

QUERIES = 256
_TIE_WEIGHT = 0.25  # A tie may go either way, but an error that it hides adds to the next cut's.


@dataclass(frozen=True)
class Trial:
    variant: Variant
    written: Mapping[GraphName, Values]  # by each graph
    harm: float  # the estimated share of plans changed
    missed: float  # the counted share


class Rehearsal:
    """The steps are given the untouched model's task, so a cut reruns its own graph alone."""

    def __init__(
        self, model: PlannerModel, manifest: Manifest, queries: Queries, expected: Answer
    ) -> None:
        self._model, self._manifest, few = model, manifest, queries.first(QUERIES)
        self._buffers = first_buffers(manifest, few.start, few.goal, few.noise[:, 0])
        self._scores, self._logits = expected.scores[:QUERIES, 0], None
        if expected.task_logits is not None and "classifier" in manifest.pipeline:
            self._logits = expected.task_logits[:QUERIES]
            task = np.eye(len(manifest.tasks), dtype=np.float32)[self._logits.argmax(axis=1)]
            self._buffers = {**self._buffers, "task": task}

    def feeds(self, variant: Variant, queries: Queries) -> dict[GraphName, list[Values]]:
        return real_inputs(variant.graphs, self._planning(variant), queries.start, queries.goal)

    def run(self, variant: Variant, earlier: Trial | None = None) -> Trial:
        """What an `earlier` trial has computed with the same graphs is not computed again."""
        program, buffers = build_program(self._planning(variant)), self._buffers
        written: dict[GraphName, Values] = {}
        known = _still_valid(earlier, variant) if earlier else {}
        for name, graph in variant.graphs.items():
            written[name] = known.get(name) or run_graph(program, name, graph, buffers)[0]
            if name != "classifier":
                buffers = {**buffers, **written[name]}
        harm = _flips(self._scores, buffers["scores"], TIE_MARGIN)
        kept = plans_agree(self._scores, buffers["scores"])
        if self._logits is not None:
            logits = written["classifier"]["task_logits"]
            harm += _flips(self._logits, logits, tie=0)
            kept &= logits.argmax(axis=1) == self._logits.argmax(axis=1)
        return Trial(variant, written, harm, 1 - float(kept.mean()))

    def _planning(self, variant: Variant) -> Manifest:
        return dataclasses.replace(self._manifest, schedule=self._model.schedule(variant.steps))


def _still_valid(earlier: Trial, variant: Variant) -> dict[GraphName, Values]:
    same = [name for name, graph in variant.graphs.items() if graph is earlier.variant.graphs[name]]
    changed = variant.graphs.keys() - {*same, "classifier"}
    if changed or variant.steps != earlier.variant.steps:
        same = [name for name in same if name != "denoise"]
    return {name: earlier.written[name] for name in same}


def _flips(expected: Floats, found: Floats, tie: float) -> float:
    """How many of a query's choices, along the last axis, errors of this size would overturn."""
    if not np.isfinite(found).all():
        return np.inf
    if expected.shape[-1] == 1:
        return 0.0
    best = np.arange(expected.shape[-1]) == expected.argmax(axis=-1)[..., None]
    leads = margins(expected).ravel()
    errors = np.abs(found[best] - np.where(best, -np.inf, found).max(axis=-1).ravel() - leads)
    leads = np.sort(leads)
    below = np.cumsum(np.where(leads > tie, 1, _TIE_WEIGHT)) / len(leads)
    overturned = np.interp(errors, np.append(0, leads), np.append(0, below)) / 2  # half widen it
    return float(overturned.sum() / len(expected))
