"""A parsed network, with a layer for each ONNX node.

An engine runs the ONNX file, not these layers. So an edit must keep the values, which is checked
on an example of each tensor.
"""

from functools import cached_property

import numpy as np


def network_classes(device, trt, major):
    class ITensor:
        dtype = name = shape = None

        def __init__(self, name, dtype, shape):
            self.name, self.dtype, self.shape = name, dtype, shape
            self._function, self._operands = None, ()

        @cached_property
        def _example(self):
            """None where ONNX's shape inference has left more than the batch size open."""
            if self._function:
                operands = [tensor._example for tensor in self._operands]
                return None if any(x is None for x in operands) else self._function(*operands)
            if not self.shape or -1 in self.shape[1:]:
                return None
            return np.random.default_rng(0).random([2 if n < 0 else n for n in self.shape])

    def require_equal(old, new):
        if (expected := old._example) is not None:
            same = expected.shape == new._example.shape and np.allclose(expected, new._example)
            device.require(same, f"edit: the values of {old.name} have changed")
            device.counts["checked edits"] += 1

    class ILayer:
        __slots__ = ("_inputs", "_options", "_outputs", "_typed", "name", "type")
        __slots__ += ("precision",) * (major < 11)
        num_inputs = property(lambda self: len(self._inputs))
        num_outputs = property(lambda self: len(self._outputs))

        def __init__(self, name, kind, inputs, outputs):
            self.name, self.type, self._typed = name, kind, {}
            self._inputs, self._outputs = inputs, outputs

        def get_input(self, index):
            return self._inputs[index]

        def get_output(self, index):
            return self._outputs[index]

        if device.rtx:

            def set_input(self, index, tensor):
                require_equal(self._inputs[index], tensor)
                self._inputs[index] = tensor

        if major < 11:

            def set_output_type(self, index, dtype):
                self._typed[index] = dtype

    class IMatrixMultiplyLayer(ILayer):
        __slots__ = ()
        op0 = property(lambda self: self._options[0])
        op1 = property(lambda self: self._options[1])

    class IShuffleLayer(ILayer):
        __slots__ = ("reshape_dims", "second_transpose")

        def _apply(self, values):
            shape = [size or values.shape[axis] for axis, size in enumerate(self.reshape_dims)]
            return values.reshape(shape).transpose(self.second_transpose)

    def layer_of(node, tensors):
        inputs = [tensors.get(name) for name in node.input]
        outputs = [tensors.get(name) for name in node.output]
        if node.op_type not in ("Gemm", "MatMul") or not device.rtx:  # only its networks are edited
            normalises = node.op_type in ("LayerNormalization", "InstanceNormalization")
            kind = trt.LayerType.NORMALIZATION if normalises else trt.LayerType.ELEMENTWISE
            return ILayer(node.name, kind, inputs, outputs)
        layer = ILayer(node.name, trt.LayerType.MATRIX_MULTIPLY, inputs, outputs)
        flags = {attribute.name: attribute.i for attribute in node.attribute}
        layer._options = [trt.MatrixOperation(flags.get(f"trans{side}", 0)) for side in "AB"]
        rank = max(len(tensor.shape) for tensor in inputs[:2])
        for side, tensor in enumerate(inputs[:2]):
            if 0 < len(tensor.shape) < rank:  # the parser makes the ranks equal
                shape = (1,) * (rank - len(tensor.shape)) + tensor.shape
                inputs[side] = ITensor(tensor.name, tensor.dtype, shape)

        def product(*operands):
            sides = zip(operands, layer._options, strict=True)
            return np.matmul(*(x.swapaxes(-1, -2) if op.value else x for x, op in sides))

        outputs[0]._function, outputs[0]._operands = product, inputs[:2]
        return layer

    class INetworkDefinition:
        num_inputs = property(lambda self: len(self._inputs))
        num_outputs = property(lambda self: len(self._outputs))
        num_layers = property(lambda self: len(self._layers))

        def __init__(self, flags):
            self._flags = {f.name for f in trt.NetworkDefinitionCreationFlag if flags >> f & 1}

        def get_input(self, index):
            return self._inputs[index]

        def get_output(self, index):
            return self._outputs[index]

        def get_layer(self, index):
            return self._layers[index]

        if device.rtx:

            def add_shuffle(self, input):
                return self._add(layer := IShuffleLayer("", None, [input], []), layer._apply)

            def add_elementwise(self, input1, input2, op):
                return self._add(ILayer("", None, [input1, input2], []), np.multiply)

            def add_reduce(self, input, op, axes, keep_dims):
                summed = tuple(axis for axis in range(8) if axes >> axis & 1)
                layer = ILayer("", None, [input], [])
                return self._add(layer, lambda values: values.sum(summed, keepdims=keep_dims))

            def unmark_output(self, tensor):
                self._outputs.remove(tensor)
                self._unmarked = tensor

            def mark_output(self, tensor):
                require_equal(self._unmarked, tensor)
                tensor.shape = self._unmarked.shape
                self._outputs.append(tensor)

        def _add(self, layer, function):
            first = layer._inputs[0]
            result = ITensor(f"added {len(self._layers)}", first.dtype, first.shape)
            result._function, result._operands = function, layer._inputs
            layer._outputs.append(result)
            self._layers.append(layer)
            return layer

        def _fill(self, graph):
            types = {1: trt.float32, 10: trt.float16}
            tensors = {
                w.name: ITensor(w.name, types.get(w.data_type, trt.int32), tuple(w.dims))
                for w in graph.initializer
            }
            for value in (*graph.input, *graph.value_info, *graph.output):
                kind = value.type.tensor_type
                shape = tuple(dim.dim_value or -1 for dim in kind.shape.dim)
                tensors[value.name] = ITensor(
                    value.name, types.get(kind.elem_type, trt.int32), shape
                )
            self._inputs = [tensors[value.name] for value in graph.input]
            self._outputs = [tensors[value.name] for value in graph.output]
            self._layers = [layer_of(node, tensors) for node in graph.node]
            self._half = any(tensor.dtype == trt.float16 for tensor in tensors.values())

        def _reads_an_fp32_product(self):
            read = {*self._outputs, *(tensor for one in self._layers for tensor in one._inputs)}
            products = (one for one in self._layers if one.type == trt.LayerType.MATRIX_MULTIPLY)
            return any(
                p._outputs[0] in read and p._inputs[0].dtype == trt.float32 for p in products
            )

    for_edits = (IMatrixMultiplyLayer, IShuffleLayer) * device.rtx
    return ILayer, INetworkDefinition, ITensor, *for_edits
