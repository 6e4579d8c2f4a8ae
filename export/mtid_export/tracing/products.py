"""Fold into a product's weights whatever linear operator is its only user."""

from collections import Counter

import numpy as np
from onnx import NodeProto

from mtid_export.engines.marks import keeps_fp32
from mtid_export.graph import Graph, Rewriter
from mtid_runtime.core.arrays import Array


def fold_products(graph: Graph) -> Graph:
    out, uses = Rewriter(graph), Counter(name for node in graph.nodes for name in node.input)
    for node in graph.nodes:
        varying = [name for name in node.input if name not in out.weights]
        first = out.source(varying[0], "Gemm") if len(varying) == 1 == uses[varying[0]] else None
        if (
            first
            and out.is_product(first)
            and (node.op_type != "Gemm" or not keeps_fp32(node.name))
        ):
            weight, bias = (out.weights[name] for name in first.input[1:])
            if folded := _folded(out, node, weight, bias):
                arrays = (out.array(x.astype(np.float32, copy=False)) for x in folded)
                out.replace(node, "Gemm", first.input[0], *arrays)
                out.nodes[-1].name = first.name  # and with it, the scope
                continue
        out.add(node)
    return out.finish()


def _folded(out: Rewriter, node: NodeProto, weight: Array, bias: Array) -> tuple[Array, ...]:
    kind, values = node.op_type, [out.weights[x] for x in node.input if x in out.weights]
    if kind == "Neg":
        return -weight, -bias
    if kind in ("Add", "Mul") and values[0].shape in ((1,), bias.shape):
        return (
            (weight, bias + values[0]) if kind == "Add" else (weight * values[0], bias * values[0])
        )
    if kind == "Slice" and [axes.tolist() for axes in values[2:3]] == [[1]]:
        columns = slice(*(int(value[0]) for value in (*values[:2], *values[3:])))
        return weight[:, columns], bias[columns]
    if out.is_product(node) and len(weight) * len(values[1]) <= weight.size + values[0].size:
        second = values[0].astype(np.float64)  # so that folding adds no error
        return weight @ second, bias @ second + values[1]
    return ()
