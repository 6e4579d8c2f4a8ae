"""The weights that a fit starts from. With one video a task, they are all that a guide has."""

import numpy as np

from mtid_runtime.bundle.knowledge import APPROACH, DEPTHS, HISTORIES, MODES, NEXT_STEP_FEATURES
from mtid_runtime.core.arrays import Floats
from mtid_runtime.routing.evidence import HEADS, STEP_FEATURES

_ORDER = {
    "longest context": 0.3,
    "last": 0.2,
    "ahead": 0.3,
    "log missing": -0.6,
    "missing": -0.5,
    "log passed": -0.4,
    "again": 0.8,
    "done": -0.5,
}
_EVIDENCE_BY_DEPTH: tuple[dict[str, float], ...] = (
    {"next": 1.0, "log next": 0.4, "soon": 1.0, "like next": 1.5},
    {"second": 0.4, "soon": 1.0},
    {"soon": 0.5},
    {},
)
_ARRIVAL = {"just done": 1.0, "log just done": 0.4, "like just done": 1.5}
_TASK = (0.3, 0.5, 0.0, 0.0, 1.0, 1.0)


def prior_weights() -> dict[str, Floats]:
    weights = {
        "step/blind": _step_weights(_ORDER),
        "task/start": (1.0, 0.7, *_TASK),
        "task/both": (1.0, 0.7, *_TASK, *_TASK),
        "arrival": [_ARRIVAL.get(name, 0.0) for name in STEP_FEATURES],
        "approach": [0.0] * APPROACH * len(HEADS),
        "closing": (-1.0, 1.0, 0.4, 1.0),
        "reached/named": (-1.0, 0.6, 0.5, 0.2, 0.5),
        "reached/seen": (-3.0, 0.6, -1.0, 0.5, 0.0, 0.5, 0.3, 1.0),
    }
    for history in HISTORIES:
        for depth in range(DEPTHS):
            weights[f"step/{history}/{depth}"] = _step_weights(_ORDER | _EVIDENCE_BY_DEPTH[depth])
    for mode in MODES:
        weights[f"route/{mode}"] = (0.0, 0.9, 0.0, 0.0, -0.5)
        weights[f"next/{mode}"] = (0.0, 0.6, 0.3, 0.0, -0.5)
    return {name: np.array(values, float) for name, values in weights.items()}


def _step_weights(named: dict[str, float]) -> list[float]:
    shared = [named.get(name, 0.0) for name in NEXT_STEP_FEATURES]
    return [*shared, *[0.0] * (len(shared) + 1)]
