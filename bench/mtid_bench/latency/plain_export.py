"""The model without our rewrites: the graphs that the ONNX peers run, and what a peer reads."""

import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from mtid.models.base import PlannerModel
from mtid_export.tracing.trace import as_module, example_inputs


def plain_weight_bytes(model: PlannerModel, ddim_steps: int) -> int:
    """Every weight once, and those of the modules that `denoise` calls once for each step."""
    called: set[Tensor] = set()
    if call := _example_calls(model).get("denoise"):
        with register_module_forward_pre_hook(
            lambda module, _: called.update(
                module.parameters(isinstance(module, nn.MultiheadAttention))
            )
        ):
            call[0](*call[1])
    return sum(w.nbytes * (ddim_steps if w in called else 1) for w in model.parameters())


def export_plain(model: PlannerModel, folder: Path) -> None:
    """Trace the untouched functions at batch 1, where the peers can optimise most."""
    for name, (function, inputs) in _example_calls(model).items():
        names, path = [f"input{i}" for i in range(len(inputs))], folder / f"{name}.onnx"
        # With gradients off, PyTorch takes a fused attention path that has no ONNX form.
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            part = as_module(function, [model])
            torch.onnx.export(part, inputs, path, input_names=names, opset_version=18, dynamo=False)


@torch.no_grad()
def _example_calls(model: PlannerModel) -> dict[str, tuple[Callable[..., Any], tuple[Tensor, ...]]]:
    given = {name: torch.tensor(x) for name, x in example_inputs(model.problem, 1).items()}
    calls, shared = {}, ()
    for name, function in model.graphs().items():
        inputs = tuple(given[key] for key in inspect.signature(function).parameters if key in given)
        calls[str(name)] = function, inputs + shared
        shared = function(*inputs) if name in ("interpolation", "conditioning") else ()
    return calls
