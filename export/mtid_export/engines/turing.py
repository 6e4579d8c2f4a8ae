"""Fit a parsed network to RTX 20-series cards, where TensorRT-RTX has no FP32 matrix product.

Even an FP16 graph has some, wherever FP16 would overflow or change plans. Each becomes an
elementwise product and a sum, which is the same arithmetic and stays in FP32.
"""

from typing import Any


def spell_out_fp32_products(api: Any, network: Any) -> None:
    """The products stay in the network with nothing to read them, and the builder drops them."""
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    spelt_out: dict[str, Any] = {}
    for layer in layers:  # the parser adds each after those that it reads
        for index in range(layer.num_inputs):
            if (read := layer.get_input(index)) is not None and read.name in spelt_out:
                layer.set_input(index, spelt_out[read.name])
        if layer.type == api.LayerType.MATRIX_MULTIPLY and layer.get_input(0).dtype == api.float32:
            spelt_out[layer.get_output(0).name] = _multiply_and_sum(api, network, layer)
    for output in [network.get_output(index) for index in range(network.num_outputs)]:
        if (name := output.name) in spelt_out:
            network.unmark_output(output)
            output.name, spelt_out[name].name = f"{name}.unused", name
            network.mark_output(spelt_out[name])


def _multiply_and_sum(api: Any, network: Any, product: Any) -> Any:
    """(..., M, K) times (..., K, N), as the sum over K of (..., M, 1, K) * (..., 1, N, K)."""
    product.__class__ = api.IMatrixMultiplyLayer  # how the bindings reach a layer's own fields
    rank, transposed = len(product.get_input(0).shape), api.MatrixOperation.TRANSPOSE
    rows, columns, new = rank - 2, rank - 1, rank
    orders = (
        (columns, new, rows) if product.op0 == transposed else (rows, new, columns),
        (new, rows, columns) if product.op1 == transposed else (new, columns, rows),
    )
    factors = []
    for index, order in enumerate(orders):
        shuffle = network.add_shuffle(product.get_input(index))
        shuffle.reshape_dims = (0,) * rank + (1,)  # a zero keeps that axis's size
        shuffle.second_transpose = (*range(rank - 2), *order)
        factors.append(shuffle.get_output(0))
    terms = network.add_elementwise(*factors, api.ElementWiseOperation.PROD).get_output(0)
    return network.add_reduce(terms, api.ReduceOperation.SUM, 1 << rank, False).get_output(0)
