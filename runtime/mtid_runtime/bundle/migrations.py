"""Bring what earlier formats stored up to the current one, before it is validated.

The names here describe files that exist, so they never follow a change elsewhere.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from mtid_runtime.bundle.graph_learning import learn_graphs
from mtid_runtime.core.records import from_plain

# Format 2 stored a guide's weights as bare vectors, in these orders.
_REGRESSED = ("next", "second", "soon", "just done", "lately")
_HEADS = (*_REGRESSED, "like next", "like just done")
_EVIDENCE = (*_HEADS, *(f"log {head}" for head in _REGRESSED))
_STEP = (
    *("longest context", "last two", "last", "last in any task", "ahead", "behind", "frequency"),
    *("missing", "passed", "log missing", "log passed", "again", "undone", *_EVIDENCE),
)
_SIGHT = ("task", "like task", "best next", "best just done", "like next", "like just done")
_TASK = ("videos", "history", *(f"start {name}" for name in _SIGHT))
_JUST_DONE = ("just done", "log just done", "like just done")
_CONFIDENCE = {
    "route": ("bias", "whole", "first", "length", "few videos"),
    "next": ("bias", "first", "first alone", "length", "few videos"),
}
# It weighed a quarter of each conflict, and 1 - undone, whose constant cancels in the softmax.
_FOLDED = {"missing": 0.25, "passed": 0.25, "undone": -1.0}


def migrate_manifest(fields: dict[str, Any], version: int) -> dict[str, Any]:
    return fields | {"guide": migrate_guide(fields.get("guide"), version)}


def migrate_guide(knowledge: Any, version: int) -> Any:
    """A guide's knowledge, from a manifest or a checkpoint. Damage raises ValueError."""
    if version > 2 or not isinstance(knowledge, dict):
        return knowledge
    vectors = from_plain(dict[str, list[float]], knowledge.get("weights"), "guide.weights")
    sequences = from_plain(list[list[list[int]]], knowledge.get("sequences"), "guide.sequences")
    graphs = [dataclasses.asdict(graph) for graph in learn_graphs(sequences)]
    return knowledge | {"weights": _name_weights(vectors), "graphs": graphs}


def _name_weights(vectors: dict[str, list[float]]) -> dict[str, Any]:
    def terms(key: str, features: Sequence[str], **when: object) -> list[dict[str, Any]]:
        if len(vectors.get(key, ())) != len(features):
            raise ValueError(f"guide.weights has too many or too few values for {key}")
        pairs = zip(features, vectors[key], strict=True)
        return [{"feature": feature, "weight": weight, **when} for feature, weight in pairs]

    def step(key: str, depth: int | None) -> list[dict[str, Any]]:
        named = terms(key, (*_STEP, *_STEP, "bias"), depth=depth)
        for position, term in enumerate(named):
            term["end_only"] = position >= len(_STEP)
            term["weight"] *= _FOLDED.get(term["feature"], 1)
        return [term for term in named if term["weight"]]  # what never varied was left at zero

    def by_depth(history: str) -> list[dict[str, Any]]:
        return [term for depth in range(4) for term in step(f"step/{history}/{depth}", depth)]

    def confidence(what: str) -> list[dict[str, Any]]:
        named = []
        modes = ("known", "unknown"), ("none", "named", "seen"), ("open", "fixed")
        for history, goal, length in itertools.product(*modes):
            key = f"{what}/{history}/{goal}/{length}"
            named += terms(key, _CONFIDENCE[what], history=history, goal=goal, length=length)
        return named

    approach = terms("approach", _HEADS * 3)
    for position, term in enumerate(approach):
        term["before_last"] = position // len(_HEADS)
    return {
        "step_with_history": by_depth("known"),
        "step_without_history": by_depth("unknown"),
        "step_blind": step("step/blind", None),
        "task_from_start": terms("task/start", _TASK),
        "task_from_both": terms("task/both", (*_TASK, *(f"goal {name}" for name in _SIGHT))),
        "arrival": terms("arrival", _EVIDENCE),
        "approach": approach,
        "closing": terms("closing", ("bias", *_JUST_DONE)),
        "reached_named": terms("reached/named", ("bias", "usually over", *_JUST_DONE)),
        "reached_seen": terms(
            "reached/seen", ("bias", "usually over", "apart", "alike", "any done", *_JUST_DONE)
        ),
        "route_confidence": confidence("route"),
        "next_confidence": confidence("next"),
    }
