"""The settings that all planners have, by section. `--set SECTION.KEY=VALUE` changes one.

A planner kind adds its own sections in a subclass of `Config`. Defaults are the paper's.
"""

import dataclasses
import difflib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt

from mtid_runtime.core.records import Record, field_schemas, from_plain
from mtid_runtime.errors import InputError

T = TypeVar("T")
_Config = TypeVar("_Config", bound="Config")
WindowSetting = Literal["pdpp", "kepp", "before"]
MAX_WIDTH, MAX_LAYERS = 16_384, 64


def _as_list(value: object) -> object:
    """On the command line a list may omit its brackets, or hold one number."""
    if isinstance(value, str):
        return [item for item in value.strip("[]()").split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


Counts = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_as_list)]


def setting(default: T, meaning: str, limit: int | None = None, **bounds: float) -> T:
    """A field, with pydantic's `bounds`. `limit` binds new values only, never a stored model's."""
    facts = {"description": meaning, "json_schema_extra": {"limit": limit}, **bounds}
    return dataclasses.field(default=default, metadata=facts)


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"heads must divide the width of {width}, which {heads} does not")


def default_window(dataset: str) -> WindowSetting:
    """A robot sees only the seconds before it acts. The benchmarks keep the papers' setting."""
    return "before" if dataset == "recordings" else "pdpp"


@dataclass(frozen=True)
class DataConfig(Record):
    """How a dataset is read. Without a `window`, that is the default of the dataset's kind."""

    window: WindowSetting | None = None
    standardise: bool = setting(False, "Centre each column, and divide by one deviation")
    split_seed: int = setting(0, "Seed of the holdout, and of the split if the dataset has none")
    holdout: float = setting(0.0, "Share of training videos to use as the test split", ge=0, lt=1)
    shift: float = setting(
        0.0, "Also train on boundaries moved by this share of a step", ge=0, le=1
    )
    crosstask_steps: Literal[105, 133] = setting(105, "105 if tasks share steps of one name")
    crosstask_features: Literal["auto", "s3d", "original"] = setting("auto", "Which ones to read")


@dataclass(frozen=True)
class ModelDataConfig(DataConfig):
    """A model has one window, whatever data it meets later."""

    window: WindowSetting = setting("before", "Which seconds are observed")


@dataclass(frozen=True)
class LossConfig(Record):
    weights: Literal["gradient", "ends", "uniform"] = setting("gradient", "Weights by position")
    w0: float = setting(7.0, "Weight of the first and the last position", ge=0)
    rho: float = setting(1.3, "Weight of the steps that rho_on names", ge=0)
    rho_on: Literal["task", "others"] = setting("task", "The task's own steps, or the others")
    focal_gamma: float = setting(1.5, "Exponent of Skip-Plan's focal loss", ge=0)


@dataclass(frozen=True)
class StageConfig(Record):
    """How one network is optimised."""

    steps: int = setting(20_000, "Number of updates", 10**9, ge=1)
    batch_size: int = setting(256, "Windows in an update, over all processes", 10**6, ge=1)
    optimizer: Literal["adam", "sgd"] = setting("adam", "The optimiser")
    learning_rate: float = setting(5e-4, "The rate after warm-up", ge=0)
    momentum: float = setting(0.9, "SGD's momentum", ge=0, lt=1)
    weight_decay: float = setting(0.0, "L2 penalty on the weights", ge=0)
    warmup: int = setting(3333, "Updates over which the rate rises from zero", 10**9, ge=0)
    halve_at: Counts = setting((8333, 13_333, 18_333), "Updates at which the rate halves")
    clip_norm: float | None = setting(None, "Cap on the gradient's norm", ge=0)
    ema_decay: float = setting(0.995, "Decay of the weights' moving average", ge=0, lt=1)
    ema_every: int = setting(10, "Updates between changes of that average", ge=1)
    ema_from: int = setting(400, "Update at which that average starts", ge=0)
    observation_dropout: float = setting(0.0, "Share of observed values to drop", ge=0, lt=1)
    observation_noise: float = setting(0.0, "Deviation of noise on scaled observations", ge=0)


@dataclass(frozen=True)
class GuideConfig(Record):
    landmarks: Annotated[int, Field(ge=8, le=8192)] = 1536
    """The most training observations that a new one is compared with. Many steps make it fewer."""
    components: Annotated[int, Field(ge=1, le=2048)] = 192
    """The most principal components of the features that are kept."""
    ridge: Annotated[float, Field(ge=0.001, le=1000)] = 0.3
    """The penalty of the regression from observations to steps; more gives smoother evidence."""
    shift: Annotated[float, Field(ge=0, le=1)] = 0.3
    """How far into a step its boundaries are shifted for extra examples, as a share of it."""
    folds: Annotated[int, Field(ge=2, le=20)] = 5
    """Groups of videos that are held out in turn, to weigh the evidence and to calibrate."""


@dataclass(frozen=True)
class RunConfig(Record):
    """Settings that may change when a run is resumed."""

    save_every: int = setting(1000, "Updates between saves of the resume file", ge=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "auto: mixed on CUDA only")


@dataclass(frozen=True)
class Config(Record):
    model: str = "mtid"
    data: ModelDataConfig = ModelDataConfig()
    loss: LossConfig = LossConfig()
    train: StageConfig = StageConfig()
    guide: GuideConfig = GuideConfig()
    run: RunConfig = RunConfig()

    def settings(self) -> dict[str, Any]:
        """Every `--set` key with its value."""
        sections = {name: s for name, s in vars(self).items() if isinstance(s, Record)}
        return {
            f"{name}.{k}": value for name, s in sections.items() for k, value in vars(s).items()
        }

    def facts(self, name: str) -> dict[str, Any]:
        """A key's JSON Schema: its `description`, and any `enum` and `limit`."""
        if name not in (known := self.settings()):
            close = [key for key in known if key.startswith(name.partition(".")[0] + ".")]
            close = close or [key for key in known if name in key]
            close = close or difflib.get_close_matches(name, known)
            hint = f"Did you mean one of {', '.join(close)}? " if close else ""
            raise InputError(f"There is no setting {name!r}. {hint}`mtid settings` lists them all.")
        section, key = name.split(".")
        record: type = type(getattr(self, section))
        return dict(field_schemas(record)[key])

    def updated(self: _Config, settings: Mapping[str, object]) -> _Config:
        plain = dataclasses.asdict(self)
        limits = {name: self.facts(name).get("limit") for name in settings}
        for name, value in settings.items():
            section, key = name.split(".")
            plain[section][key] = value
        try:
            config = from_plain(type(self), plain)
        except ValueError as error:
            raise InputError(f"Setting {error}.") from None
        for name, value in config.settings().items():
            if (limit := limits.get(name)) and value > limit:
                raise InputError(f"Setting {name} must be at most {limit:,}, not {value}.")
        return config


def parse_settings(assignments: Iterable[str]) -> dict[str, object]:
    """Read `KEY=VALUE` texts. Values are JSON or bare words."""
    settings: dict[str, object] = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as unet.width=128.")
        try:
            settings[name] = json.loads(text.lower())
        except ValueError:
            settings[name] = text
    return settings
