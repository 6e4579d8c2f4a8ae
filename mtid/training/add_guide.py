"""`mtid guide`: fit a guide for a checkpoint that has none, or replace the one that it has."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from mtid.checkpoint import Checkpoint, check_checkpoint_output, load_checkpoint, save_checkpoint
from mtid.evaluation.matching import load_for_model
from mtid.guide.fitting import fit_guide
from mtid.tasks.giving import given_graphs, warn_of_contradictions
from mtid.training.fine_tuning import videos_seen
from mtid_runtime.core.atomic import sole_writer
from mtid_runtime.core.limits import check_seed
from mtid_runtime.errors import InputError


def add_guide(
    checkpoint: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    tasks: str | Path | None = None,
) -> Checkpoint:
    """Write `out`: the same planner, with a guide fitted to the training split of `data`.

    Task graphs come from the file `tasks`, else from the dataset's `tasks.csv`. With neither, those
    that the checkpoint was given are kept.
    """
    check_seed(seed)
    if fixed := [key for key in settings or {} if not key.startswith("guide.")]:
        raise InputError(f"{fixed[0]} is fixed by training; only guide.* settings can change here.")
    check_checkpoint_output(Path(out))
    with sole_writer(Path(out)):
        loaded = load_checkpoint(checkpoint)
        model, problem = loaded.model, loaded.model.problem
        model.config = model.config.updated(settings or {})
        replaced = model.guide.knowledge if model.guide else None
        given = given_graphs(tasks, Path(data), problem, replaced)
        dataset = load_for_model(data, problem, model.config.data, ["train"])
        dataset.catalog.check_trainable()
        guide = fit_guide(dataset, model.config.guide, seed, (problem.tasks, problem.steps), given)
        if given:
            warn_of_contradictions(guide.knowledge)
        model.attach(guide, *videos_seen(dataset, model))
        save_checkpoint(result := dataclasses.replace(loaded, training=None, run=None), out)
    return result
