"""The presets `tiny`, `small` and `paper`, as settings over the defaults in `config`."""

from collections.abc import Mapping
from typing import Literal

from mtid.config import Config, ModelName
from mtid.data.catalog import DatasetKind
from mtid_runtime.errors import InputError

PresetName = Literal["tiny", "small", "paper"]
Settings = dict[str, object]


def _schedule(section: str, steps: int, rate: float, warmup: int, *halve_at: int) -> Settings:
    return {
        f"{section}.steps": steps,
        f"{section}.learning_rate": rate,
        f"{section}.warmup": warmup,
        f"{section}.halve_at": halve_at,
    }


# Appendix A.4. The defaults are CrossTask's.
_PAPER_BY_DATASET: dict[DatasetKind, Settings] = {
    "coin": {
        "diffusion.steps": 300,
        "unet.width": 512,
        "classifier.width": 2048,
        "classifier.dropout": 0.7,
        **_schedule("train", 30_000, 1e-5, 5000, 12_500, 20_000, 27_500),
    },
    "niv": {"diffusion.steps": 50, **_schedule("train", 5000, 3e-4, 1000, 2666, 4332)},
}

_PAPER_SKIP_PLAN: Settings = {
    "train.optimizer": "sgd",
    "train.batch_size": 16,
    "train.weight_decay": 1e-4,
    "train.clip_norm": 5.0,
    **_schedule("train", 100_000, 0.02, 0, 40_000, 60_000, 80_000),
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


def _compact_stage(section: str, steps: int, rate: float) -> Settings:
    return {
        **_schedule(section, steps, rate, steps // 20, *(steps * n // 10 for n in (6, 8, 9))),
        f"{section}.batch_size": 64,
        f"{section}.clip_norm": 1.0,
        f"{section}.ema_decay": 0.9,
        f"{section}.ema_every": 5,
        f"{section}.ema_from": steps // 2,
        f"{section}.observation_dropout": 0.3,
    }


def _compact(model: ModelName, preset: PresetName, vocabulary_size: int) -> Settings:
    """A model for a CPU. The head cannot separate many more steps than it has channels."""
    small = preset == "small"
    width = next((width for width in (32, 64, 128, 256) if width >= vocabulary_size), 512)
    width = max(width, 64) if small else width
    updates = (3000 if vocabulary_size > 64 else 1200) if small else 300
    regularisation: Settings = {}
    if model == "skip-plan":  # it has no noise of its own, so it gets more, and longer to learn
        regularisation = {"train.observation_dropout": 0.5, "train.observation_noise": 0.5}
        updates = 3600 if small else updates
    return {
        "data.standardise": True,
        "classifier.width": width,
        "classifier.layers": 1,
        "classifier.dropout": 0.1,
        "interpolation.layers": 1,
        "interpolation.feed_forward": 2 * width,
        "unet.width": width,
        "unet.multipliers": (1, 1, 1),
        "unet.feed_forward_ratio": 2,
        "skip_plan.width": 2 * width,
        "skip_plan.heads": 4,
        "skip_plan.feed_forward": 2 * width,
        "run.save_every": 100,
        **_compact_stage("train", updates, 2e-3),
        **_compact_stage("train_classifier", updates // 2, 1e-3),
        **regularisation,
    }


def preset_config(
    model: ModelName,
    preset: PresetName | None,
    dataset: DatasetKind,
    vocabulary_size: int,
    settings: Mapping[str, object] | None = None,
) -> Config:
    """A preset with `settings` on top. The default: `paper` for benchmarks, else `small`."""
    preset = preset or ("small" if dataset == "recordings" else "paper")
    if preset == "paper":
        values = _PAPER_SKIP_PLAN if model == "skip-plan" else _PAPER_BY_DATASET.get(dataset, {})
    elif preset in ("tiny", "small"):
        values = _compact(model, preset, vocabulary_size)
    else:
        raise InputError(f"There is no preset {preset!r}; choose tiny, small or paper.")
    return Config(model).updated(
        {**values, **(_PDPP if model == "pdpp" else {}), **(settings or {})}
    )
