"""INT8 or INT4 weights, times INT8 activations. Each row of activations has scales of its own.

ONNX Runtime's dynamic quantiser takes one scale for a whole tensor, which would make a query's
result depend on the rest of its batch.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto

from mtid_export.engines.marks import keeps_fp32
from mtid_export.graph import Graph, Rewriter, Shape, Values
from mtid_runtime.core.arrays import Array

_ONNXRUNTIME = "com.microsoft"
_LEVELS = 127
_TINY = np.array(1e-20, np.float32)
# From this many rows for each query, arithmetic is the limit, and whole-row scales are faster.
_MANY_ROWS = 8
# The levels to try for a block's largest weight in INT4. Beyond −8, it is clipped.
_INT4_EXTREMES = (-7, -7.5, -8, -8.75, -9.5, -10.5)


def to_integers(graph: Graph, shapes: Mapping[str, Shape], energy: Mapping[str, Array]) -> Graph:
    """`shapes` are those of one query; a product that they do not list has one row.

    `energy` names the products that may have four bits, with the mean square of each input.
    """
    out = Rewriter(graph)
    rows: dict[str, tuple[str, str]] = {}
    for node in graph.nodes:
        if not out.is_product(node) or keeps_fp32(node.name):
            out.nodes.append(node)
        elif shapes.get(node.output[0], (1,))[0] < _MANY_ROWS:
            _by_blocks(out, node, energy.get(node.output[0]))
        else:
            if node.input[0] not in rows:
                rows[node.input[0]] = _quantise_rows(out, node)
            _by_columns(out, node, *rows[node.input[0]])
    return out.finish()


def input_energy(
    graph: Graph, products: Sequence[NodeProto], feeds: Sequence[Values]
) -> dict[str, Array]:
    """By each product's output, the mean square of each column of its input."""
    if not products:
        return {}
    names = {node.input[0] for node in products}
    runs = map(graph.evaluator(names, feeds[0]), feeds)
    squares = [{name: np.square(run[name]).mean(axis=0) for name in names} for run in runs]
    return {n.output[0]: np.mean([run[n.input[0]] for run in squares], axis=0) for n in products}


def _by_blocks(out: Rewriter, node: NodeProto, energy: Array | None) -> None:
    """One operator, which scales each block of a row and of a weight's column."""
    x, name, bias = node.input
    inputs, outputs = out.weights[name].shape
    size = next(size for size in (256, 128, 64, 32) if size == 32 or -inputs % size <= inputs // 16)
    padding = (0, -inputs % size)
    blocks = np.pad(out.weights[name].T, [(0, 0), padding]).reshape(outputs, -1, size)
    if energy is None:
        bits, scale = 8, np.maximum(np.abs(blocks).max(axis=2, keepdims=True), _TINY) / _LEVELS
        stored = (np.rint(blocks / scale) + 128).astype(np.uint8)
    else:
        bits, scale = 4, _int4_scales(blocks, np.pad(energy, padding).reshape(-1, size))
        levels = (_int4_levels(blocks, scale) + 8).astype(np.uint8)
        stored = levels[:, :, 0::2] | levels[:, :, 1::2] << 4
    weights = out.array(stored), out.array(scale.ravel())
    options = {"K": inputs, "N": outputs, "bits": bits, "block_size": size}
    # Level 4 quantises the activations too. The empty inputs are zero points and a grouping.
    options["accuracy_level"] = 4
    out.replace(node, "MatMulNBits", x, *weights, "", "", bias, domain=_ONNXRUNTIME, **options)


def _int4_scales(blocks: Array, energy: Array) -> Array:
    """For each block, the scale whose rounding adds least to the product on real inputs."""
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2)[:, :, None], axis=2)
    scales = np.stack([np.where(extreme == 0, _TINY, extreme / level) for level in _INT4_EXTREMES])
    squares = (np.square(_int4_levels(blocks, scale) * scale - blocks) for scale in scales)
    errors = np.stack([np.einsum("nbk,bk->nb", square, energy) for square in squares])
    best: Array = np.take_along_axis(scales, errors.argmin(axis=0)[None, :, :, None], axis=0)[0]
    return best


def _int4_levels(blocks: Array, scale: Array) -> Array:
    levels: Array = np.rint(blocks / scale).clip(-8, 7)
    return levels


def _by_columns(out: Rewriter, node: NodeProto, integers: str, row_scale: str) -> None:
    _, name, bias = node.input
    scale = np.maximum(np.abs(out.weights[name]).max(axis=0), _TINY) / _LEVELS
    stored = out.constant(f"{name}.int8", np.rint(out.weights[name] / scale).astype(np.int8))
    # Optional in ONNX, but without VNNI, ONNX Runtime 1.23 aborts if it is missing.
    weight_zero = out.constant(f"{name}.zero", np.array(0, np.int8))
    inputs = (integers, stored, _step(out), out.array(scale), _zero_point(out), weight_zero)
    y = out.op(node, "MatMulIntegerToFloat", *inputs, domain=_ONNXRUNTIME)
    out.replace(node, "Add", out.op(node, "Mul", y, row_scale), bias)


def _quantise_rows(out: Rewriter, node: NodeProto) -> tuple[str, str]:
    x = node.input[0]
    largest = out.op(node, "ReduceMax", out.op(node, "Abs", x), axes=[1])
    largest = out.op(node, "Add", largest, out.constant("int8/tiny", _TINY))
    unit = out.op(node, "Div", x, largest)
    return out.op(node, "QuantizeLinear", unit, _step(out), _zero_point(out)), largest


def _step(out: Rewriter) -> str:
    return out.constant("int8/step", np.array(1 / _LEVELS, np.float32))


def _zero_point(out: Rewriter) -> str:
    return out.constant("int8/zero", np.array(128, np.uint8))
