"""A strict stand-in for `tensorrt`, `pycuda` and `cuda.bindings`, computing with ONNX Runtime.

What the real libraries report (a False, a None, a CUDA error) is reported the same way. What they
leave undefined raises `Violation`, and is also recorded, since a destructor cannot raise.
"""

import sys
from types import ModuleType

from tests.simulator.cuda_bindings import make_bindings
from tests.simulator.device import Device, Violation
from tests.simulator.pycuda import make_driver
from tests.simulator.tensorrt import make_tensorrt

VERSIONS = ("8.6.2", "10.3.0", "11.0.0")
RTX = "1.7.1"  # TensorRT-RTX

__all__ = ["RTX", "VERSIONS", "Device", "Violation", "install"]


def install(set_item, version, gpu="Simulated Orin", capability=(8, 7)):
    """Put the three modules in place with `set_item(sys.modules, name, module)`."""
    device = Device(gpu, capability)
    device.trt = make_tensorrt(device, version)
    device.driver = make_driver(device)
    device.bindings = make_bindings(device)
    modules = {name: ModuleType(name) for name in ("pycuda", "cuda", "cuda.bindings")}
    modules |= {"pycuda.driver": device.driver, "cuda.bindings.driver": device.bindings}
    modules |= {"tensorrt": None, "tensorrt_rtx" if version == RTX else "tensorrt": device.trt}
    for name, module in modules.items():
        set_item(sys.modules, name, module)
    return device
