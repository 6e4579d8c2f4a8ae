"""Check a bundle against its checkpoint, and score it on a test split."""

import dataclasses
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mtid.checkpoint import Checkpoint, load_checkpoint
from mtid.data.layouts import DataSource
from mtid.data.windows import Windows
from mtid.evaluation.matching import check_unseen, load_for_model
from mtid.evaluation.metrics import score
from mtid_export.queries import Queries, queries_for_search, queries_like_unseen
from mtid_export.verification import checking_backend, compare, least_explained, reference_answers
from mtid_runtime.backends.base import Backend
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.backends.tensorrt import why_unavailable
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import Verification
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.precisions import Precision
from mtid_runtime.errors import InputError, MtidWarning
from mtid_runtime.planner import Planner


@dataclass(frozen=True)
class Parity:
    backend: str
    precision: Precision
    result: Verification
    scores: dict[str, Any] | None  # the bundle's on the test split, with the keys of `mtid eval`

    def to_json(self) -> dict[str, Any]:
        used = {"backend": self.backend, "precision": self.precision}
        return dataclasses.asdict(self.result) | used | (self.scores or {})


def matching_checkpoint(bundle: Bundle, path: str | Path) -> Checkpoint:
    checkpoint, manifest = load_checkpoint(path), bundle.manifest
    problem = checkpoint.model.problem
    ours = (problem.horizon, problem.observation_dim, problem.steps, checkpoint.model.tasks)
    if ours != (manifest.horizon, manifest.observation_dim, manifest.steps, manifest.tasks):
        raise InputError(
            f"{path} has other sizes or names than {bundle.root}, which was exported from "
            f"{manifest.source.checkpoint}. Give that checkpoint."
        )
    if sha256_of(Path(path)) != manifest.source.sha256:
        warnings.warn(f"{bundle.root} was not exported from this {path}.", MtidWarning, 2)
    return checkpoint


def check_parity(
    bundle: Bundle,
    checkpoint: str | Path,
    *,
    data: DataSource | None = None,
    backend: str = "auto",
    precision: str | None = None,
    seed: int = 0,
    allow_trained_videos: bool = False,
) -> Parity:
    """Plan the test split of `data`, else export's own queries, both ways with shared noise."""
    loaded, manifest = matching_checkpoint(bundle, checkpoint), bundle.manifest
    model, fast, test = loaded.model, manifest.fast, None
    if data is None:
        queries = queries_for_search(loaded).judge if fast else queries_like_unseen(loaded)[0]
    else:
        dataset = load_for_model(data, model.problem, model.config.data, ["test"])
        test = dataset.require("test")
        check_unseen(model, dataset, checkpoint, allow_trained_videos)
        queries = Queries.with_noise(test.start, test.goal, model)
    with _open(bundle, backend, precision) as opened:
        reference = reference_answers(model, queries, manifest.untouched_steps)
        at_export = manifest.verification[opened.precision]
        least = at_export.min_agreement
        if fast:  # it spends its budget, so other queries may fall a little short by chance
            reference = dataclasses.replace(reference, by_plans=True)
            least = least_explained(fast.min_agreement, len(queries.start))
        result = dataclasses.replace(
            compare(opened, queries, reference, least),
            kept_in_fp32=at_export.kept_in_fp32,
            kept_in_int8=at_export.kept_in_int8,
        )
        finite = result.max_abs_error is not None
        scores = _score(Planner(opened), test, seed) if test is not None and finite else None
    return Parity(opened.name, opened.precision, result, scores)


def _open(bundle: Bundle, name: str, precision: str | None) -> Backend:
    on_cpu = name == "onnxruntime" or (name == "auto" and why_unavailable())
    if not (on_cpu and precision == "fp16"):
        backend = open_backend(bundle, name, precision)
        if (backend.name, backend.precision) != ("onnxruntime", "fp16"):
            return backend
        backend.close()
    return checking_backend(bundle, bundle.choose_precision("fp16", ("fp16",)))


def _score(planner: Planner, test: Windows, seed: int) -> dict[str, Any]:
    plans = planner.plan_batch(test.start, test.goal, seed=seed)
    tasks = [plan.task_logits.argmax() for plan in plans if plan.task_logits is not None]
    return vars(score(np.array([plan.step_ids for plan in plans]), test.steps)) | {
        "task_accuracy": 100 * float(np.mean(test.task == tasks)) if tasks else None,
        "windows": len(test),
    }
