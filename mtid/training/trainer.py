"""Train a planner, one stage after another."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mtid.checkpoint import STORED_QUERIES, Checkpoint, load_model
from mtid.config import Config
from mtid.data.catalog import Catalog
from mtid.data.dataset import Dataset, load_dataset
from mtid.data.layouts import DataSource, read_catalog
from mtid.evaluation.metrics import score
from mtid.guide.fitting import fit_guide
from mtid.models.base import Batch, PlannerModel
from mtid.models.build import build_model, model_from_weights
from mtid.models.kind import PresetName
from mtid.models.registry import default_config, own_keys, preset_config
from mtid.problem import Problem
from mtid.tasks.giving import given_graphs, warn_of_contradictions
from mtid.training.batches import Batches, shifted_windows
from mtid.training.fine_tuning import Inheritance, inherit, shortened, videos_seen
from mtid.training.processes import Process, join_job
from mtid.training.run_files import RunFiles
from mtid.training.stage import Stage, compute_dtype, learning_rate
from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.arrays import Array
from mtid_runtime.core.atomic import sole_writer
from mtid_runtime.core.limits import MIN_HORIZON, check_horizon, check_range, check_seed
from mtid_runtime.core.progress import log, progress
from mtid_runtime.errors import DataError, InputError, TrainingError

_LOG_EVERY = 10
_VALIDATIONS, _VALIDATION_WINDOWS = 10, 512
_DIVERGED = 1e4  # times the stage's first loss


@dataclass(frozen=True)
class TrainingSummary:
    checkpoint: str
    metrics_log: str
    model: str
    device: str
    parameters: int
    windows: int
    updates: dict[str, int]
    loss: dict[str, float]
    validation_sr: float | None = None
    inherited: Inheritance | None = None


def train(
    data: DataSource,
    horizon: int | None,
    out: str | Path,
    *,
    model: str | None = None,
    preset: PresetName | None = None,
    settings: Mapping[str, object] | None = None,
    train_steps: int | None = None,
    seed: int = 0,
    resume: bool = False,
    device: str = "auto",
    init: str | Path | None = None,
    tasks: str | Path | None = None,
) -> TrainingSummary:
    """Fit a guide and train a planner on the training split of `data`, and write `out`.

    `model` and `horizon` default to those of the checkpoint `init`, else to MTID and 3.
    `train_steps` stops each stage early without changing its schedule, so a capped run can be
    resumed with a higher cap. Under `torchrun`, every process makes this same call.

    Task graphs come from the file `tasks`, else from the dataset's `tasks.csv`. With neither, those
    that were given to the resumed run, or to `init`, are kept.
    """
    check_seed(seed)
    cap = 10**9 if train_steps is None else check_range("train_steps", train_steps, 1, 10**9)
    earlier, settings = None if init is None else load_model(init), settings or {}
    if horizon is None:
        horizon = earlier.problem.horizon if earlier else MIN_HORIZON
    check_horizon(horizon)
    config, catalog = _configure(data, model, preset, settings, earlier)
    files = RunFiles(Path(out))
    with join_job(device) as process, sole_writer(Path(out)) if process.leads else nullcontext():
        if state := files.saved_state(resume):
            config = _as_begun(config, settings, state["identity"])
        last = load_model(files.resume).guide if state else earlier.guide if earlier else None
        given = given_graphs(tasks, catalog.root, catalog, last.knowledge if last else None)
        dataset = load_dataset(catalog, horizon, config.data, ["train", "val"])
        _check_validation(dataset, earlier)
        run = _Run(config, dataset, seed, process, files, earlier, settings, given)
        run.restore(state)
        for stage in run.stages:
            run.fit(stage, min(cap, stage.config.steps))
        return run.finish()


def _configure(
    data: DataSource,
    model: str | None,
    preset: PresetName | None,
    settings: Mapping[str, object],
    earlier: PlannerModel | None,
) -> tuple[Config, Catalog]:
    if earlier and (preset or model not in (None, earlier.config.model)):
        raise InputError(
            f"--init inherits its model ({earlier.config.model}) and settings. Leave out --model "
            "and --preset; --set changes single settings."
        )
    config = (earlier.config if earlier else default_config(model or "mtid")).updated(settings)
    if unused := [key for key in settings if key not in own_keys(config.model)]:
        log.info(
            "These settings have no effect on --model %s: %s.", config.model, ", ".join(unused)
        )
    catalog = read_catalog(data, config.data)
    catalog.check_trainable()
    if earlier is None:
        config = preset_config(config.model, preset, catalog.kind, len(catalog.steps), settings)
    return config, catalog


def _as_begun(config: Config, settings: Mapping[str, object], identity: dict[str, Any]) -> Config:
    """A run keeps its window. Settings newer than it keep their defaults, whatever the preset."""
    defaults = default_config(config.model).settings()
    newer = {key: defaults[key] for key in _identifying(config) if key not in identity}
    identity.update(newer)
    kept = newer | {"data.window": identity["data.window"]}
    return config.updated({key: value for key, value in kept.items() if key not in settings})


def _identifying(config: Config) -> list[str]:
    return [key for key in own_keys(config.model) if not key.startswith(("run.", "guide."))]


def _check_validation(dataset: Dataset, earlier: PlannerModel | None) -> None:
    """Refuse validation videos that the model is or was trained on."""
    if not (videos := dataset.usable["val"]):
        return
    if copies := dataset.describe_copies_across("val"):
        raise DataError(copies)
    if earlier and (
        seen := dataset.knowing(earlier.sketches).videos_among("val", earlier.trained_on or ())
    ):
        raise DataError(
            f"The model of --init was trained on {len(seen)} of the {len(videos)} validation "
            f"videos, such as {seen[0]}, so their SR would be too high. Give them the split train, "
            "and validate on other videos."
        )


class _Run:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        seed: int,
        process: Process,
        files: RunFiles,
        earlier: PlannerModel | None,
        settings: Mapping[str, object],
        given: Mapping[int, TaskGraph],
    ) -> None:
        self.process, self.files, self.windows = process, files, dataset.require("train")
        self.validation = dataset.windows["val"].spread(_VALIDATION_WINDOWS)
        torch.manual_seed(seed)
        self.model = model = build_model(config, Problem.of(dataset))
        if config.data.standardise and model.objectives():
            model.scaler.fit(self.windows)
        self.inherited = inherit(model, earlier) if earlier else None
        if self.inherited and process.leads:
            log.info("%s", self.inherited)
        # The guide comes first, so that nothing can fail after hours of training.
        guide = fit_guide(dataset, config.guide, seed, None, given) if process.leads else None
        if guide and given:
            warn_of_contradictions(guide.knowledge)
        model.to(process.device).attach(guide, *videos_seen(dataset, earlier))
        dtype, self.stages = compute_dtype(config.run.precision, process.device), []
        for objective in model.objectives():
            stage = getattr(config, objective.section)
            if earlier:
                stage = shortened(stage, objective.section, settings)
            self.stages.append(Stage(objective, stage, process, dtype))
        shifted = shifted_windows(dataset, model.problem.horizon, config.data.shift)
        self.batches = Batches([self.windows, *shifted], model, process, seed)
        self.metrics: list[dict[str, Any]] = []
        self.identity = {
            "model": config.model,
            "horizon": model.problem.horizon,
            "seed": seed,
            **{key: config.settings()[key] for key in _identifying(config)},
            **{f"{s.section}.{k}": v for s in self.stages for k, v in vars(s.config).items()},
            "training data": _fingerprint(vars(self.windows)[name] for name in Batch._fields),
            "--init": earlier and _fingerprint(w.numpy() for w in earlier.state_dict().values()),
        }

    def restore(self, state: dict[str, Any] | None) -> None:
        self.files.name_run(self.identity)
        if state:
            self.files.check_same_run(state, self.identity)
            self.metrics = state["metrics"]
            for stage in self.stages:
                stage.restore(state["stages"][stage.name])
                log.info("Resuming the %s after update %d.", stage.name, stage.updates)
        done = sum(stage.updates for stage in self.stages)
        if self.process.mean(torch.tensor(done)) != done:
            raise TrainingError(f"{self.files.resume} must be on storage that all machines share.")

    def fit(self, stage: Stage, updates: int) -> None:
        first_loss = next((m["loss"] for m in self.metrics if m["stage"] == stage.name), math.inf)
        with progress(f"Training the {stage.name}", updates, stage.updates) as advance:
            while stage.updates < updates:
                loss = stage.update(self.batches)
                first_loss = loss if stage.updates == 1 and math.isinf(first_loss) else first_loss
                if not math.isfinite(loss) or loss > _DIVERGED * max(first_loss, 1):
                    raise self._diverged(stage, f"its loss is {loss:.3g}")
                last = stage.updates == updates
                validate = last or stage.updates % max(1, stage.config.steps // _VALIDATIONS) == 0
                validate &= stage is self.stages[-1] and len(self.validation) > 0
                if last or validate or stage.updates == 1 or stage.updates % _LOG_EVERY == 0:
                    rate = learning_rate(stage.config, stage.updates - 1)
                    row = {"stage": stage.name, "update": stage.updates, "loss": loss}
                    self.metrics.append({**row, "learning_rate": rate})
                if validate and self.process.leads:
                    sr = self.metrics[-1]["validation_sr"] = self._validation_sr()
                    log.info("Update %d: SR %.1f on the validation videos.", stage.updates, sr)
                if last or stage.updates % self.model.config.run.save_every == 0:
                    self._save_progress(stage)
                if self.process.leads:
                    advance(note=f"loss {loss:.3f}")

    def finish(self) -> TrainingSummary:
        if self.process.leads:
            self.files.finish(self._checkpoint())
        return TrainingSummary(
            checkpoint=str(self.files.checkpoint),
            metrics_log=str(self.files.metrics),
            model=self.model.config.model,
            device=str(self.process.device),
            parameters=sum(parameter.numel() for parameter in self.model.parameters()),
            windows=len(self.windows),
            updates={stage.name: stage.updates for stage in self.stages},
            loss={row["stage"]: row["loss"] for row in self.metrics},
            validation_sr=self._validation_sr()
            if len(self.validation) and self.process.leads
            else None,
            inherited=self.inherited,
        )

    def _validation_sr(self) -> float:
        windows, model = self.validation, self._checkpoint().model.to(self.process.device)
        return score(model.plan(windows.start, windows.goal).steps.cpu().numpy(), windows.steps).sr

    def _save_progress(self, current: Stage) -> None:
        if not all(parameter.isfinite().all() for parameter in current.network.parameters()):
            raise self._diverged(current, "its weights are not finite")
        if self.process.leads:
            stages = {stage.name: stage.state() for stage in self.stages}
            state = {"identity": self.identity, "stages": stages, "metrics": self.metrics}
            self.files.save_progress(self._checkpoint(state), self.metrics)

    def _checkpoint(self, training: dict[str, Any] | None = None) -> Checkpoint:
        weights = self.model.state_dict()
        prefixes = {child: f"{name}." for name, child in self.model.named_children()}
        for stage in self.stages:
            weights.update(stage.planning_network().state_dict(prefix=prefixes[stage.network]))
        queries, validation = (
            torch.from_numpy(np.stack([sample.start, sample.goal], axis=1))
            for sample in (self.windows.spread(STORED_QUERIES), self.validation)
        )
        model = model_from_weights(self.model.config, self.model.problem, weights)
        model.attach(self.model.guide, self.model.trained_on, self.model.sketches)
        return Checkpoint(model, queries, training, validation if len(validation) else None)

    def _diverged(self, stage: Stage, symptom: str) -> TrainingError:
        kept = [str(path) for path in (self.files.checkpoint, self.files.resume) if path.exists()]
        return TrainingError(
            f"The {stage.name} diverged near update {stage.updates}: {symptom}. "
            + (f"The last good checkpoint is kept: {' and '.join(kept)}. " if kept else "")
            + f"Lower {stage.section}.learning_rate"
            + ("." if self.model.config.data.standardise else ", or set data.standardise=true.")
        )


def _fingerprint(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
