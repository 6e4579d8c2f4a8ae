"""The GPU back end. Other packages import these names, and none of its modules.

Inside, it flows from `library` and `cuda` through `engine_store` and the lanes to `backend`, which
`verdicts` lets out only once its engines have passed the self-test.
"""

from mtid_runtime.backends.tensorrt.backend import current_platform, why_unavailable
from mtid_runtime.backends.tensorrt.cuda import has_gpu, open_gpu
from mtid_runtime.backends.tensorrt.cuda_graph import CudaGraph
from mtid_runtime.backends.tensorrt.engine_store import (
    ANY_RTX_GPU,
    RTX_20_GPU,
    EngineStore,
    Platform,
    Recipe,
)
from mtid_runtime.backends.tensorrt.library import TensorRT, load_tensorrt
from mtid_runtime.backends.tensorrt.verdicts import ENCODER_ON_CPU, Trial, open_proven, try_engines

__all__ = [
    "ANY_RTX_GPU",
    "ENCODER_ON_CPU",
    "RTX_20_GPU",
    "CudaGraph",
    "EngineStore",
    "Platform",
    "Recipe",
    "TensorRT",
    "Trial",
    "current_platform",
    "has_gpu",
    "load_tensorrt",
    "open_gpu",
    "open_proven",
    "try_engines",
    "why_unavailable",
]
