"""Layers over sequences laid out channels last, as (batch × length, width) matrices."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mtid.models.base import PlannerModel
from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graphs.builder import Builder, Value
from mtid_export.precision.lowering import MISH_OF_NEGATIVE
from mtid_runtime.arrays import Array


class Rows(NamedTuple):
    """A tensor (batch × length, width)."""

    name: str
    length: int
    width: int

    def renamed(self, name: str) -> "Rows":
        return self._replace(name=name)


class Affine(NamedTuple):
    """x ↦ x @ weight + bias. Maps are composed in float64, so that folding adds no error."""

    weight: Tensor  # (inputs, outputs)
    bias: Tensor

    @classmethod
    def of(cls, layer: nn.Linear) -> "Affine":
        return cls(layer.weight.T, layer.bias)

    def then(self, other: "Affine") -> "Affine":
        weight = other.weight.double()
        return Affine(self.weight.double() @ weight, self.bias.double() @ weight + other.bias)

    def of_constant(self, x: Tensor) -> Tensor:
        return x.double() @ self.weight.double() + self.bias


def observations(g: Builder, model: PlannerModel) -> Rows:
    """Declare the inputs `start` and `goal`, and return them scaled, as a sequence of two."""
    width, scaler = model.problem.observation_dim, model.scaler
    both = g.op("Concat", g.input("start", "batch", width), g.input("goal", "batch", width), axis=1)
    with g.scope(KEEP_FP32):
        x = g.op("Div", g.op("Sub", g.reshape(both, width), scaler.mean), scaler.std)
    return Rows(x, 2, width)


def linear(g: Builder, x: Rows, layer: nn.Linear | Affine) -> Rows:
    weight, bias = Affine.of(layer) if isinstance(layer, nn.Linear) else layer
    return Rows(g.op("Gemm", x.name, weight, bias), x.length, weight.shape[1])


def apply(g: Builder, kind: str, x: Rows, *others: Rows | Value) -> Rows:
    """An elementwise operator."""
    return x.renamed(g.op(kind, x.name, *(o.name if isinstance(o, Rows) else o for o in others)))


def mix(g: Builder, x: Rows, matrix: Array | Tensor, offset: Tensor | None = None) -> Rows:
    """Combine positions: `matrix` (new length, length) times each sequence, plus `offset`."""
    mixed = g.op("MatMul", matrix, g.reshape(x.name, x.length, x.width))
    mixed = mixed if offset is None else g.op("Add", mixed, offset)
    return Rows(g.reshape(mixed, x.width), len(matrix), x.width)


def convolve(g: Builder, x: Rows, taps: Mapping[int, Tensor], bias: Tensor, length: int) -> Rows:
    """out[p] = Σ x[p + offset] @ taps[offset], as one product. Taps on padding alone drop out."""
    picks = {offset: np.eye(length, x.length, offset) for offset in taps}
    used = [offset for offset, pick in picks.items() if pick.any()]
    gather = np.stack([picks[offset] for offset in used], axis=1).reshape(-1, x.length)
    columns, width = x.name, len(used) * x.width
    if not np.array_equal(gather, np.eye(x.length)):
        columns = g.op("MatMul", gather, g.reshape(columns, x.length, x.width))
    if columns != x.name or width != x.width:
        columns = g.reshape(columns, width)
    kernel = Affine(torch.cat([taps[offset] for offset in used]), bias)
    return linear(g, Rows(columns, length, width), kernel)


def layer_norm(g: Builder, x: Rows, norm: nn.LayerNorm) -> Rows:
    return x.renamed(g.op("LayerNormalization", x.name, norm.weight, norm.bias, epsilon=norm.eps))


def linear_mish(g: Builder, x: Rows, layer: nn.Linear) -> Rows:
    return apply(g, MISH_OF_NEGATIVE, linear(g, x, Affine(-layer.weight.T, -layer.bias)))


def group_norm_mish(g: Builder, x: Rows, norm: nn.GroupNorm) -> Rows:
    """Uses LayerNormalization over each group, since GroupNormalization is newer than opset 17."""
    size = x.width // norm.num_groups

    def normalise(groups: str, *shape: int, **axis: int) -> str:
        scale, shift = np.ones(shape), np.zeros(shape)
        return g.op("LayerNormalization", groups, scale, shift, epsilon=norm.eps, **axis)

    if x.length == 1:
        y = normalise(g.reshape(x.name, size), size)
    else:
        y = g.op("Transpose", g.reshape(x.name, x.length, norm.num_groups, size), perm=[0, 2, 1, 3])
        y = g.op("Transpose", normalise(y, x.length, size, axis=2), perm=[0, 2, 1, 3])
    negative = g.op("Add", g.op("Mul", g.reshape(y, x.width), -norm.weight), -norm.bias)
    return x.renamed(g.op(MISH_OF_NEGATIVE, negative))


def projections(attention: nn.MultiheadAttention) -> tuple[Affine, Affine, Affine]:
    """The query, key and value maps. The query's includes the 1/√d of the attention."""
    weights, biases = attention.in_proj_weight.T.chunk(3, dim=1), attention.in_proj_bias.chunk(3)
    scale = attention.head_dim**-0.5
    query = Affine(weights[0] * scale, biases[0] * scale)
    return query, Affine(weights[1], biases[1]), Affine(weights[2], biases[2])


def single_key_attention(attention: nn.MultiheadAttention) -> Affine:
    """With one key the weight is always 1, so the result is a linear map of that key's input."""
    return projections(attention)[2].then(Affine.of(attention.out_proj))


def attend(
    g: Builder, x: Rows, attention: nn.MultiheadAttention, memory: Tensor | None = None
) -> Rows:
    """Self-attention, or attention to a constant `memory`, whose keys and values are constants."""
    heads = (attention.num_heads, attention.head_dim)

    def by_head(projection: Affine, source: Tensor | None, *order: int) -> Value:
        if source is not None:
            return projection.of_constant(source).reshape(1, -1, *heads).permute(order)
        rows = g.reshape(linear(g, x, projection).name, x.length, *heads)
        return g.op("Transpose", rows, perm=order)

    query, key, value = projections(attention)
    queries, keys = by_head(query, None, 0, 2, 1, 3), by_head(key, memory, 0, 2, 3, 1)
    with g.scope(KEEP_FP32):  # logits grow with the square of the features' scale
        weights = g.op("Softmax", g.op("MatMul", queries, keys), axis=3)
    mixed = g.op("MatMul", weights, by_head(value, memory, 0, 2, 1, 3))
    joined = g.reshape(g.op("Transpose", mixed, perm=[0, 2, 1, 3]), x.width)
    return linear(g, x.renamed(joined), attention.out_proj)


def feed_forward(g: Builder, x: Rows, first: nn.Linear, second: nn.Linear) -> Rows:
    return linear(g, apply(g, "Relu", linear(g, x, first)), second)


def encoder_layers(g: Builder, x: Rows, layers: nn.Sequential, alone: bool = False) -> Rows:
    """Post-norm transformer layers. With `alone`, each position attends only to itself."""
    for layer in layers:
        assert isinstance(layer, nn.TransformerEncoderLayer)
        attention = layer.self_attn
        update = linear(g, x, single_key_attention(attention)) if alone else attend(g, x, attention)
        x = layer_norm(g, apply(g, "Add", x, update), layer.norm1)
        update = feed_forward(g, x, layer.linear1, layer.linear2)
        x = layer_norm(g, apply(g, "Add", x, update), layer.norm2)
    return x
