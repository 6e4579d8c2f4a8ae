"""Build a bundle's engines, one graph at a time, until each passes the self-test."""

import hashlib
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace

from mtid_export.engines.compiler import Compiler
from mtid_runtime.backends.selftest import SelfTest
from mtid_runtime.backends.tensorrt import (
    RTX_20_GPU,
    EngineStore,
    Platform,
    Recipe,
    TensorRT,
    Trial,
    current_platform,
    load_tensorrt,
    open_gpu,
    try_engines,
    why_unavailable,
)
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import GraphName
from mtid_runtime.core.atomic import check_output, locked, write_bytes
from mtid_runtime.core.limits import check_range
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.precisions import PRECISIONS
from mtid_runtime.core.progress import log, progress
from mtid_runtime.errors import BackendError, EngineError, InputError

MAX_BATCH = 32
WORKSPACE_MIB = 1024  # leaves room for the weights and the system on an 8 GB board
_FEW_SAMPLES = 8


@dataclass(frozen=True)
class BuiltEngine:
    graph: str
    reused: bool
    seconds: float
    fallback: Recipe | None  # what it took, if the usual build failed


@dataclass(frozen=True)
class BuildReport:
    platform: Platform
    precision: str
    engines: list[BuiltEngine]
    selftest: SelfTest | None  # None where engines cannot run
    next_step: str | None  # what to try, if the self-test has failed
    encoder_on_cpu: bool  # its engine alone has failed, so the others serve


def build_engines(
    bundle: Bundle,
    precision: str | None = None,
    *,
    max_batch: int = MAX_BATCH,
    workspace_mib: int = WORKSPACE_MIB,
    force: bool = False,
    rtx_20: bool = False,
) -> BuildReport:
    """Build what is missing or out of date, then run the self-test if there is a GPU.

    A graph that fails to build, or fails the test, is built again in ever safer ways. `rtx_20`
    builds for RTX 20-series cards on a machine that has none.
    """
    check_range("max_batch", max_batch, 1, 1024)
    workspace = check_range("workspace_mib", workspace_mib, 1, 2**20) * 2**20
    store = EngineStore(bundle, bundle.choose_precision(precision, PRECISIONS["tensorrt"]))
    try:
        trt = load_tensorrt()
    except BackendError as error:
        raise BackendError(
            f"{error} On a Jetson, make the virtual environment with --system-site-packages; "
            'for an RTX card, run: pip install ".[rtx]"'
        ) from None
    if rtx_20 and not trt.portable:
        raise InputError(
            f"Only TensorRT-RTX builds for a card that is not here, and this is {trt.flavour}. "
            "Run mtid-build on the machine with the card, without --rtx-20."
        )
    here = current_platform()
    job = _Job(trt, store, replace(here, gpu=RTX_20_GPU) if rtx_20 else here, max_batch, workspace)
    graphs, selftest, next_step, on_cpu = bundle.manifest.graphs, None, None, False
    with locked(bundle.root):
        with progress("Building engines", len(graphs)) as advance:
            for graph in graphs:
                if force or not job.up_to_date(graph):
                    job.build(graph, store.recipes(graph))
                advance()
        if job.platform == here and not why_unavailable():
            trial, next_step = job.prove()
            selftest, on_cpu = trial.result, trial.encoder_on_cpu
        engines = [job.summary(graph) for graph in graphs]
    return BuildReport(job.platform, store.precision, engines, selftest, next_step, on_cpu)


@dataclass(frozen=True)
class _Job:
    trt: TensorRT
    store: EngineStore
    platform: Platform
    max_batch: int
    workspace_bytes: int
    seconds: dict[GraphName, float] = field(default_factory=dict)  # of the graphs that it built

    def up_to_date(self, graph: GraphName) -> bool:
        with suppress(EngineError):
            record, _ = self.store.load(graph, self.platform)
            wanted = self._rows(graph), self._tuned_for(graph, record.fallback)
            return (record.max_batch, record.tuned_for) == wanted
        return False

    def build(self, graph: GraphName, recipes: list[Recipe]) -> None:
        """Keep the first of `recipes` that builds."""
        for recipe in recipes:
            log.info("Building the %s engine in %s with %s.", graph, recipe, self.platform)
            began = time.monotonic()
            try:
                return self._compile(graph, recipe)
            except EngineError as error:
                if recipe == recipes[-1]:
                    raise
                log.warning("%s Trying a safer build.", error)
            finally:
                self.seconds[graph] = self.seconds.get(graph, 0) + time.monotonic() - began

    def prove(self) -> tuple[Trial, str | None]:
        """Test, and rebuild what fails, until all pass or a graph has no safer build left."""
        while True:
            trial = try_engines(self.store)
            trial.record_verdicts()
            if trial.result.passed:
                return trial, None
            # The encoder goes last, since the others serve without it.
            graph = min(trial.culprits, key=lambda graph: graph == "encoder")
            failed = trial.backend.records[graph]
            if not (safer := self.store.safer_recipes(graph, failed)):
                return trial, self.store.next_step(graph, failed)
            log.warning("The %s engine fails the self-test. Trying a safer build.", graph)
            try:
                self.build(graph, safer)
            except EngineError as error:
                if graph != "encoder":
                    raise
                return trial, f"Its safer builds did not compile. {error}"

    def summary(self, graph: GraphName) -> BuiltEngine:
        fallback = self.store.record(graph, self.platform).fallback
        return BuiltEngine(graph, graph not in self.seconds, self.seconds.get(graph, 0.0), fallback)

    def _rows(self, graph: GraphName) -> int:
        if graph == "encoder" and (encoder := self.store.bundle.manifest.encoder):
            return OBSERVATION_SECONDS * encoder.preprocessing.inputs_per_row
        return self.max_batch

    def _tuned_for(self, graph: GraphName, recipe: Recipe | None) -> tuple[int, ...]:
        """Each entry costs a build's time, and may hold its own copy of the weights.

        So the graph that runs most gets the most. TensorRT-RTX needs just one, since it compiles
        kernels for each size at load, and the plainest optimisation level tunes nothing.
        """
        plainest = recipe is not None and recipe.optimisation_level is not None
        if self.trt.portable or plainest or graph not in self.store.bundle.manifest.pipeline:
            return (1,)
        between = min(_FEW_SAMPLES, self.max_batch) if graph == "denoise" else 1
        return tuple(sorted({1, between, self.max_batch}))

    def _compile(self, graph: GraphName, recipe: Recipe) -> None:
        store, rows, tuned_for = self.store, self._rows(graph), self._tuned_for(graph, recipe)
        # Timings hold for one GPU and one release only.
        key = hashlib.sha256(str(self.platform).encode()).hexdigest()[:12]
        cache = store.folder / f"timing.{key}.cache"
        check_output(cache, lambda path: path.is_file(), "a timing cache")
        usual = recipe == store.recipes(graph)[0]  # the cache may hold the very tactic that failed
        timings = cache.read_bytes() if usual and cache.exists() else b""
        path = store.bundle.graph_path(graph, store.source(graph, recipe))
        compiler = Compiler(self.trt, recipe, self.workspace_bytes, self.platform.gpu == RTX_20_GPU)
        with nullcontext() if self.trt.portable else open_gpu().current():
            spec = store.bundle.manifest.graphs[graph]
            engine, timings = compiler.compile(path, spec, rows, tuned_for, timings)
        store.save(graph, engine, self.platform, recipe, rows, tuned_for)
        if usual and timings:
            write_bytes(cache, timings)
