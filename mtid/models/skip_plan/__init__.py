"""Skip-Plan (Li et al., 2023): its settings and presets."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mtid.config import MAX_LAYERS, MAX_WIDTH, Config, check_heads, setting
from mtid.models.kind import Kind, PresetName, Settings, compact_stage, compact_width, schedule
from mtid.problem import Problem
from mtid_runtime.core.records import Record

if TYPE_CHECKING:
    from mtid.models.base import PlannerModel


@dataclass(frozen=True)
class DecoderConfig(Record):
    width: int = setting(1024, "Width of the decoders", MAX_WIDTH, ge=2)
    layers: int = setting(1, "Layers of each decoder", MAX_LAYERS, ge=1)
    heads: int = setting(16, "Attention heads", ge=1)
    feed_forward: int = setting(1024, "Feed-forward width", 4 * MAX_WIDTH, ge=1)
    dropout: float = setting(0.1, "Dropout rate", ge=0, lt=1)

    def __post_init__(self) -> None:
        check_heads(self.width, self.heads)


@dataclass(frozen=True)
class SkipPlanConfig(Config):
    skip_plan: DecoderConfig = DecoderConfig()


def _preset(preset: PresetName, dataset: str, steps: int) -> Settings:
    if preset == "paper":
        return {
            "train.optimizer": "sgd",
            "train.batch_size": 16,
            "train.weight_decay": 1e-4,
            "train.clip_norm": 5.0,
            **schedule("train", 100_000, 0.02, 0, 40_000, 60_000, 80_000),
        }
    # It has no noise of its own, so it gets more than a diffusion model, and longer to learn.
    return {
        "skip_plan.width": 2 * compact_width(preset, steps),
        "skip_plan.feed_forward": 2 * compact_width(preset, steps),
        "skip_plan.heads": 4,
        **compact_stage("train", 300 if preset == "tiny" else 3600, 2e-3),
        "train.observation_dropout": 0.5,
        "train.observation_noise": 0.5,
    }


def _build(config: SkipPlanConfig, problem: Problem) -> "PlannerModel":
    from mtid.models.skip_plan.planner import SkipPlanner

    return SkipPlanner(config, problem)


SKIP_PLAN = Kind(SkipPlanConfig, _preset, _build)
