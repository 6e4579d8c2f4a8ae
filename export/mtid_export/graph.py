"""An ONNX graph with its weights kept apart as arrays, and the means to rewrite one."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mtid_runtime.backends.onnx_sessions import open_session, reported
from mtid_runtime.bundle.manifest import Tensor
from mtid_runtime.core.arrays import Array
from mtid_runtime.core.precisions import SMALL_GRAPH_BYTES

OPSET = 17  # the newest that TensorRT 8.6 parses
_IR_VERSION = 8
Shape = tuple[int, ...]
Values = Mapping[str, Array]
EMBEDDED_LIMIT = 1_900_000_000  # a protobuf message ends at 2 GiB


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    nodes: list[onnx.NodeProto]
    weights: dict[str, Array]

    @classmethod
    def from_model(cls, model: onnx.ModelProto, given: dict[str, Array] | None = None) -> "Graph":
        """`given` has the values of inputs that are weights. Nothing large is copied."""
        graph, weights = model.graph, dict(given or {})
        weights |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        nodes = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                weights[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif node.op_type == "Identity" and node.input[0] in weights:
                weights[node.output[0]] = weights[node.input[0]]
            elif node.op_type == "Transpose" and node.input[0] in weights:
                order = attributes_of(node).get("perm")
                weights[node.output[0]] = weights[node.input[0]].transpose(order)
            else:
                nodes.append(copy_node(node))
                nodes[-1].name = node.name or node.output[0]
        inputs = tuple(_tensor(value) for value in graph.input if value.name not in weights)
        return cls(inputs, tuple(map(_tensor, graph.output)), nodes, weights)

    def pruned(self, wanted: Iterable[str]) -> "Graph":
        """Only the nodes and weights that lead to the values `wanted`."""
        needed, nodes = set(wanted), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        weights = {name: array for name, array in self.weights.items() if name in needed}
        return Graph(self.inputs, self.outputs, nodes[::-1], weights)

    def contiguous(self) -> "Graph":
        """With no weight a transposed view, which `evaluator` would copy every time."""
        weights = {name: np.asarray(array, order="C") for name, array in self.weights.items()}
        return Graph(self.inputs, self.outputs, self.nodes, weights)

    def evaluate(self, names: Collection[str], feeds: Sequence[Values]) -> list[Values]:
        """Any of the graph's values, for each set of inputs."""
        return list(map(self.evaluator(names, feeds[0]), feeds))

    def evaluator(self, names: Collection[str], fed: Collection[str]) -> Callable[[Values], Values]:
        """A function from the inputs named in `fed` to those and the values `names`."""
        inputs = tuple(tensor for tensor in self.inputs if tensor.name in fed)
        part = Graph(inputs, (), self.nodes, self.weights).pruned(names)
        model, computed = part._outline(), [name for name in names if name and name not in fed]
        if not computed:
            return dict
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, computed))
        weights = part.contiguous().weights
        small = sum(array.nbytes for array in weights.values()) <= SMALL_GRAPH_BYTES
        session = open_session(model.SerializeToString(), threads=1 if small else None)

        def run(feed: Values) -> Values:
            with reported("run the traced graph"):
                found = session.run(computed, {**weights, **feed})
            return dict(zip(computed, found, strict=True), **feed)

        return run

    def query_shapes(self) -> dict[str, Shape]:
        """The shape of each value within the graph when it runs for one query."""
        query = {tensor.name: np.zeros(tensor.sized(1), tensor.dtype) for tensor in self.inputs}
        (values,) = self.evaluate([y for node in self.nodes for y in node.output], [query])
        return {name: value.shape for name, value in values.items()}

    def weight_bytes(self) -> int:
        """What one run reads: every weight, but one row only of a table that is looked up."""
        tables = {node.input[0] for node in self.nodes if node.op_type == "Gather"}
        return sum(
            int(array[:1].nbytes if name in tables else array.nbytes)
            for name, array in self.weights.items()
        )

    def types(self) -> dict[str, onnx.TypeProto.Tensor]:
        """The element type and rank of each value within the graph, as far as ONNX infers them."""
        inferred = onnx.shape_inference.infer_shapes(self._outline()).graph.value_info
        return {value.name: value.type.tensor_type for value in inferred}

    def _outline(self) -> onnx.ModelProto:
        """The model with its weights declared as inputs, so that they are not copied."""
        model = self._model()
        model.graph.input.extend(
            helper.make_tensor_value_info(name, onnx_type(array.dtype.name), array.shape)
            for name, array in self.weights.items()
        )
        return model

    def save(self, path: Path) -> None:
        """Write `path`, and `path.data` too if the weights are too large for one file."""
        model = self._model()
        for name, array in self.weights.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        external = sum(array.nbytes for array in self.weights.values()) > EMBEDDED_LIMIT
        Path(f"{path}.data").unlink(missing_ok=True)  # ONNX would append to it
        onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")

    def _model(self) -> onnx.ModelProto:
        inputs, outputs = (
            [helper.make_tensor_value_info(t.name, onnx_type(t.dtype), t.shape) for t in tensors]
            for tensors in (self.inputs, self.outputs)
        )
        contributed = sorted({node.domain for node in self.nodes} - {""})
        opsets = [("", OPSET), *((domain, 1) for domain in contributed)]
        return helper.make_model(
            helper.make_graph(self.nodes, "mtid", inputs, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets],
            ir_version=_IR_VERSION,
            producer_name="mtid",
        )


class Rewriter:
    """Collects the nodes and weights of a graph while a pass rewrites it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.weights = graph, dict(graph.weights)
        self.nodes: list[onnx.NodeProto] = []
        self._taken = {name for node in graph.nodes for name in (node.name, *node.output)}
        self._sources: dict[str, onnx.NodeProto] = {}

    def constant(self, name: str, array: Array) -> str:
        self.weights[name] = array
        return name

    def array(self, array: Array) -> str:
        names = (f"weight_{number}" for number in itertools.count(len(self.weights)))
        return self.constant(next(name for name in names if name not in self.weights), array)

    def integers(self, values: Iterable[int]) -> str:
        array = np.array(list(values), np.int64)
        return self.constant(f"integers{array.tolist()}", array)

    def add(self, node: onnx.NodeProto, name: str | None = None) -> None:
        self.nodes.append(copy := copy_node(node))
        copy.name = name or node.name
        self._sources.update(dict.fromkeys(copy.output, copy))

    def op(self, origin: onnx.NodeProto, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node on behalf of `origin`, in its scope, and return the new node's output."""
        name = f"{origin.name}.{kind}_{len(self.nodes)}"
        while name in self._taken:
            name += "_"
        self.add(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def replace(self, origin: onnx.NodeProto, kind: str, *inputs: str, **attributes: Any) -> None:
        """Add the node that now gives `origin`'s output."""
        self.add(helper.make_node(kind, inputs, origin.output, origin.name, **attributes))

    def source(self, value: str, *kinds: str) -> onnx.NodeProto | None:
        """The node written so far that gives `value`, if it is of one of these kinds."""
        node = self._sources.get(value)
        return node if node is not None and node.op_type in kinds else None

    def is_product(self, node: onnx.NodeProto) -> bool:
        """Whether a node is rows @ weight + bias, with a constant matrix and a constant vector."""
        ranks = [self.weights[name].ndim if name in self.weights else None for name in node.input]
        return node.op_type == "Gemm" and not node.attribute and ranks == [None, 2, 1]

    def finish(self, inputs: tuple[Tensor, ...] = (), outputs: tuple[Tensor, ...] = ()) -> Graph:
        inputs, outputs = inputs or self.graph.inputs, outputs or self.graph.outputs
        return Graph(inputs, outputs, self.nodes, self.weights).pruned(t.name for t in outputs)

    def finish_in_place_of(self, node: onnx.NodeProto) -> Graph:
        """The graph as it was, but with the nodes written so far where `node` stood."""
        place = next(index for index, other in enumerate(self.graph.nodes) if other is node)
        self.nodes = [*self.graph.nodes[:place], *self.nodes, *self.graph.nodes[place + 1 :]]
        return self.finish()


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def layer_of(node: onnx.NodeProto) -> str:
    """The PyTorch module that a node came from, as `trace` wrote it into the node's name."""
    return node.name.rpartition("/")[2].partition(":")[0]


def onnx_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def copy_node(
    node: onnx.NodeProto, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None
) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = node.input if inputs is None else list(inputs)
    copy.output[:] = node.output if outputs is None else list(outputs)
    return copy


def _tensor(value: onnx.ValueInfoProto) -> Tensor:
    kind = value.type.tensor_type
    shape = tuple(dim.dim_param or dim.dim_value for dim in kind.shape.dim)
    return Tensor(value.name, "int32" if kind.elem_type == onnx_type("int32") else "float32", shape)
