"""Lay sequences out channels last, as (batch × length, width) matrices.

Linear layers and 1-D convolutions become `Gemm`. Each operator that this pass knows is wrapped in
a change of layout and back, and changes that undo each other are never written.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from mtid_export.graph import Graph, Rewriter, Shape, attributes_of, copy_node
from mtid_export.tracing.trace import STEP_INPUTS
from mtid_runtime.core.arrays import Array

_SWAP = [0, 2, 1]
ELEMENTWISE = {"Add", "Div", "Elu", "Erf", "Exp", "HardSigmoid", "LeakyRelu", "Log", "Max"}
ELEMENTWISE |= {"Mul", "Neg", "Pow", "Relu", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh"}


def as_rows(graph: Graph, shapes: dict[str, Shape]) -> Graph:
    writer = _Writer(graph, shapes)
    for node in graph.nodes:
        writer.convert(node)
    for tensor in graph.outputs:
        writer.op(graph.nodes[-1], "Identity", writer.renamed[tensor.name])
        writer.nodes[-1].output[0] = tensor.name
    return writer.finish()


class _Writer(Rewriter):
    def __init__(self, graph: Graph, shapes: dict[str, Shape]) -> None:
        super().__init__(graph)
        self.renamed: dict[str, str] = {}
        self._shapes, self._changing = shapes, set(STEP_INPUTS)
        self._written: dict[str, str] = {}

    def convert(self, node: NodeProto) -> None:
        self._node, self._result = node, self._shapes[node.output[0]]
        inputs = [self.renamed.get(name, name) for name in node.input]
        if known := len(node.output) == 1 and self._rewritten(inputs, attributes_of(node)):
            self.renamed[node.output[0]] = known
            return
        outputs = [f"{node.name}.{index}" for index in range(len(node.output))]
        self.add(copy_node(node, inputs, outputs))
        for old, new in zip(node.output, outputs, strict=True):
            self.renamed[old] = self._note(new, self._shapes[old], inputs)

    def _rewritten(self, inputs: list[str], options: dict[str, Any]) -> str | None:
        kind, shape = self._node.op_type, self._result
        if kind == "Identity":
            return inputs[0]
        if kind == "Reshape" and inputs[1] in self.weights:
            return self._reshape(inputs[0], shape)
        if kind == "Transpose" and options.get("perm") == _SWAP:
            return self._swap(inputs[0])
        if len(shape) < 2 or shape[0] != -1 or -1 in shape[1:] or "" in inputs:
            return None
        constants = [self.weights[name] for name in inputs[1:] if name in self.weights]
        fixed = len(constants) == len(inputs) - 1 > 0
        if kind in ("Gemm", "MatMul") and fixed and constants[0].ndim == 2:
            return self._linear(inputs[0], options, *constants)
        if kind in ("Conv", "ConvTranspose") and fixed and len(shape) == 3:
            return self._convolve(inputs[0], options, *constants)
        if kind == "Slice" and fixed and [a.tolist() for a in constants[2:3]] == [[len(shape) - 1]]:
            columns = (*inputs[1:3], self.integers([1]), *inputs[4:])
            rows = self._op("Slice", (-1, shape[-1]), self._rows(inputs[0]), *columns)
            return self._reshape(rows, shape)
        if kind in ELEMENTWISE | {"Concat", "LayerNormalization"}:
            return self._by_channel(inputs, options)
        return None

    def _by_channel(self, inputs: list[str], options: dict[str, Any]) -> str | None:
        """An operator that treats every row alike, whichever axis its channels are on."""
        kind, shape = self._node.op_type, self._result
        swaps = (x for x in inputs if self._shape(x)[:1] == (-1,) and self._swapped(x))
        swapped = kind != "LayerNormalization" and len(shape) == 3 and any(swaps)
        if kind not in ELEMENTWISE:
            if options.get("axis", -1) % len(shape) != (1 if swapped else len(shape) - 1):
                return None
            options = options | {"axis": 1 if kind == "Concat" else -1}
        if swapped:
            shape = (-1, shape[2], shape[1])
            inputs = [self._swap(self._reshape(x, (1, 1, 1, *self._shape(x))[-3:])) for x in inputs]
        operands = []
        for x in inputs:
            *leading, width = self._shape(x) or (1,)
            if set(leading) <= {1}:  # the same for every row
                operands.append(self._reshape(x, (width,) if x in self.weights else (1, width)))
            elif (*leading,) == shape[:-1]:
                operands.append(self._rows(x))
            elif leading[0] == -1 and len(leading) == len(shape) - 1 and x not in self._changing:
                whole = (*shape[:-1], width)
                operands.append(
                    self._rows(self._op("Expand", whole, x, self.integers(np.abs(whole))))
                )
            else:
                return None
        y = self._reshape(self._op(kind, (-1, shape[-1]), *operands, **options), shape)
        return self._swap(y) if swapped else y

    def _linear(self, x: str, options: dict[str, Any], weight: Array, *bias: Array) -> str | None:
        if options.get("transA") or {options.get("alpha", 1), options.get("beta", 1)} != {1}:
            return None
        weight = weight.T if options.get("transB") else weight
        return self._reshape(self._product(x, weight[None], None, *bias), self._result)

    def _convolve(self, x: str, options: dict[str, Any], kernel: Array, *bias: Array) -> str | None:
        """out[p] = Σ x[q] @ taps[k] over the q that tap k reads. Taps on padding alone drop out."""
        if options.get("group", 1) != 1 or {"auto_pad", "output_shape"} & set(options):
            return None
        (stride,), (dilation,), (pad, _) = (
            options[key] for key in ("strides", "dilations", "pads")
        )
        k, p, q = np.ogrid[: kernel.shape[2], : self._result[2], : self._shape(x)[2]]
        if self._node.op_type == "Conv":
            picks, taps = q == p * stride + k * dilation - pad, kernel.transpose(2, 1, 0)
        else:
            picks, taps = p == q * stride + k * dilation - pad, kernel.transpose(2, 0, 1)
        used = picks.any(axis=(1, 2))
        gather = picks[used].transpose(1, 0, 2).reshape(-1, q.size).astype(np.float32)
        copies = not np.array_equal(gather, np.eye(q.size))
        y = self._product(self._swap(x), taps[used], gather if copies else None, *bias)
        return self._swap(self._reshape(y, (-1, p.size, taps.shape[2])))

    def _product(self, x: str, taps: Array, gather: Array | None, *bias: Array) -> str:
        """Columns that never change get a product of their own, which can then be hoisted."""
        rows, outputs = self._rows(x), taps.shape[2]
        joined = self.source(rows, "Concat")
        parts = list(joined.input) if joined and attributes_of(joined)["axis"] == 1 else [rows]
        changes = np.concatenate([[p in self._changing] * self._shape(p)[1] for p in parts])
        offset, shares = bias[0] if bias else np.zeros(outputs, np.float32), []
        for changing in np.unique(changes):
            own = [part for part in parts if (part in self._changing) == changing]
            weight = taps if len(own) == len(parts) else taps[:, changes == changing]
            width = weight.shape[1]
            y = self._op("Concat", (-1, width), *own, axis=1) if own[1:] else own[0]
            if gather is not None:
                sequence = self._reshape(y, (-1, gather.shape[1], width))
                y = self._op("MatMul", (-1, len(gather), width), self.array(gather), sequence)
            y, weight = self._reshape(y, (-1, len(taps) * width)), weight.reshape(-1, outputs)
            shares.append(
                self._op("Gemm", (-1, outputs), y, self.array(weight), self.array(offset))
            )
            offset = np.zeros_like(offset)
        return self._op("Add", (-1, outputs), *shares) if shares[1:] else shares[0]

    def _rows(self, x: str) -> str:
        return self._reshape(x, (-1, self._shape(x)[-1]))

    def _reshape(self, x: str, shape: Shape) -> str:
        x = earlier.input[0] if (earlier := self.source(x, "Reshape")) else x
        if self._shape(x) == shape:
            return x
        if x in self.weights:
            return self.array(self.weights[x].reshape(shape))
        return self._op("Reshape", shape, x, self.integers(shape))

    def _swap(self, x: str) -> str:
        if x in self.weights:
            return self.array(self.weights[x].transpose(_SWAP))
        shape = tuple(self._shape(x)[axis] for axis in _SWAP)
        return self._swapped(x) or self._op("Transpose", shape, x, perm=_SWAP)

    def _swapped(self, x: str) -> str | None:
        """The value of which x is the transpose."""
        node = self.source(x, "Transpose")
        return node.input[0] if node and attributes_of(node).get("perm") == _SWAP else None

    def _op(self, kind: str, shape: Shape, *inputs: str, **options: Any) -> str:
        """Write an operator, unless the same one has been written."""
        if (key := repr((kind, inputs, options))) not in self._written:
            y = self.op(self._node, kind, *inputs, **options)
            self._written[key] = self._note(y, shape, inputs)
        return self._written[key]

    def _note(self, y: str, shape: Shape, inputs: Sequence[str]) -> str:
        self._shapes[y] = shape
        self._changing.update([y] if self._changing & set(inputs) else [])
        return y

    def _shape(self, x: str) -> Shape:
        return self.weights[x].shape if x in self.weights else self._shapes[x]
