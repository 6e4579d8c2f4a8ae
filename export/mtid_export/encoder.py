"""The video encoder as one more graph of the bundle."""

from dataclasses import dataclass

import onnx

from mtid.features.encoders import load_recorded_encoder
from mtid_export.graph import OPSET, Graph, copy_node
from mtid_runtime.bundle.encoder import EncoderSpec, probe_inputs
from mtid_runtime.bundle.manifest import Tensor
from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import ExportError


@dataclass(frozen=True)
class ExportedEncoder:
    graph: Graph
    pixels: Floats
    features: Floats  # of `pixels`, from the encoder that made the training features


def export_encoder(spec: EncoderSpec, source: str | None = None) -> ExportedEncoder:
    """`source` says where the encoder is now, if it has moved since training."""
    encoder = load_recorded_encoder(spec, source)
    model = _at_our_opset(encoder.to_onnx(), encoder.spec.source)
    pixels = probe_inputs(spec.preprocessing)
    # Parsing needs sound declarations, and the graph's own may name their batch axis anything.
    del model.graph.input[:], model.graph.output[:]
    graph = Graph.from_model(model)

    # Names become `encoder/...`, so that none can clash with ours or pass for a precision mark.
    renamed = {"": "", encoder.input_name: "pixels"}
    names = [*graph.weights, *(name for node in graph.nodes for name in node.output if name)]
    renamed |= {name: f"encoder/value_{index}" for index, name in enumerate(names)}
    nodes = []
    for index, node in enumerate(graph.nodes):
        nodes.append(
            copy_node(
                node, map(renamed.__getitem__, node.input), map(renamed.__getitem__, node.output)
            )
        )
        nodes[-1].name = f"encoder/{node.op_type}_{index}"
    nodes.append(
        onnx.helper.make_node(
            "Flatten", [renamed[encoder.output_name]], ["features"], "encoder/output"
        )
    )
    graph = Graph(
        (Tensor("pixels", "float32", ("batch", *spec.preprocessing.input_shape)),),
        (Tensor("features", "float32", ("batch", spec.width)),),
        nodes,
        {renamed[name]: array for name, array in graph.weights.items()},
    ).pruned(["features"])
    return ExportedEncoder(graph, pixels, encoder.encode(pixels))


def _at_our_opset(model: onnx.ModelProto, source: str) -> onnx.ModelProto:
    fix = f"Export it as a plain FP32 graph at opset {OPSET}, then run `mtid features` again."
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx") or any(a.HasField("g") for a in node.attribute):
            raise ExportError(
                f"The encoder {source} uses {node.op_type}, a custom or control-flow operator, "
                f"which a bundle cannot hold. {fix}"
            )
    if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer):
        raise ExportError(f"The encoder {source} has FP16 weights. {fix}")
    if all(
        entry.version == OPSET for entry in model.opset_import if entry.domain in ("", "ai.onnx")
    ):
        return model
    try:
        return onnx.version_converter.convert_version(model, OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ExportError(f"The encoder {source} does not convert ({error}). {fix}") from None
