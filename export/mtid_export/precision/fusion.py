"""Fewer operators for ONNX Runtime, where each costs half a microsecond however little it does.

Every rewrite is exact. The result is for the CPU alone, since a normalisation's scale may now
differ from group to group, which TensorRT may not take.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from mtid_export.graph import Graph, Rewriter, Shape, attributes_of
from mtid_runtime.core.arrays import Array

# Reading this many more bytes takes as long as the five operators that they replace.
_MOST_ADDED_BYTES = 2**17


def fuse(graph: Graph, shapes: Mapping[str, Shape], bytes_per_weight: int) -> Graph:
    """`shapes` are those of one query, so a leading 1 is the batch."""
    fuser = _Fuser(graph, shapes, _MOST_ADDED_BYTES // bytes_per_weight)
    for node in graph.nodes:
        if not fuser.fused(node):
            fuser.add(node)
    return fuser.finish()


class _Fuser(Rewriter):
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], most_added: int) -> None:
        super().__init__(graph)
        self._shapes, self._most_added = dict(shapes), most_added
        self._uses = Counter(x for node in graph.nodes for x in node.input)
        self._uses.update(tensor.name for tensor in graph.outputs)

    def fused(self, node: NodeProto) -> bool:
        if self.is_product(node):
            return self._densify(node)
        if node.op_type in ("Add", "Mul") and node.input[1] in self.weights:
            return self._into_normalisation(node)
        if not self._only_moves(node):
            return False
        if node.op_type == "Transpose":
            return self._into_columns(node)
        self._reshape(node, node.input[0])
        return True

    def _densify(self, node: NodeProto) -> bool:
        """A small convolution becomes one matrix over the whole sequence."""
        rows = self.source(node.input[0], "Reshape")
        taps = self.source(rows.input[0], "MatMul") if rows else None
        if not taps or taps.input[0] not in self.weights:
            return False
        picks, sequence = self.weights[taps.input[0]], self._shapes[taps.input[1]]
        weight, bias = (self.weights[name] for name in node.input[1:])
        length, width = self._shapes[node.output[0]]
        added = np.prod(sequence) * length * width - weight.size
        if picks.ndim != 2 or sequence[:-2] != (1,) or len(picks) % length:
            return False
        if added > self._most_added:
            return False
        picks = picks.reshape(length, -1, sequence[1])
        dense = np.einsum("pkq,kco->qcpo", picks, weight.reshape(-1, sequence[2], width))
        dense = dense.reshape(-1, length * width)
        flat = self.op(
            node, "Reshape", self._unshaped(taps.input[1]), self.integers([-1, len(dense)])
        )
        self._reshape(node, self._product(node, flat, dense, np.tile(bias, length)))
        return True

    def _into_columns(self, node: NodeProto) -> bool:
        """Transposing a query's one row of results is reordering the weight's columns."""
        first, moves = self._before_moves(node.input[0], "Gemm")
        if not first or not self.is_product(first) or self._shapes[first.output[0]][0] != 1:
            return False
        order = self._positions(first, [*moves, node]).ravel()
        weight, bias = (self.weights[name][..., order] for name in first.input[1:])
        self._reshape(node, self._product(first, first.input[0], weight, bias))
        return True

    def _into_normalisation(self, node: NodeProto) -> bool:
        """A constant factor or shift joins the normalisation's own, wherever the values moved."""
        first, moves = self._before_moves(node.input[0], "LayerNormalization")
        if not first or not self.weights.keys() >= set(first.input[1:]):
            return False
        positions, shape = self._positions(first, moves), self._shapes[first.output[0]]
        axis = attributes_of(first).get("axis", -1) % len(shape) - len(shape)
        if positions.shape != self._shapes[node.output[0]] or not moves:
            return False
        if shape[0] != 1 and [move.op_type for move in moves] != ["Reshape"]:
            return False
        # ONNX Runtime 1.23 varies a scale only along one axis, right after the batch.
        x, whole = first.input[0], shape
        shape = (1, int(np.prod(whole[:axis])), *whole[axis:])
        if shape != tuple(whole):
            x = self.op(first, "Reshape", self._unshaped(x), self.integers([-1, *shape[1:]]))
        values = np.empty(shape, np.float32)
        values.ravel()[positions] = self.weights[node.input[1]]
        scale, *given = (self.weights[name] for name in first.input[1:])
        shift = given[0] if given else np.zeros_like(scale)
        folded = (
            (scale * values, shift * values) if node.op_type == "Mul" else (scale, shift + values)
        )
        affine = (self.array(np.broadcast_to(part, shape)) for part in folded)
        x = self.op(first, first.op_type, x, *affine, **attributes_of(first) | {"axis": axis})
        self._shapes[x] = shape
        if shape != tuple(whole) and moves[0].op_type != "Reshape":
            x = self.op(first, "Reshape", x, self.integers([-1, *whole[1:]]))
            self._shapes[x] = whole
        for move in moves[:-1]:
            x = self.op(move, move.op_type, x, *move.input[1:], **attributes_of(move))
            self._shapes[x] = self._shapes[move.output[0]]
        self.replace(node, moves[-1].op_type, x, *moves[-1].input[1:], **attributes_of(moves[-1]))
        return True

    def _only_moves(self, node: NodeProto) -> bool:
        """Whether a node rearranges each query's values among themselves."""
        if node.op_type == "Transpose":
            return bool(attributes_of(node).get("perm", [1])[0] == 0)
        shape = self.weights.get(node.input[1]) if node.op_type == "Reshape" else None
        return shape is not None and shape[:1].tolist() == [-1]

    def _before_moves(self, x: str, kind: str) -> tuple[NodeProto | None, list[NodeProto]]:
        """The node of `kind` whose only use is to be rearranged into x, and the rearrangements."""
        moves: list[NodeProto] = []
        while self._uses[x] <= 1:
            if first := self.source(x, kind):
                return first, moves
            move = self.source(x, "Reshape", "Transpose")
            if not move or not self._only_moves(move):
                break
            moves, x = [move, *moves], move.input[0]
        return None, []

    def _positions(self, first: NodeProto, moves: list[NodeProto]) -> Array:
        """For each value after the moves, its position in `first`'s output."""
        shape = self._shapes[first.output[0]]
        index = np.arange(np.prod(shape)).reshape(shape)
        for move in moves:
            order = attributes_of(move).get("perm")
            index = index.transpose(order) if order else index.reshape(self._shapes[move.output[0]])
        return index

    def _product(self, origin: NodeProto, x: str, weight: Array, bias: Array) -> str:
        y = self.op(origin, "Gemm", x, self.array(weight), self.array(bias))
        self._shapes[y] = (1, len(bias))
        return y

    def _reshape(self, node: NodeProto, x: str) -> None:
        """Give `node`'s output as a reshaped x."""
        shape = self.integers([-1, *self._shapes[node.output[0]][1:]])
        self.replace(node, "Reshape", self._unshaped(x), shape)

    def _unshaped(self, x: str) -> str:
        if earlier := self.source(x, "Reshape"):
            self._uses[earlier.input[0]] += self._uses[x] > 1
            x = earlier.input[0]
        return x
