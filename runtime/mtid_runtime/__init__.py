"""Plan from a bundle, without PyTorch: `bundle` → `backends` → `planner`."""

from mtid_runtime.errors import MtidError, MtidWarning
from mtid_runtime.onnx_sessions import share_thread_pool
from mtid_runtime.plan import Alternative, Plan
from mtid_runtime.planner import Planner

__all__ = ["Alternative", "MtidError", "MtidWarning", "Plan", "Planner", "share_thread_pool"]
