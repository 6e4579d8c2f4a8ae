"""No engine serves until it has passed the self-test on this GPU."""

from mtid_runtime.backends.selftest import SelfTest, run_selftest
from mtid_runtime.backends.tensorrt.backend import TensorRTBackend, current_platform
from mtid_runtime.backends.tensorrt.cuda import open_gpu
from mtid_runtime.backends.tensorrt.engine_store import EngineRecord, EngineStore, Verdict
from mtid_runtime.backends.tensorrt.library import load_tensorrt
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import GraphName, Manifest
from mtid_runtime.core.precisions import Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import EngineError


def open_proven(bundle: Bundle, precision: Precision) -> TensorRTBackend:
    """Refuse engines that have failed, and test those with no verdict. Nothing is written."""
    store, platform = EngineStore(bundle, precision), current_platform(load_tensorrt())
    for graph in bundle.manifest.graphs:
        if (record := store.record(graph, platform)).passed_on(open_gpu().name) is False:
            raise _refusal(store, graph, record)
    backend = TensorRTBackend(bundle, precision)
    try:
        if not all(record.passed_on(backend.device) for record in backend.records.values()):
            for graph in culprits(bundle.manifest, run_selftest(bundle, backend)):
                raise _refusal(store, graph, backend.records[graph])
    except BaseException:
        backend.close()
        raise
    for graph, record in backend.records.items():
        if record.fallback:
            log.warning("The %s engine runs in %s: its usual build failed.", graph, record.fallback)
    return backend


def culprits(manifest: Manifest, result: SelfTest) -> list[GraphName]:
    """The graphs that are wrong in themselves. Later graphs of a plan inherit an earlier fault."""
    diverging = {check.graph for check in result.graphs if not check.passed}
    first = [graph for graph in manifest.pipeline if graph in diverging][:1]
    return first + [g for g in manifest.graphs if g in diverging and g not in manifest.pipeline]


def record_verdicts(store: EngineStore, backend: TensorRTBackend, result: SelfTest) -> None:
    """A graph that diverges only in the wake of another is neither passed nor failed."""
    verdicts = {
        check.graph: Verdict(True, backend.device) for check in result.graphs if check.passed
    }
    verdicts |= dict.fromkeys(culprits(backend.manifest, result), Verdict(False, backend.device))
    for graph, record in backend.records.items():
        store.save_verdict(graph, record, verdicts.get(graph))


def _refusal(store: EngineStore, graph: GraphName, record: EngineRecord) -> EngineError:
    return EngineError(
        f"The {graph} engine in {store.folder} has failed its self-test: it does not give "
        f"PyTorch's answers. {store.next_step(graph, record)}"
    )
