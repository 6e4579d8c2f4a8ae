"""The one table of precisions, and of the back ends that run them."""

from typing import Literal, NamedTuple

Precision = Literal["fp32", "fp16", "int8", "int4"]


# Up to this many bytes of weights, a graph's time on a CPU goes to starting its operators.
SMALL_GRAPH_BYTES = 16 * 2**20
# The first release whose 8-bit MatMulNBits has kernels for ARM. Fused graphs are tested on it.
FUSED_ONNXRUNTIME = "1.23"


class Row(NamedTuple):
    backends: tuple[str, ...]
    tolerance: float  # of the self-test's relative error: above rounding, below a wrong kernel
    min_agreement: float  # percent of PyTorch's plans that export must keep


# Without its default, a back end takes the first row that it runs and the bundle holds.
TABLE: dict[Precision, Row] = {
    "fp32": Row(("onnxruntime", "tensorrt"), 1e-3, 99.0),
    "int8": Row(("onnxruntime",), 0.25, 97.0),
    "fp16": Row(("onnxruntime", "tensorrt"), 0.05, 99.0),
    "int4": Row(("onnxruntime",), 0.5, 97.0),
}
INTEGER: tuple[Precision, ...] = ("int8", "int4")
DEFAULTS: dict[str, Precision] = {"onnxruntime": "fp32", "tensorrt": "fp16"}
PRECISIONS = {  # what each back end runs, in the order that it prefers
    name: (first, *(p for p, row in TABLE.items() if name in row.backends and p != first))
    for name, first in DEFAULTS.items()
}
