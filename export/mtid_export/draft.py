"""A bundle under construction: graphs are written in each precision, verified, and then listed."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from mtid.models.base import DDIM_STEPS, PlannerModel
from mtid_export.encoder import ExportedEncoder
from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graph import Graph, Values
from mtid_export.precision.lowering import Kept, attempts, fused_twin, lower, scopes_in
from mtid_export.queries import Queries
from mtid_export.runs import real_inputs
from mtid_export.verification import Reference, checking_backend, compare, describe
from mtid_runtime.backends.onnx_runtime import OnnxRuntimeBackend, cpu_paths
from mtid_runtime.backends.program import computed_in
from mtid_runtime.bundle import FOLLOWER, SELFTEST, Bundle, write_manifest
from mtid_runtime.bundle.manifest import (
    GraphFile,
    GraphName,
    GraphSpec,
    Manifest,
    Source,
    StoredFile,
    Verification,
)
from mtid_runtime.core.agreement import MIN_ENCODER_COSINE, lowest_cosine
from mtid_runtime.core.arrays import Array, Floats
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.precisions import FUSED_ONNXRUNTIME, INTEGER, Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import ExportError


class Draft:
    """Its manifest's dictionaries fill up as precisions are written and verified."""

    def __init__(
        self,
        folder: Path,
        model: PlannerModel,
        graphs: Mapping[GraphName, Graph],
        source: Source,
        encoder: ExportedEncoder | None = None,
        ddim_steps: int = DDIM_STEPS,
    ) -> None:
        self.folder, self.model, self.graphs, self.encoder = folder, model, dict(graphs), encoder
        self._feeds: dict[GraphName, list[Values]] = {}
        self._follower = model.guide.stored_follower if model.guide else None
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
            schedule=model.schedule(ddim_steps),
            encoder=problem.encoder if encoder else None,
            graphs={name: GraphSpec(g.inputs, g.outputs, {}) for name, g in self.graphs.items()},
            source=source,
            verification={},
            step_search=None,
            files={},
            guide=model.guide.knowledge if model.guide else None,
            follower=self._follower.spec if self._follower else None,
        )

    @property
    def bundle(self) -> Bundle:
        """As far as it has been written."""
        return Bundle(self.folder, self.manifest)

    def set_steps(self, ddim_steps: int) -> None:
        self.manifest = dataclasses.replace(self.manifest, schedule=self.model.schedule(ddim_steps))

    def calibrate(self, start: Floats, goal: Floats) -> None:
        """Note what the products are given, for INT4. Give none of the queries that judge it."""
        self._feeds = real_inputs(self.graphs, self.manifest, start, goal)

    def write(self, precision: Precision, kept: Kept) -> None:
        for name, graph in self.graphs.items():
            files, own = self.manifest.graphs[name].files, computed_in(name, precision)
            if own != precision and own in files:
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

    def add(
        self,
        precision: Precision,
        queries: Queries,
        reference: Reference,
        min_agreement: float,
        kept: Kept | None = None,
    ) -> Verification:
        """Write and verify a precision. Without `kept`, more of it stays wider until it passes."""
        for attempt in attempts(precision, self.scopes) if kept is None else [kept]:
            log.info("Writing and verifying the %s graphs.", precision)
            self.write(precision, attempt)
            found = self._verify(precision, queries, reference, min_agreement)
            result = dataclasses.replace(
                found, kept_in_fp32=attempt.fp32, kept_in_int8=attempt.int8
            )
            if result.passed:
                self.manifest.verification[precision] = result
                break
            log.info("Missed: %s", describe(precision, result))
        return result

    def require(
        self, precision: Precision, queries: Queries, reference: Reference, min_agreement: float
    ) -> None:
        """`add`, where a miss ends the export."""
        if (result := self.add(precision, queries, reference, min_agreement)).passed:
            return
        fix = (
            "The model amplifies rounding errors, or branches on its data, which a trace misses."
            if precision == "fp32"
            else "Export with --precision fp32, or accept a lower --min-agreement."
        )
        raise ExportError(
            f"Verification failed, so no bundle was written. {describe(precision, result)}. {fix}"
        )

    def finish(
        self, precisions: Collection[Precision], selftest: Mapping[str, Array], **records: Any
    ) -> Manifest:
        """Keep `precisions` alone, and write the self-test and the manifest, with `records`."""
        if "fp32" not in precisions:
            self._remove_fp32()
        answers = {**selftest, **({"features": self.encoder.features} if self.encoder else {})}
        np.savez(self.folder / SELFTEST, **cast(dict[str, Any], answers))
        if self._follower is not None:
            np.savez(self.folder / FOLLOWER, **self._follower.looks._asdict())
        paths = sorted(self.folder.iterdir())
        files = {path.name: StoredFile(path.stat().st_size, sha256_of(path)) for path in paths}
        manifest = dataclasses.replace(self.manifest, files=files, **records)
        write_manifest(self.folder, manifest)
        return manifest

    def _remove_fp32(self) -> None:
        self.manifest.verification.pop("fp32", None)
        for graph in self.manifest.graphs.values():
            dropped = graph.files.pop("fp32")
            for path in dropped.paths if dropped not in graph.files.values() else ():
                for unused in self.folder.glob(f"{path}*"):
                    unused.unlink()

    def _verify(
        self, precision: Precision, queries: Queries, reference: Reference, min_agreement: float
    ) -> Verification:
        bundle = self.bundle
        if cpu_paths(bundle, precision) != (standard := bundle.graph_paths(precision)):
            with OnnxRuntimeBackend(self.manifest, standard, precision) as portable:
                result = compare(portable, queries, reference, min_agreement)
            if not result.passed:
                return result
        with checking_backend(bundle, precision) as backend:
            result = compare(backend, queries, reference, min_agreement)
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
