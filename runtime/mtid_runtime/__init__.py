"""Plan without PyTorch.

Each layer imports only those before it: `errors`, `core`, `bundle`, `backends`; then `sampling`,
`routing` and `vision`, which do not know each other; then `following`, `planner`, `report`,
`robot` and `cli`.
"""

from mtid_runtime.backends.onnx_sessions import share_thread_pool
from mtid_runtime.core.plan import Alternative, Plan
from mtid_runtime.errors import MtidError, MtidWarning
from mtid_runtime.following.follower import Belief, Follower
from mtid_runtime.planner import Planner
from mtid_runtime.robot.journal.writer import Journal
from mtid_runtime.robot.session import Session
from mtid_runtime.routing.route import Route, RouteAlternative

__all__ = [
    "Alternative",
    "Belief",
    "Follower",
    "Journal",
    "MtidError",
    "MtidWarning",
    "Plan",
    "Planner",
    "Route",
    "RouteAlternative",
    "Session",
    "share_thread_pool",
]
