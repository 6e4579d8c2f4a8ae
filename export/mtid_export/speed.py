"""Time single plans on this machine's CPU, to tell which of several bundles is the quicker."""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from mtid_export.queries import Queries
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.precisions import INTEGER, Precision
from mtid_runtime.core.progress import log
from mtid_runtime.errors import MtidWarning
from mtid_runtime.planner import Planner

_ROUNDS, _PLANS_A_TURN = 6, 3  # several in a row, so that the caches are its own


def plan_ms(contenders: Sequence[tuple[Bundle, Precision]], queries: Queries) -> list[float]:
    """They take turns, and each gets its best time, which is the least upset by other work."""
    best = [math.inf] * len(contenders)
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", MtidWarning)  # these are the model's own queries
        planners = [
            stack.enter_context(Planner(open_backend(bundle, "onnxruntime", precision)))
            for bundle, precision in contenders
        ]
        for index, planner in _ROUNDS * list(enumerate(planners)):
            for _ in range(_PLANS_A_TURN):
                began = time.perf_counter()
                planner.plan(queries.start[0], queries.goal[0])
                best[index] = min(best[index], 1000 * (time.perf_counter() - began))
    return best


def say_if_slower(bundle: Bundle, precision: Precision, queries: Queries) -> None:
    """Notice a precision that was asked for to save time, and takes more than FP32."""
    if precision not in INTEGER or not bundle.manifest.pipeline:
        return
    low, full = plan_ms([(bundle, precision), (bundle, "fp32")], queries)
    if low > full:
        log.warning(
            "%s is slower than FP32 for this model on this CPU: %.1f ms a plan against %.1f. "
            "Unless size matters more than speed, use --precision fp32.",
            precision.upper(),
            low,
            full,
        )
