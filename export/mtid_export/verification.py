"""Compare a bundle's plans with those of the untouched PyTorch model, given the same noise."""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch

from mtid.models.base import ROWS_PER_PASS, PlannerModel
from mtid_export.precision.half_arithmetic import half_precision_backend
from mtid_export.queries import Queries
from mtid_runtime.backends.base import Answer, Backend
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.backends.selftest import UNTOUCHED_SCORES
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import Verification
from mtid_runtime.core.agreement import FP32_TOLERANCE, margins, plans_agree
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.core.plan import best_steps
from mtid_runtime.core.precisions import Precision
from mtid_runtime.core.progress import progress
from mtid_runtime.errors import MtidWarning
from mtid_runtime.planner import Planner

_STORED_QUERIES = 8
_FALSE_ALARMS = 0.01


@dataclass(frozen=True)
class Reference:
    task_logits: Floats | None  # (queries, C)
    scores: Floats  # (queries, draws, T, A)
    evidence: Floats | None  # (queries, K), the guide's of each start
    by_plans: bool = False  # whether even FP32 is judged by its plans, as a cut graph must be

    def first(self, count: int) -> "Reference":
        parts = (self.task_logits, self.evidence)
        logits, evidence = (None if part is None else part[:count] for part in parts)
        return Reference(logits, self.scores[:count], evidence, self.by_plans)


def reference_answers(model: PlannerModel, queries: Queries, ddim_steps: int) -> Reference:
    logits, scores, (count, draws) = [], [], queries.noise.shape[:2]
    per_pass = max(1, ROWS_PER_PASS // draws)
    with progress("Planning with PyTorch", count) as advance, warnings.catch_warnings():
        warnings.simplefilter("ignore", MtidWarning)  # these are the model's own queries
        for first in range(0, count, per_pass):
            rows = slice(first, first + per_pass)
            inputs = (queries.start[rows], queries.goal[rows], queries.noise[rows])
            out = model.sample(*inputs, samples=draws, ddim_steps=ddim_steps)
            scores.append(out.scores.numpy())
            if out.task_logits is not None:
                logits.append(out.task_logits.numpy())
            advance(len(out.scores))
    evidence = model.guide.evidence(queries.start) if model.guide else None
    return Reference(np.concatenate(logits) if logits else None, np.concatenate(scores), evidence)


def stored_answers(bundle: Bundle, queries: Queries, reference: Reference) -> dict[str, Array]:
    """For the self-test: the most clear-cut plans, so that a change is a fault and not a tie.

    Cut graphs are held to their own answers in FP32, on queries that keep the reference's plan.
    """
    with checking_backend(bundle, "fp32") as backend:
        logits, scores = reference.task_logits, reference.scores[:, 0]
        if reference.by_plans:
            logits, own = answers(backend, queries)
            scores = own[:, 0]
        lead = margins(scores).min(axis=1)
        if logits is not None:
            lead = np.minimum(lead, margins(logits))
        lead = np.where(plans_agree(reference.scores[:, 0], scores), lead, -1)
        rows = np.argsort(-lead, kind="stable")[:_STORED_QUERIES]
        start, goal, noise = queries.start[rows], queries.goal[rows], queries.noise[rows, :1]
        stored = {"start": start, "goal": goal, "noise": noise[:, 0], "scores": scores[rows]}
        if reference.by_plans:
            stored[UNTOUCHED_SCORES] = reference.scores[rows, 0]
        if logits is not None:
            stored["task_logits"] = logits[rows]
        if reference.evidence is not None:
            stored["evidence"] = reference.evidence[rows]
        if backend.program.loop:  # PyTorch has no such value, so it is the verified FP32 graph's
            traces = (backend.trace(*query) for query in zip(start, goal, noise, strict=True))
            stored["condition"] = np.stack([trace["condition"] for trace in traces])
    return stored


def checking_backend(bundle: Bundle, precision: Precision) -> Backend:
    """The CPU back end, with FP16 computed in real half precision."""
    if precision == "fp16":
        return half_precision_backend(bundle)
    return open_backend(bundle, "onnxruntime", precision)


def compare(
    backend: Backend, queries: Queries, reference: Reference, min_agreement: float
) -> Verification:
    """Exact FP32 passes by its largest error; all else by staying finite and keeping the plans."""
    logits, scores = answers(backend, queries)
    error = float(np.abs(scores - reference.scores).max())
    finite = math.isfinite(error) and (logits is None or bool(np.isfinite(logits).all()))
    agreement = 100 * float(plans_agree(reference.scores, scores).mean())
    identical = (best_steps(scores) == best_steps(reference.scores)).all(axis=2)
    by_error = backend.precision == "fp32" and not reference.by_plans
    if by_error:
        passed = error <= FP32_TOLERANCE
        if logits is not None and reference.task_logits is not None:
            passed &= np.allclose(logits, reference.task_logits, FP32_TOLERANCE, FP32_TOLERANCE)
    else:
        passed = agreement >= min_agreement
    guide_error = None
    if backend.manifest.guide and reference.evidence is not None:
        found = backend.apply("guide", queries.start)
        guide_error = float(np.nan_to_num(np.abs(found - reference.evidence).max(), nan=np.inf))
        passed &= guide_error <= FP32_TOLERANCE
    return Verification(
        max_abs_error=error if finite else None,
        plan_agreement=agreement,
        identical_plans=100 * float(identical.mean()),
        queries=len(scores),
        plans=identical.size,
        min_agreement=min_agreement,
        passed=finite and passed,
        computed_on=f"{backend.name}, {backend.device}",
        guide_error=guide_error,
        by_plans=reference.by_plans,
    )


def answers(backend: Backend, queries: Queries) -> Answer:
    if backend.manifest.pipeline:
        return backend.run(queries.start, queries.goal, queries.noise)
    plans = Planner(backend).plan_batch(queries.start, queries.goal)  # a guide alone
    scores = np.array([plan.scores for plan in plans])[:, None]
    logits = np.array([plan.task_logits for plan in plans])
    return Answer(logits, np.broadcast_to(scores, queries.noise.shape))


def least_explained(percent: float, queries: int) -> float:
    """The agreement that so many queries fall below once in a hundred, if `percent` is true."""
    if not 0 < percent < 100:
        return percent
    misses = torch.distributions.Binomial(queries, torch.tensor(1 - percent / 100).double())
    at_most = misses.log_prob(torch.arange(queries + 1.0).double()).exp().cumsum(dim=0)
    return 100 * ((queries - int((at_most < 1 - _FALSE_ALARMS).sum())) / queries)


def describe(precision: Precision, result: Verification) -> str:
    if result.max_abs_error is None:
        return f"{precision}: scores are not finite ({result.computed_on})"
    by_error = precision == "fp32" and not result.by_plans
    error_limit = f" (limit {FP32_TOLERANCE:g})" if by_error else ""
    needed = "" if by_error else f" (needs {result.min_agreement:.4g}%)"
    wider = {"FP32": result.kept_in_fp32, "INT8": result.kept_in_int8}
    kept = "".join(f", with {', '.join(s)} kept in {name}" for name, s in wider.items() if s)
    if (result.guide_error or 0) > FP32_TOLERANCE:
        kept += f"; the guide's evidence is off by {result.guide_error:.1e}"
    return (
        f"{precision}: largest score error {result.max_abs_error:.1e}{error_limit}, same plan on "
        f"{result.plan_agreement:.1f}% of {result.plans} draws{needed}{kept} ({result.computed_on})"
    )
