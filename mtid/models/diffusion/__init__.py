"""MTID, and PDPP as MTID without interpolation or mask: their settings and presets."""

import reprlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from mtid.config import MAX_LAYERS, MAX_WIDTH, Config, Counts, StageConfig, check_heads, setting
from mtid.models.kind import Kind, PresetName, Settings, compact_stage, compact_width, schedule
from mtid.problem import Problem
from mtid_runtime.core.records import Record

if TYPE_CHECKING:
    from mtid.models.base import PlannerModel


@dataclass(frozen=True)
class ClassifierConfig(Record):
    kind: Literal["transformer", "mlp"] = setting("transformer", "MTID's classifier, or PDPP's")
    width: int = setting(1024, "Width of the transformer", MAX_WIDTH, ge=2)
    layers: int = setting(4, "Transformer layers", MAX_LAYERS, ge=1)
    heads: int = setting(4, "Attention heads", ge=1)
    feed_forward_ratio: int = setting(4, "Feed-forward width over the width", 64, ge=1)
    dropout: float = setting(0.4, "Dropout rate", ge=0, lt=1)

    def __post_init__(self) -> None:
        check_heads(self.width, self.heads)


@dataclass(frozen=True)
class InterpolationConfig(Record):
    enabled: bool = setting(True, "Whether the U-Net attends to interpolated features")
    encoder_layers: int = setting(2, "Layers that encode start and goal", MAX_LAYERS, ge=0)
    encoder_relu: bool = setting(True, "Whether a ReLU follows each of them")
    tau: float = setting(1.0, "Initial tau of Eq. 6")
    layers: int = setting(6, "Transformer layers over the blends", MAX_LAYERS, ge=0)
    heads: int = setting(8, "Attention heads, reduced to a divisor of the observation", ge=1)
    feed_forward: int = setting(2048, "Feed-forward width", 4 * MAX_WIDTH, ge=1)
    dropout: float = setting(0.1, "Dropout rate", ge=0, lt=1)
    attention: Literal["across", "self"] = setting("across", "self is how released models plan")


@dataclass(frozen=True)
class UNetConfig(Record):
    width: int = setting(256, "Base number of channels", MAX_WIDTH, ge=4, multiple_of=2)
    multipliers: Counts = setting((1, 2, 4), "Each level's channels over the base")
    groups: int = setting(32, "Most groups of a group normalisation", ge=1)
    min_group_channels: int = setting(8, "Smallest group; below 8, FP16 suffers", ge=1)
    heads: int = setting(4, "Heads of the cross-attention", ge=1)
    feed_forward_ratio: int = setting(4, "Feed-forward width over the channels", 64, ge=1)

    def __post_init__(self) -> None:
        if len(self.multipliers) != 3 or not all(1 <= n <= MAX_WIDTH for n in self.multipliers):
            given = reprlib.repr(self.multipliers)
            raise ValueError(f"multipliers must be three of 1 to 16,384, not {given}")
        check_heads(self.width, self.heads)

    def groups_for(self, channels: int) -> int:
        most = max(1, min(self.groups, channels // self.min_group_channels))
        return next(groups for groups in range(most, 0, -1) if channels % groups == 0)


@dataclass(frozen=True)
class ProcessConfig(Record):
    steps: int = setting(250, "Diffusion steps in training", 10_000, ge=10)
    mask: Literal["init", "iteration", "none"] = setting("init", "When the task's mask applies")
    mask_training_noise: bool = setting(True, "Whether the noise is masked in training too")
    process: Literal["ddim", "noise", "deterministic"] = setting("ddim", "DDIM, or a baseline")


@dataclass(frozen=True)
class DiffusionConfig(Config):
    classifier: ClassifierConfig = ClassifierConfig()
    interpolation: InterpolationConfig = InterpolationConfig()
    unet: UNetConfig = UNetConfig()
    diffusion: ProcessConfig = ProcessConfig()
    train_classifier: StageConfig = StageConfig(
        steps=5000, learning_rate=1e-4, warmup=500, halve_at=(2500, 4000)
    )


# Appendix A.4. The defaults are CrossTask's.
_PAPER_BY_DATASET: dict[str, Settings] = {
    "coin": {
        "diffusion.steps": 300,
        "unet.width": 512,
        "classifier.width": 2048,
        "classifier.dropout": 0.7,
        **schedule("train", 30_000, 1e-5, 5000, 12_500, 20_000, 27_500),
    },
    "niv": {"diffusion.steps": 50, **schedule("train", 5000, 3e-4, 1000, 2666, 4332)},
}
_PDPP: Settings = {
    "classifier.kind": "mlp",
    "interpolation.enabled": False,
    "diffusion.steps": 200,
    "diffusion.mask": "none",
    "loss.weights": "ends",
    "loss.w0": 10.0,
    "loss.rho": 1.0,
}


def _preset(preset: PresetName, dataset: str, steps: int) -> Settings:
    if preset == "paper":
        return _PAPER_BY_DATASET.get(dataset, {})
    width = compact_width(preset, steps)
    updates = 300 if preset == "tiny" else 3000 if steps > 64 else 1200
    return {
        "classifier.width": width,
        "classifier.layers": 1,
        "classifier.dropout": 0.1,
        "interpolation.layers": 1,
        "interpolation.feed_forward": 2 * width,
        "unet.width": width,
        "unet.multipliers": (1, 1, 1),
        "unet.feed_forward_ratio": 2,
        **compact_stage("train", updates, 2e-3),
        **compact_stage("train_classifier", updates // 2, 1e-3),
    }


def _build(config: DiffusionConfig, problem: Problem) -> "PlannerModel":
    from mtid.models.diffusion.planner import DiffusionPlanner

    return DiffusionPlanner(config, problem)


MTID = Kind(DiffusionConfig, _preset, _build)
PDPP = Kind(DiffusionConfig, lambda *wanted: _preset(*wanted) | _PDPP, _build)
