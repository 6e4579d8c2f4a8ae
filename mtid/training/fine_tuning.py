"""`mtid train --init`: what a new model takes over from an earlier one."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mtid.config import StageConfig
from mtid.data.dataset import Dataset
from mtid.labels.spellings import name_key
from mtid.models.base import UNRECORDED, PlannerModel
from mtid.models.build import model_outline
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import DataError

SHORTER_BY = 3


@dataclass(frozen=True)
class Inheritance:
    kept_weights: int
    new_weights: int
    new_steps: list[str]
    new_tasks: list[str]
    dropped_steps: list[str]
    dropped_tasks: list[str]

    def __str__(self) -> str:
        changes = (
            f" {what.replace('_', ' ').capitalize()} ({len(names)}): "
            f"{'; '.join(names[:10])}{'; ...' if names[10:] else ''}."
            for what, names in vars(self).items()
            if isinstance(names, list) and names
        )
        total = self.kept_weights + self.new_weights
        kept = f"Kept {self.kept_weights:,} of {total:,} weights" if total else "Kept the settings"
        return f"{kept}; the guide is fitted afresh.{''.join(changes)}"


def videos_seen(
    dataset: Dataset, earlier: PlannerModel | None
) -> tuple[tuple[str, ...], dict[str, Floats]]:
    """Fingerprints and sketches of the training split, and of all that `earlier` was trained on."""
    before = () if earlier is None else earlier.trained_on or (UNRECORDED,)
    seen = sorted({*before, *(dataset.fingerprints[v.name] for v in dataset.usable["train"])})
    known = {**(earlier.sketches if earlier else {}), **dataset.sketches}
    return tuple(seen), {key: known[key] for key in seen if key in known}


def shortened(stage: StageConfig, section: str, given: Collection[str]) -> StageConfig:
    """The same schedule in a third of the updates. Settings that the user has `given` stand."""
    if f"{section}.steps" in given:
        return stage
    thirds: dict[str, Any] = {
        "steps": max(1, stage.steps // SHORTER_BY),
        "warmup": stage.warmup // SHORTER_BY,
        "halve_at": tuple(update // SHORTER_BY for update in stage.halve_at),
        "ema_from": stage.ema_from // SHORTER_BY,
    }
    return dataclasses.replace(
        stage, **{key: value for key, value in thirds.items() if f"{section}.{key}" not in given}
    )


@torch.no_grad()
def inherit(model: PlannerModel, earlier: PlannerModel) -> Inheritance:
    """Copy weights by name, and within them the rows of each step and task by its name."""
    new, old = model.problem, earlier.problem
    encoder = old.encoder.source if old.encoder else "the same encoder"
    fix = f"Extract the features with {encoder}, or leave out --init."
    if new.observation_dim != old.observation_dim:
        raise DataError(
            f"These features give observations of {new.observation_dim} values, and the model of "
            f"--init takes {old.observation_dim}. {fix}"
        )
    if new.encoder and old.encoder and not new.encoder.same_features(old.encoder):
        raise DataError(
            f"These features come from another encoder or preprocessing than those of --init. {fix}"
        )
    if model.config.data.standardise == earlier.config.data.standardise:
        model.scaler.load_state_dict(earlier.scaler.state_dict())
    axes, before, kept = model.named_axes(), dict(earlier.named_parameters()), 0
    same_names = (new.tasks, new.steps) == (old.tasks, old.steps)
    unsafe = set() if same_names else _sized_by_names(model) - axes.keys()
    for name, weight in model.named_parameters():
        if name in unsafe or (source := before.get(name)) is None:
            continue
        axis, parts = axes.get(name, (0, ()))
        weight, source = torch.atleast_1d(weight, source)
        # An axis without names is matched by position, and so only at the same length.
        labels = (
            _labels(m, parts) or [*range(w.shape[axis])]
            for m, w in ((model, weight), (earlier, source))
        )
        ours, theirs = labels
        target, source = weight.movedim(axis, 0), source.movedim(axis, 0)
        if target.shape[1:] == source.shape[1:] and (parts or ours == theirs):
            rows = {label: row for row, label in enumerate(theirs)}
            shared = [row for row, label in enumerate(ours) if label in rows]
            target[shared] = source[[rows[ours[row]] for row in shared]]
            kept += target[shared].numel()
    pairs = ((new.steps, old.steps), (new.tasks, old.tasks))
    added, dropped = [_only_in(a, b) for a, b in pairs], [_only_in(b, a) for a, b in pairs]
    return Inheritance(kept, sum(w.numel() for w in model.parameters()) - kept, *added, *dropped)


def _only_in(names: Sequence[str], others: Sequence[str]) -> list[str]:
    keys = set(map(name_key, others))
    return [name for name in names if name_key(name) not in keys]


def _labels(model: PlannerModel, parts: Sequence[str]) -> list[object]:
    """A label for each entry of an axis. A name that a benchmark repeats is told by its count."""
    problem, labels = model.problem, list[object]()
    names = {"tasks": problem.tasks, "steps": problem.steps}
    for part in parts:
        counts: dict[object, int] = {}
        for name in map(name_key, names[part]) if part in names else range(problem.observation_dim):
            counts[name] = counts.get(name, 0) + 1
            labels.append((part, name, counts[name]))
    return labels


def _sized_by_names(model: PlannerModel) -> set[str]:
    """The weights whose shape follows the number of steps or tasks."""
    problem = model.problem
    larger = dataclasses.replace(
        problem,
        tasks=(*problem.tasks, ""),
        steps=(*problem.steps, ""),
        task_mask=(*problem.task_mask, ()),
    )
    shapes = {name: w.shape for name, w in model_outline(model.config, larger).named_parameters()}
    return {name for name, weight in model.named_parameters() if shapes.get(name) != weight.shape}
