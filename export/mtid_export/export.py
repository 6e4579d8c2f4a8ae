"""Export a checkpoint as a bundle, which appears only once every precision has been verified."""

import dataclasses
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from mtid.checkpoint import STORED_QUERIES, Checkpoint, load_checkpoint
from mtid.models.base import DDIM_STEPS, PlannerModel
from mtid_export.destination import check_bundle_output
from mtid_export.encoder import ExportedEncoder, export_encoder
from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graph import Values
from mtid_export.precision.calibration import real_inputs
from mtid_export.precision.lowering import Kept, attempts, fused_twin, lower, scopes_in
from mtid_export.queries import Queries, queries_like_unseen
from mtid_export.speed import say_if_slower
from mtid_export.step_search import search_steps
from mtid_export.tracing import model_graphs
from mtid_export.verification import (
    Reference,
    checking_backend,
    compare,
    describe,
    reference_answers,
    stored_answers,
)
from mtid_runtime.backends.onnx_runtime import OnnxRuntimeBackend, cpu_paths
from mtid_runtime.backends.program import computed_in
from mtid_runtime.bundle import SELFTEST, Bundle, write_manifest
from mtid_runtime.bundle.manifest import (
    GraphFile,
    GraphName,
    GraphSpec,
    Manifest,
    Source,
    StepSearch,
    StoredFile,
    Verification,
)
from mtid_runtime.core.agreement import MIN_ENCODER_COSINE, lowest_cosine
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.atomic import publish, sole_writer
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.precisions import FUSED_ONNXRUNTIME, INTEGER, TABLE, Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import ExportError, InputError

DEFAULT_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")
_AUTO_AGREEMENT = 99.0


def export_bundle(
    checkpoint: str | Path,
    out: str | Path | None = None,
    *,
    precisions: Sequence[Precision] = DEFAULT_PRECISIONS,
    data: str | Path | None = None,
    ddim_steps: int | Literal["auto"] = DDIM_STEPS,
    min_agreement: float | None = None,
    encoder: str | None = None,
) -> Bundle:
    """Write `out`, by default the checkpoint's name with `.bundle`. It builds no engines."""
    if not precisions or not set(precisions) <= set(TABLE):
        raise InputError(f"precisions must be a list from {', '.join(TABLE)}, not {precisions!r}.")
    if min_agreement is not None and not 0 <= min_agreement <= 100:
        raise InputError(f"--min-agreement must be from 0 to 100 percent, not {min_agreement}.")
    loaded, path = load_checkpoint(checkpoint), Path(checkpoint)
    out = path.with_suffix(".bundle") if out is None else Path(out)
    check_bundle_output(out)
    if encoder is not None and loaded.model.problem.encoder is None:
        raise InputError(f"--encoder does not apply: {path} was not trained on `mtid features`.")
    with sole_writer(out):
        return _export(loaded, path, out, precisions, data, ddim_steps, min_agreement, encoder)


def _export(
    loaded: Checkpoint,
    path: Path,
    out: Path,
    precisions: Sequence[Precision],
    data: str | Path | None,
    ddim_steps: int | Literal["auto"],
    min_agreement: float | None,
    encoder: str | None,
) -> Bundle:
    model, spec = loaded.model, loaded.model.problem.encoder
    exported_encoder = export_encoder(spec, encoder) if spec else None
    queries, counts = queries_like_unseen(loaded, data)
    if ddim_steps == "auto" and counts.random:
        raise InputError(
            "--ddim-steps auto needs real queries, and this checkpoint stores none. Add --data."
        )

    source = Source(path.name, sha256_of(path), version("mtid"))
    with publish(out) as folder:
        folder.mkdir()
        draft, search = _Draft(folder, model, queries, exported_encoder, source), None
        if ddim_steps == "auto":
            search = draft.search_steps(_AUTO_AGREEMENT if min_agreement is None else min_agreement)
            ddim_steps = len(search.agreement)
        draft.set_steps(ddim_steps)
        if "int4" in precisions:
            draft.calibrate(loaded.queries.numpy())
        for precision in dict.fromkeys(["fp32", *precisions]):
            default = TABLE[precision].min_agreement
            draft.add(precision, default if min_agreement is None else min_agreement)
        draft.keep_only(precisions)
        manifest = dataclasses.replace(
            draft.manifest, step_search=search, judged_on=counts, files=draft.files()
        )
        write_manifest(folder, manifest)
        check_bundle_output(out)  # minutes may have passed
    return Bundle(out, manifest)


class _Draft:
    """A bundle under construction. Its manifest's dictionaries fill up as precisions are added."""

    reference: Reference  # from `set_steps`

    def __init__(
        self,
        folder: Path,
        model: PlannerModel,
        queries: Queries,
        encoder: ExportedEncoder | None,
        source: Source,
    ) -> None:
        self.folder, self.model, self.queries, self.encoder = folder, model, queries, encoder
        self.graphs = model_graphs(model)
        self._feeds: dict[GraphName, list[Values]] = {}
        if encoder is not None:
            self.graphs["encoder"] = encoder.graph
        problem, present = model.problem, scopes_in(self.graphs.values())
        self.scopes = [scope for scope in model.scopes() if scope in present - {KEEP_FP32}]
        self.manifest = Manifest(
            model=model.config.model,
            horizon=problem.horizon,
            observation_dim=problem.observation_dim,
            window=model.config.data.window,
            feature_rms=problem.feature_rms,
            tasks=model.tasks,
            steps=problem.steps,
            task_mask=problem.task_mask if model.tasks else (),
            schedule=model.schedule(DDIM_STEPS),
            encoder=problem.encoder,
            graphs={name: GraphSpec(g.inputs, g.outputs, {}) for name, g in self.graphs.items()},
            source=source,
            verification={},
            step_search=None,
            files={},
            guide=model.guide.knowledge if model.guide else None,
        )

    def search_steps(self, min_agreement: float) -> StepSearch:
        self._write("fp32", Kept())
        bundle = Bundle(self.folder, self.manifest)
        return search_steps(bundle, self.model, self.queries, min_agreement)

    def set_steps(self, ddim_steps: int) -> None:
        self.manifest = dataclasses.replace(self.manifest, schedule=self.model.schedule(ddim_steps))
        self.reference = reference_answers(self.model, self.queries, ddim_steps)

    def calibrate(self, training: Floats) -> None:
        """On training queries, (n, 2, O), so that the queries that judge it are new to it."""
        ends = training.swapaxes(0, 1) if len(training) else (self.queries.start, self.queries.goal)
        start, goal = (np.ascontiguousarray(end[:STORED_QUERIES]) for end in ends)
        self._feeds = real_inputs(self.graphs, self.manifest, start, goal)

    def add(self, precision: Precision, min_agreement: float) -> None:
        """Write and verify a precision, keeping more of it wider until it passes."""
        for kept in attempts(precision, self.scopes):
            log.info("Writing and verifying the %s graphs.", precision)
            self._write(precision, kept)
            result = self._verify(precision, min_agreement)
            result = dataclasses.replace(result, kept_in_fp32=kept.fp32, kept_in_int8=kept.int8)
            if result.passed:
                self.manifest.verification[precision] = result
                say_if_slower(Bundle(self.folder, self.manifest), precision, self.queries)
                return
            log.info("Missed: %s", describe(precision, result))
        fix = (
            "The model amplifies rounding errors, or branches on its data, which a trace misses."
            if precision == "fp32"
            else "Export with --precision fp32, or accept a lower --min-agreement."
        )
        raise ExportError(
            f"Verification failed, so no bundle was written. {describe(precision, result)}. {fix}"
        )

    def keep_only(self, precisions: Sequence[Precision]) -> None:
        """FP32 is always verified, since a wrong graph could pass on plan agreement alone."""
        if "fp32" in precisions:
            return
        del self.manifest.verification["fp32"]
        for graph in self.manifest.graphs.values():
            dropped = graph.files.pop("fp32")
            for path in dropped.paths if dropped not in graph.files.values() else ():
                for unused in self.folder.glob(f"{path}*"):
                    unused.unlink()

    def files(self) -> dict[str, StoredFile]:
        paths = sorted(self.folder.iterdir())
        return {path.name: StoredFile(path.stat().st_size, sha256_of(path)) for path in paths}

    def _write(self, precision: Precision, kept: Kept) -> None:
        for name, graph in self.graphs.items():
            files, own = self.manifest.graphs[name].files, computed_in(name, precision)
            if own != precision:
                files[precision] = files[own]
                continue
            lowered = lower(graph, own, kept, self._feeds.get(name, ()))
            file = GraphFile(f"{name}.{own}.onnx", lowered.weight_bytes())
            lowered.save(self.folder / file.path)
            if own == "fp32" and name in self.manifest.pipeline and (twin := fused_twin(lowered)):
                file = dataclasses.replace(file, cpu_path=f"{name}.{own}.cpu.onnx")
                twin.save(self.folder / file.paths[1])
            if file.cpu_path or own in INTEGER:
                file = dataclasses.replace(file, least_onnxruntime=FUSED_ONNXRUNTIME)
            files[precision] = file

    def _verify(self, precision: Precision, min_agreement: float) -> Verification:
        bundle = Bundle(self.folder, self.manifest)
        if cpu_paths(bundle, precision) != (standard := bundle.graph_paths(precision)):
            with OnnxRuntimeBackend(self.manifest, standard, precision) as portable:
                result = compare(portable, self.queries, self.reference, min_agreement)
            if not result.passed:
                return result
        with checking_backend(bundle, precision) as backend:
            result = compare(backend, self.queries, self.reference, min_agreement)
            if precision == "fp32":
                answers = stored_answers(backend, self.queries, self.reference)
                answers |= {"features": self.encoder.features} if self.encoder else {}
                np.savez(self.folder / SELFTEST, **cast(dict[str, Any], answers))
            if self.encoder is None:
                return result
            cosine = lowest_cosine(self.encoder.features, backend.encode(self.encoder.pixels))
        if cosine < MIN_ENCODER_COSINE:
            raise ExportError(
                f"Verification failed, so no bundle was written. In {precision}, the encoder's "
                f"features have a cosine of {cosine:.4f} with the original's, and need "
                f"{MIN_ENCODER_COSINE}. Try --precision fp32."
            )
        return dataclasses.replace(result, encoder_cosine=cosine)
