"""The plain export, without our rewrites, in ONNX Runtime and in OpenVINO."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mtid_bench.latency.contenders import Entry
from mtid_bench.latency.plain_loop import Peer
from mtid_runtime.backends.onnx_sessions import open_session, share_thread_pool
from mtid_runtime.bundle import read_manifest
from mtid_runtime.errors import MissingExtraError

Run = Callable[[dict[str, Any]], Any]


class OnnxPeer(Peer):
    device, precision = "CPU", "fp32"

    def __init__(self, entry: Entry) -> None:
        assert entry.source is not None
        manifest = read_manifest(entry.bundle)
        super().__init__(len(manifest.tasks), manifest.untouched_schedule)
        openvino = entry.kind == "plain-openvino"
        self.name = f"plain export, {'openvino' if openvino else 'onnxruntime'}"
        load = _load_openvino if openvino else _load_onnxruntime
        self.parts = {
            part: _by_position(*load(entry.source / f"{part}.onnx", entry.threads))
            for part in manifest.pipeline
        }
        self.weight_bytes = entry.weight_bytes


def _by_position(run: Run, used: set[str]) -> Callable[..., Any]:
    """The tracer drops inputs that a model ignores."""

    def call(*inputs: Any) -> Any:
        outputs = run({name: x for i, x in enumerate(inputs) if (name := f"input{i}") in used})
        return outputs if len(outputs) > 1 else outputs[0]

    return call


def _load_onnxruntime(path: Path, threads: int) -> tuple[Run, set[str]]:
    share_thread_pool(threads)
    session = open_session(path, threads)
    return lambda feed: session.run(None, feed), {i.name for i in session.get_inputs()}


def _load_openvino(path: Path, threads: int) -> tuple[Run, set[str]]:
    # OpenVINO reports usage through this package when it can import it.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        openvino = importlib.import_module("openvino")
    except ImportError:
        raise MissingExtraError("not installed; run: pip install --no-deps openvino") from None
    # It would otherwise drop to BF16 where the processor has it, and fail the parity check.
    hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.Core().compile_model(path, "CPU", hints | {"INFERENCE_NUM_THREADS": threads})
    request = model.create_infer_request()
    used = {name for port in model.inputs for name in port.get_names()}
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple(), used
