"""Notice a precision that was asked for to save time, and takes more."""

import math
import time

from mtid_export.queries import Queries
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.precisions import TABLE, Precision
from mtid_runtime.core.progress import log

_ROUNDS = 6


def say_if_slower(bundle: Bundle, precision: Precision, queries: Queries) -> None:
    """Time single plans in turn with FP32's. The best times are the least upset by other work."""
    if TABLE[precision].backends != ("onnxruntime",) or not bundle.manifest.pipeline:
        return
    query = (queries.start[:1], queries.goal[:1], queries.noise[:1, :1])
    with (
        open_backend(bundle, "onnxruntime", precision) as low,
        open_backend(bundle, "onnxruntime", "fp32") as full,
    ):
        best = dict.fromkeys((low, full), math.inf)
        for backend in _ROUNDS * [low, low, full, full]:  # twice, so that the caches are its own
            began = time.perf_counter()
            backend.run(*query)
            best[backend] = min(best[backend], 1000 * (time.perf_counter() - began))
    if best[low] > best[full]:
        log.warning(
            "%s is slower than FP32 for this model on this CPU: %.1f ms a plan against %.1f. "
            "Unless size matters more than speed, use --precision fp32.",
            precision.upper(),
            best[low],
            best[full],
        )
