"""A researcher edits only a model's own code, and the rest of the toolchain follows."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from mtid.checkpoint import load_checkpoint, load_model
from mtid.config import Config, setting
from mtid.models.base import Objective, PlannerModel, PlanOutput, best_steps
from mtid.models.diffusion import unet
from mtid.models.kind import Kind, compact_stage
from mtid.models.registry import KINDS
from mtid.training.trainer import train
from mtid_bench.parity import check_parity
from mtid_export.export import export_bundle
from mtid_runtime import Planner
from mtid_runtime.core.records import Record
from mtid_runtime.errors import CheckpointError, ExportError
from tests.factories import QUICK_TRAINING


@dataclass(frozen=True)
class MlpSettings(Record):
    width: int = setting(8, "Hidden units", ge=1)


@dataclass(frozen=True)
class MlpConfig(Config):
    mlp: MlpSettings = MlpSettings()


class MlpPlanner(PlannerModel):
    def __init__(self, config, problem):
        super().__init__(config, problem)
        self.network = nn.Sequential(
            nn.Linear(2 * problem.observation_dim, config.mlp.width),
            nn.SiLU(),
            nn.Linear(config.mlp.width, problem.horizon * len(problem.steps)),
            nn.Unflatten(1, (problem.horizon, len(problem.steps))),
        )

    def logits(self, start, goal):
        return self.network(torch.cat([start, goal], dim=1))

    def objectives(self):
        def loss(batch):
            return functional.cross_entropy(self.logits(batch.start, batch.goal).mT, batch.steps)

        return [Objective("planner", self.network, loss)]

    def _sample(self, start, goal, noise, task, ddim_steps):
        scores = self.logits(start, goal)[:, None].expand(noise.shape)
        return PlanOutput(None, scores, best_steps(scores))


@pytest.fixture
def mlp(monkeypatch):
    kind = Kind(MlpConfig, lambda *_: compact_stage("train", 200, 1e-2), MlpPlanner)
    monkeypatch.setitem(KINDS, "mlp", kind)


def assert_exports_and_plans(path, recordings, operator):
    bundle = export_bundle(
        path, precisions=["fp32", "fp16", "int8"], ddim_steps=2, min_agreement=80
    )
    last = bundle.manifest.pipeline[-1]
    assert operator.encode() in bundle.graph_path(last, "fp32").read_bytes()
    parity = check_parity(bundle, path, data=recordings, backend="onnxruntime")
    assert parity.result.passed and parity.result.max_abs_error < 1e-4
    start, goal = load_checkpoint(path).queries[0].numpy()
    expected = load_model(path).plan([start], [goal], ddim_steps=2).scores[0]
    with Planner.load(bundle.root, "onnxruntime") as planner:
        np.testing.assert_allclose(planner.plan(start, goal).scores, expected, atol=1e-4)
    return parity.scores


def test_a_changed_activation(without_a_guide, recordings, tmp_path, monkeypatch):
    monkeypatch.setattr(unet.Unit, "forward", lambda m, x: functional.gelu(m.norm(m.conv(x))))
    train(recordings, 3, tmp_path / "m.pt", preset="tiny", settings=QUICK_TRAINING, train_steps=20)
    assert_exports_and_plans(tmp_path / "m.pt", recordings, "Erf")


def test_an_added_gating_layer(without_a_guide, recordings, tmp_path, monkeypatch):
    class GatedBlock(unet.Block):
        def __init__(self, config, inputs, outputs, *rest):
            super().__init__(config, inputs, outputs, *rest)
            self.gate = nn.Conv1d(outputs, outputs, 3, padding=1, groups=2)

        def forward(self, *inputs):
            h = super().forward(*inputs)
            return h * torch.sigmoid(self.gate(h).mean(dim=2, keepdim=True))

    monkeypatch.setattr(unet, "Block", GatedBlock)
    train(recordings, 4, tmp_path / "m.pt", preset="tiny", settings=QUICK_TRAINING, train_steps=20)
    assert_exports_and_plans(tmp_path / "m.pt", recordings, "ReduceMean")


def test_a_new_planner_kind(mlp, cli, recordings, tmp_path):
    assert "Hidden units" in cli("mtid", "settings", "--model", "mlp").out
    flags = ("--model", "mlp", "--set", "mlp.width=48", "--out", tmp_path / "m.pt", "--json")
    assert cli("mtid", "train", "--data", recordings, *flags).json["model"] == "mlp"
    assert assert_exports_and_plans(tmp_path / "m.pt", recordings, "Sigmoid")["macc"] > 75
    del KINDS["mlp"]
    with pytest.raises(CheckpointError, match="no model 'mlp'"):
        load_model(tmp_path / "m.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scores: scores.reshape(len(scores), 3, -1) + torch.zeros(len(scores), 1, 1), "len"),
        (lambda scores: scores if scores.shape[0] < 5 else scores + 1, "branches on its data"),
        (lambda scores: scores + torch.lgamma(scores.abs() + 1), "cannot export.*lgamma"),
    ],
)
def test_what_a_trace_cannot_follow_is_refused_in_any_precision(
    mlp, recordings, tmp_path, monkeypatch, change, message
):
    train(recordings, 3, tmp_path / "m.pt", model="mlp", train_steps=1)
    logits = MlpPlanner.logits
    monkeypatch.setattr(MlpPlanner, "logits", lambda *inputs: change(logits(*inputs)))
    with pytest.raises(ExportError, match=message):
        export_bundle(tmp_path / "m.pt", precisions=["fp16"])
