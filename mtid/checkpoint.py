"""The checkpoint file. docs/formats.md describes its keys."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mtid.guide.model import Guide
from mtid.models.base import PlannerModel
from mtid.models.build import model_from_weights
from mtid.models.registry import read_config
from mtid.problem import Problem
from mtid.torch_files import read_torch_file, write_torch_file
from mtid_runtime.bundle.follower import FollowerSpec, restore_follower
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.bundle.migrations import migrate_guide
from mtid_runtime.core.atomic import check_output, starts_with
from mtid_runtime.core.progress import log
from mtid_runtime.core.records import from_plain
from mtid_runtime.errors import CheckpointError, InputError

FORMAT = "mtid-checkpoint"
FORMAT_VERSION = 3
STORED_QUERIES = 64


@dataclass(frozen=True)
class Checkpoint:
    model: PlannerModel
    queries: Tensor  # (queries, 2, O): unscaled training starts and goals; none if imported
    training: dict[str, Any] | None = None  # only in the resume file
    validation: Tensor | None = None  # like `queries`, from the validation videos if there were any
    run: str | None = None  # the same in all that one training run writes, however it is resumed


def check_checkpoint_output(path: Path) -> None:
    for written in (path, previous_path(path)) if path.is_file() else (path,):
        check_output(written, starts_with(FORMAT.encode(), within=1024), "a checkpoint")


def previous_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.previous")


def save_checkpoint(checkpoint: Checkpoint, path: str | Path, *, keep: bool = True) -> None:
    """With `keep`, a checkpoint that is at `path` becomes `X.pt.previous`."""
    check_checkpoint_output(path := Path(path))
    model, guide = checkpoint.model, checkpoint.model.guide
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(model.config),
        "problem": dataclasses.asdict(model.problem),
        "queries": checkpoint.queries,
        "weights": {name: tensor.cpu() for name, tensor in model.state_dict().items()},
        "trained_on": model.trained_on,
        "sketches": {key: torch.from_numpy(rows) for key, rows in model.sketches.items()},
        "guide": guide and _guide_content(guide),
    }
    if checkpoint.training is not None:
        content["training"] = checkpoint.training
    if checkpoint.validation is not None:
        content["validation"] = checkpoint.validation
    if checkpoint.run is not None:
        content["run"] = checkpoint.run
    previous = previous_path(path) if keep and path.exists() else None
    write_torch_file(content, path, previous)
    if previous:
        log.info("What was in %s is kept as %s.", path, previous)


def load_checkpoint(path: str | Path) -> Checkpoint:
    content = read_torch_file(Path(path))
    if content.get("format") != FORMAT:
        raise CheckpointError(
            f"{path} is not an MTID checkpoint. Make one with `mtid train`, or convert the "
            "authors' files with `mtid import`."
        )
    if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {version!r}, and this release reads versions "
            f"up to {FORMAT_VERSION}. Upgrade MTID to open a newer one."
        )
    try:
        config = read_config(content["config"])
        problem = from_plain(Problem, content["problem"], "problem")
        model = model_from_weights(config, problem, content["weights"]).float()
        guide, videos = content.get("guide"), content.get("trained_on")  # neither is in format 1
        if guide is not None:
            guide = _read_guide(guide, content["format_version"])
        sketches = {key: rows.float().numpy() for key, rows in content.get("sketches", {}).items()}
        model.attach(guide, videos and tuple(videos), sketches)
        queries = content["queries"].float().reshape(-1, 2, problem.observation_dim)
        if (validation := content.get("validation")) is not None:
            validation = validation.float().reshape(-1, 2, problem.observation_dim)
    except InputError as error:
        raise CheckpointError(f"{path}: {error} Register its planner kind first.") from None
    except (KeyError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{path} was altered and no longer fits together: {error}") from None
    return Checkpoint(model, queries, content.get("training"), validation, content.get("run"))


def load_model(path: str | Path, device: str | torch.device = "cpu") -> PlannerModel:
    """The model of a checkpoint, ready to plan."""
    return load_checkpoint(path).model.to(device)


def _guide_content(guide: Guide) -> dict[str, Any]:
    content = {"knowledge": dataclasses.asdict(guide.knowledge), "weights": guide.state_dict()}
    if guide.stored_follower is not None:
        spec, looks = guide.stored_follower
        content["follower"] = dataclasses.asdict(spec)
        content["looks"] = {name: torch.tensor(array) for name, array in looks._asdict().items()}
    return content


def _read_guide(content: dict[str, Any], version: int) -> Guide:
    knowledge = from_plain(Knowledge, migrate_guide(content["knowledge"], version))
    guide = Guide.restore(knowledge, content["weights"])
    if "follower" in content:
        spec = from_plain(FollowerSpec, content["follower"], "follower")
        looks = {name: tensor.numpy() for name, tensor in content["looks"].items()}
        guide.stored_follower = restore_follower(spec, looks, knowledge, guide.observation_dim)
    return guide
