"""`tensorrt` as each of 8.6, 10, 11 and RTX has it. Names that a release lacks are absent too."""

from enum import Enum, IntEnum
from types import ModuleType

from tests.simulator.trt_builder import builder_classes
from tests.simulator.trt_network import network_classes
from tests.simulator.trt_runtime import runtime_classes

_NETWORK_FLAGS = {
    8: {"EXPLICIT_BATCH": 0},
    10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1},
    11: {"STRONGLY_TYPED": 0},
}


def make_tensorrt(device, version):
    trt = ModuleType("tensorrt")
    trt.__version__, major = version, int(version.partition(".")[0])
    device.rtx = major == 1
    if device.rtx:  # it has the interface of 11, and more
        major, name = 11, "DynamicShapesKernelSpecializationStrategy"
        setattr(trt, name, Enum(name, ["LAZY", "EAGER"]))
        trt.ComputeCapability = Enum("ComputeCapability", ["SM75"])
        trt.MatrixOperation = Enum("MatrixOperation", ["NONE", "TRANSPOSE"], start=0)
        trt.ElementWiseOperation = Enum("ElementWiseOperation", ["PROD"])
        trt.ReduceOperation = Enum("ReduceOperation", ["SUM"])
    if major > 8:
        name = "ExecutionContextAllocationStrategy"
        setattr(trt, name, Enum(name, ["STATIC", "USER_MANAGED"]))
    weak_flags = ["FP16", "OBEY_PRECISION_CONSTRAINTS"] if major < 11 else []
    rtx_flags = ["REQUIRE_USER_ALLOCATION"] if device.rtx else []
    trt.BuilderFlag = Enum("BuilderFlag", ["TF32", *weak_flags, *rtx_flags])
    trt.NetworkDefinitionCreationFlag = IntEnum(
        "NetworkDefinitionCreationFlag", _NETWORK_FLAGS[major]
    )
    trt.PreviewFeature = Enum("PreviewFeature", ["PROFILE_SHARING_0806"] if major < 11 else [])
    trt.MemoryPoolType = Enum("MemoryPoolType", ["WORKSPACE"])
    trt.LayerType = Enum("LayerType", ["NORMALIZATION", "ELEMENTWISE", "MATRIX_MULTIPLY"])
    trt.DataType = Enum("DataType", ["FLOAT", "HALF", "INT32"])
    trt.float32, trt.float16, trt.int32 = trt.DataType

    class ILogger:
        Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

        def __init__(self):
            self._initialised = True

    trt.ILogger = ILogger
    for classes in (network_classes, builder_classes, runtime_classes):
        for public in classes(device, trt, major):
            setattr(trt, public.__name__, public)
    return trt
