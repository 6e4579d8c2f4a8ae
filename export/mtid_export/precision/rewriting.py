"""Collects the nodes and weights of a graph while a pass rewrites it."""

from typing import Any

import onnx
from onnx import helper

from mtid_export.graph import Graph
from mtid_runtime.arrays import Array


class Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[onnx.NodeProto] = []
        self._added: dict[str, Array] = {}

    def constant(self, name: str, array: Array) -> str:
        self._added[name] = array
        return name

    def op(self, origin: onnx.NodeProto, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node on behalf of `origin`, in its scope, and return the new node's output."""
        name = f"{origin.name}.{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def replace(self, origin: onnx.NodeProto, kind: str, *inputs: str, **attributes: Any) -> None:
        """Add the node that now gives `origin`'s output."""
        self.nodes.append(helper.make_node(kind, inputs, origin.output, origin.name, **attributes))

    def finish(self) -> Graph:
        return self.graph.rewritten(self.nodes, self._added)
