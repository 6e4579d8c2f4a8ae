"""Eager PyTorch, torch.compile, and the plain export that the other peers run."""

import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from mtid.checkpoint import load_model
from mtid.models.base import PlannerModel
from mtid_bench.latency.contenders import Entry
from mtid_bench.latency.onnx_peers import WEIGHT_BYTES
from mtid_bench.latency.plain_loop import Peer
from mtid_export.tracing.trace import as_module, example_inputs
from mtid_runtime.bundle import read_manifest
from mtid_runtime.core.arrays import Floats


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


class TorchPeer(Peer):
    """On CUDA in FP16 if `entry.backend` is tensorrt and PyTorch sees a GPU; else CPU, FP32."""

    def __init__(self, entry: Entry) -> None:
        assert entry.source is not None
        torch.set_num_threads(entry.threads)
        cuda = entry.backend == "tensorrt" and torch.cuda.is_available()
        self._device = torch.device("cuda" if cuda else "cpu")
        self.precision = "fp16" if cuda or entry.precision == "fp16" else "fp32"
        self._dtype = torch.float16 if self.precision == "fp16" else torch.float32
        super().__init__(manifest := read_manifest(entry.bundle))
        model = load_model(entry.source).requires_grad_(False)
        steps, size = manifest.ddim_steps, self._dtype.itemsize
        self.weight_bytes = plain_weight_bytes(model, steps) * size // 4
        self.parts = {str(k): v for k, v in model.to(self._device, self._dtype).graphs().items()}
        if entry.kind == "compile":
            options: dict[str, Any] = {"freezing": True}  # folds and prepacks constant weights
            self.parts = {name: torch.compile(p, options=options) for name, p in self.parts.items()}
        self.name = "torch.compile" if entry.kind == "compile" else "eager pytorch"
        self.device = torch.cuda.get_device_name() if cuda else "CPU"
        torch.set_grad_enabled(False)

    def place(self, array: Any) -> Tensor:
        dtype = self._dtype if array.dtype.kind == "f" else None
        return torch.tensor(array, dtype=dtype, device=self._device)

    def fetch(self, array: Tensor) -> Floats:
        return array.float().cpu().numpy()

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def export_plain(model: PlannerModel, ddim_steps: int, folder: Path) -> None:
    """Trace the untouched functions at batch 1, where the peers can optimise most."""
    for name, (function, inputs) in _example_calls(model).items():
        names, path = [f"input{i}" for i in range(len(inputs))], folder / f"{name}.onnx"
        # With gradients off, PyTorch takes a fused attention path that has no ONNX form.
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            part = as_module(function, [model])
            torch.onnx.export(part, inputs, path, input_names=names, opset_version=18, dynamo=False)
    (folder / WEIGHT_BYTES).write_text(str(plain_weight_bytes(model, ddim_steps)))


@torch.no_grad()
def _example_calls(model: PlannerModel) -> dict[str, tuple[Callable[..., Any], tuple[Tensor, ...]]]:
    given = {name: torch.tensor(x) for name, x in example_inputs(model.problem, 1).items()}
    calls, shared = {}, ()
    for name, function in model.graphs().items():
        inputs = tuple(given[key] for key in inspect.signature(function).parameters if key in given)
        calls[str(name)] = function, inputs + shared
        shared = function(*inputs) if name in ("interpolation", "conditioning") else ()
    return calls
