"""Run PyTorch's exporter on one of a model's functions."""

import dataclasses
import io
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from mtid.problem import Problem
from mtid_export.engines.marks import KEEP_FP32
from mtid_export.graph import OPSET, Graph
from mtid_runtime.bundle.manifest import Tensor
from mtid_runtime.core.arrays import Array
from mtid_runtime.errors import ExportError

STEP_INPUTS = ("x", "time", "update")  # of `denoise`; the last two have no batch axis
_EXPORTER = threading.Lock()  # it keeps its state in globals


def example_inputs(problem: Problem, batch: int) -> dict[str, Array]:
    stream, scale = np.random.RandomState(0), problem.feature_rms or 1.0
    ends = scale * stream.standard_normal((2, batch, problem.observation_dim))
    task = np.eye(len(problem.tasks))[np.arange(batch) % len(problem.tasks)]
    x = stream.standard_normal((batch, problem.horizon, len(problem.steps)))
    floats = {"start": ends[0], "goal": ends[1], "observation": ends[0], "task": task, "x": x}
    floats |= {"given_task": 0 * task, "update": np.array([0.5, 0.5, 0])}
    return {name: v.astype(np.float32) for name, v in floats.items()} | {"time": np.zeros(1, "i4")}


def export_onnx(module: nn.Module, inputs: Mapping[str, Array], **options: Any) -> onnx.ModelProto:
    """docs/export.md says why this is the TorchScript exporter."""
    buffer: Any = io.BytesIO()
    # With gradients off, PyTorch takes a fused attention path that has no ONNX form.
    with _EXPORTER, warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(map(torch.tensor, inputs.values())),
            buffer,
            input_names=list(inputs),
            dynamic_axes={name: {0: "batch"} for name in inputs if name not in STEP_INPUTS[1:]},
            opset_version=OPSET,
            dynamo=False,
            **options,
        )
    return onnx.load_from_string(buffer.getvalue())


def as_module(function: Callable[..., Any], modules: Sequence[nn.Module]) -> nn.Module:
    """The exporter names each node after the modules around it, which here are m0, m1 and so on."""
    holder = nn.ModuleDict({f"m{index}": module for index, module in enumerate(modules)})
    holder.forward = lambda *inputs: function(*inputs)
    return holder.eval()


def trace(
    name: str,
    function: Callable[..., Any],
    root: nn.Module,
    inputs: Mapping[str, Array],
    outputs: Sequence[str],
    scopes: Mapping[str, Sequence[nn.Module]],
) -> Graph:
    """A node is named `graph/scope/.../layer:Op_n`, with those of `scopes` that it lies in."""
    layers = {module: layer.replace("/", ".") for layer, module in root.named_modules()}
    modules = [*layers][::-1]  # children first, so that each goes by its own number
    holder = as_module(function, modules)
    # The weights stay out of the exporter's file, which would copy them several times.
    options = {"export_params": False, "do_constant_folding": False, "output_names": [*outputs]}
    try:
        model = export_onnx(holder, inputs, **options)
    except (RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ExportError(f"PyTorch cannot export the {name} graph: {reason}") from error
    state = holder.state_dict()
    weights = {v.name: state[v.name].numpy() for v in model.graph.input if v.name in state}
    for key, weight in weights.items():
        if not np.isfinite(weight).all():
            raise ExportError(f"The weights hold NaN or infinity ({name}, {key}). Train it again.")
    members = {scope: {m for top in tops for m in top.modules()} for scope, tops in scopes.items()}
    for index, node in enumerate(model.graph.node):
        around = {modules[int(number)] for number in re.findall(r"/m(\d+)(?=[/_])", node.name)}
        # Arithmetic outside every module steers the plan, and costs next to nothing.
        labels = [s for s in members if around & members[s]] if around else [KEEP_FP32]
        layer = max((layers[module] for module in around), key=lambda x: (len(x), x), default="")
        node.name = "/".join([name, *labels, f"{layer}:{node.op_type}_{index}"])
    for value in model.graph.output:  # `fold_constants` finds the sizes that the exporter may not
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, [1]))
    # The exporter drops an input that the model ignores, but the runtime still supplies it.
    declared = tuple(
        Tensor(
            key,
            "int32" if key == "time" else "float32",
            x.shape if key in STEP_INPUTS[1:] else ("batch", *x.shape[1:]),
        )
        for key, x in inputs.items()
    )
    return dataclasses.replace(Graph.from_model(model, weights), inputs=declared)
