"""Eager PyTorch, torch.compile, and the plain export that the other peers run."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtid.checkpoint import load_model
from mtid.models.base import PlannerModel
from mtid.models.diffusion_planner import DiffusionPlanner
from mtid.models.skip_plan import SkipPlanner
from mtid.models.unet import BLOCKS
from mtid_bench.latency.contenders import Entry
from mtid_bench.latency.onnx_peers import FACTS, INPUT_NAMES
from mtid_bench.latency.plain_loop import Peer
from mtid_runtime.arrays import Floats
from mtid_runtime.bundle import read_manifest


class _OnObservations(nn.Module):
    def __init__(self, model: PlannerModel, network: nn.Module) -> None:
        super().__init__()
        self.scaler, self.network = model.scaler, network

    def forward(self, start: Tensor, goal: Tensor) -> Tensor:
        out = self.network(self.scaler(start), self.scaler(goal))
        result: Tensor = out[0] if isinstance(out, tuple) else out
        return result


class _Denoise(nn.Module):
    def __init__(self, model: DiffusionPlanner) -> None:
        super().__init__()
        self.scaler, self.denoiser = model.scaler, model.denoiser
        self.mask = model.task_mask if model.config.diffusion.mask == "iteration" else None

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        task: Tensor,
        start: Tensor,
        goal: Tensor,
        features: Tensor | None = None,
    ) -> Tensor:
        x0: Tensor = self.denoiser(x, time, task, self.scaler(start), self.scaler(goal), features)
        return x0 if self.mask is None else x0 * self.mask[task, None]


def plain_parts(model: PlannerModel) -> dict[str, nn.Module]:
    if isinstance(model, SkipPlanner):
        return {"planner": _OnObservations(model, model.network).eval()}
    assert isinstance(model, DiffusionPlanner)
    parts: dict[str, nn.Module] = {"classifier": _OnObservations(model, model.classifier)}
    if model.denoiser.interpolation is not None:
        parts["interpolation"] = _OnObservations(model, model.denoiser.interpolation)
    return {name: part.eval() for name, part in (parts | {"denoise": _Denoise(model)}).items()}


def plain_weight_bytes(model: PlannerModel, ddim_steps: int) -> int:
    total = sum(weight.nbytes for weight in model.parameters())
    if isinstance(model, DiffusionPlanner):
        total += (ddim_steps - 1) * sum(w.nbytes for w in model.denoiser.unet.parameters())
    return total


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
        model = load_model(entry.source).to(self._device, self._dtype).requires_grad_(False)
        self.mask = model.noise_mask() if isinstance(model, DiffusionPlanner) else None
        self.parts = plain_parts(model)
        if entry.kind == "compile":
            options: dict[str, Any] = {"freezing": True}  # folds and prepacks constant weights
            self.parts = {name: torch.compile(p, options=options) for name, p in self.parts.items()}
        self.name = "torch.compile" if entry.kind == "compile" else "eager pytorch"
        self.device = torch.cuda.get_device_name() if cuda else "CPU"
        self.weight_bytes = plain_weight_bytes(model, manifest.ddim_steps)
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
    """Trace the untouched parts at batch 1, where the peers can optimise most."""
    problem = model.problem
    examples = {
        "x": torch.zeros(1, problem.horizon, len(problem.steps)),
        "time": torch.zeros(1, dtype=torch.int64),
        "task": torch.zeros(1, dtype=torch.int64),
        "start": torch.zeros(1, problem.observation_dim),
        "goal": torch.zeros(1, problem.observation_dim),
        "features": torch.zeros(1, BLOCKS, problem.observation_dim),
    }
    parts = plain_parts(model)
    for name, part in parts.items():
        names = [n for n in INPUT_NAMES[name] if n != "features" or "interpolation" in parts]
        # With gradients off, PyTorch takes a fused attention path that has no ONNX form.
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            inputs, path = tuple(examples[n] for n in names), folder / f"{name}.onnx"
            torch.onnx.export(part, inputs, path, input_names=names, opset_version=18, dynamo=False)
    mask = model.noise_mask().numpy() if isinstance(model, DiffusionPlanner) else np.zeros(0)
    np.savez(folder / FACTS, mask=mask, weight_bytes=plain_weight_bytes(model, ddim_steps))
