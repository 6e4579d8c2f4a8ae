"""No engine serves until it has passed the self-test on this GPU."""

import warnings
from dataclasses import dataclass

from mtid_runtime.backends.selftest import SelfTest, run_selftest
from mtid_runtime.backends.tensorrt.backend import TensorRTBackend, current_platform
from mtid_runtime.backends.tensorrt.cpu_encoder import CpuEncoder
from mtid_runtime.backends.tensorrt.cuda import open_gpu
from mtid_runtime.backends.tensorrt.engine_store import EngineRecord, EngineStore, Verdict
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import GraphName, Manifest
from mtid_runtime.core.precisions import Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import EngineError, MtidWarning

ENCODER_ON_CPU = (
    "The encoder engine has failed its self-test, so the encoder runs on the CPU. The other "
    "engines stay in service."
)


def open_proven(bundle: Bundle, precision: Precision, threads: int | None) -> TensorRTBackend:
    """Refuse engines that have failed, and test those with no verdict. Nothing is written.

    A failed encoder alone is no reason to refuse: it runs on the CPU, with `threads`.
    """
    store, platform = EngineStore(bundle, precision), current_platform()
    records = {graph: store.record(graph, platform) for graph in bundle.manifest.graphs}
    failed = [g for g, record in records.items() if record.passed_on(open_gpu().name) is False]
    _refuse_all_but_the_encoder(store, records, failed)
    backend = TensorRTBackend(bundle, precision, with_encoder=not failed)
    try:
        if failed:
            backend.encode_on_cpu(CpuEncoder(bundle, threads))
        if not all(record.passed_on(backend.device) for record in backend.records.values()):
            diverging = _culprits(bundle.manifest, run_selftest(bundle, backend))
            _refuse_all_but_the_encoder(store, records, diverging)
            if failed := failed or diverging:
                backend.encode_on_cpu(CpuEncoder(bundle, threads))
        if failed:
            next_step = store.next_step("encoder", records["encoder"])
            warnings.warn(f"{ENCODER_ON_CPU} {next_step}", MtidWarning, 4)
    except BaseException:
        backend.close()
        raise
    for graph, record in backend.records.items():
        if record.fallback:
            log.warning("The %s engine runs in %s: its usual build failed.", graph, record.fallback)
    return backend


@dataclass(frozen=True)
class Trial:
    """The self-test of a bundle's engines, with the back end that ran it and is now closed."""

    store: EngineStore
    backend: TensorRTBackend
    result: SelfTest

    @property
    def culprits(self) -> list[GraphName]:
        return _culprits(self.backend.manifest, self.result)

    @property
    def encoder_on_cpu(self) -> bool:
        return self.culprits == ["encoder"]

    def record_verdicts(self) -> None:
        """Call it with the bundle locked. A graph that only inherits a fault gets no verdict."""
        gpu = self.backend.device
        verdicts = {check.graph: Verdict(True, gpu) for check in self.result.graphs if check.passed}
        verdicts |= dict.fromkeys(self.culprits, Verdict(False, gpu))
        for graph, record in self.backend.records.items():
            self.store.save_verdict(graph, record, verdicts.get(graph))


def try_engines(store: EngineStore) -> Trial:
    """Test every engine, whatever its verdict so far."""
    with TensorRTBackend(store.bundle, store.precision) as backend:
        return Trial(store, backend, run_selftest(store.bundle, backend))


def _culprits(manifest: Manifest, result: SelfTest) -> list[GraphName]:
    """The graphs that are wrong in themselves. Later graphs of a plan inherit an earlier fault."""
    diverging = {check.graph for check in result.graphs if not check.passed}
    first = [graph for graph in manifest.pipeline if graph in diverging][:1]
    return first + [g for g in manifest.graphs if g in diverging and g not in manifest.pipeline]


def _refuse_all_but_the_encoder(
    store: EngineStore, records: dict[GraphName, EngineRecord], failed: list[GraphName]
) -> None:
    for graph in failed:
        if graph != "encoder":
            raise EngineError(
                f"The {graph} engine in {store.folder} has failed its self-test: it does not give "
                f"PyTorch's answers. {store.next_step(graph, records[graph])}"
            )
