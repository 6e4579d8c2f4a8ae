"""A plan or a route as the JSON that `mtid-plan --json` prints and the service sends."""

import dataclasses
from typing import Any

from mtid_runtime.core.plan import Plan
from mtid_runtime.planner import Planner
from mtid_runtime.routing.route import Route


def as_json(result: Plan | Route, planner: Planner) -> dict[str, Any]:
    """Every field but a plan's arrays, and where it was computed."""
    fields = {k: v for k, v in vars(result).items() if k not in ("scores", "task_logits")}
    fields["alternatives"] = [dataclasses.asdict(other) for other in result.alternatives]
    return fields | {"backend": planner.backend, "precision": planner.precision}
