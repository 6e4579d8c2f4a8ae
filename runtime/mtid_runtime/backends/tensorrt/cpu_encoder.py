"""The video encoder in ONNX Runtime, beside a planner's engines, when its own has failed."""

from functools import cached_property
from typing import Any

from mtid_runtime.backends.onnx_sessions import open_session, reported
from mtid_runtime.backends.program import computed_in
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.arrays import Floats


class CpuEncoder:
    """It opens at the first frame, so that a planner which is given features needs none of it."""

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        held = bundle.manifest.precisions
        exact = [precision for precision in held if computed_in("encoder", precision) == "fp32"]
        self._path = bundle.graph_path("encoder", (exact or held)[0])
        (self._source,) = bundle.manifest.graphs["encoder"].inputs
        self._threads = threads

    @cached_property
    def _session(self) -> Any:
        return open_session(self._path, self._threads)

    def apply(self, inputs: Floats) -> Floats:
        with reported("run the encoder"):
            features: Floats = self._session.run(None, {self._source.name: inputs})[0]
        return features
