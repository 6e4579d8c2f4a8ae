"""The planner kinds by name, and their configurations."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, get_args

from mtid.config import Config, default_window
from mtid.models import diffusion, skip_plan
from mtid.models.kind import Kind, PresetName
from mtid.problem import Problem
from mtid_runtime.core.records import from_plain
from mtid_runtime.errors import InputError

if TYPE_CHECKING:
    from mtid.models.base import PlannerModel


def _guide_alone(config: Config, problem: Problem) -> "PlannerModel":
    from mtid.models.guide_alone import GuidePlanner

    return GuidePlanner(config, problem)


KINDS: dict[str, Kind] = {
    "mtid": diffusion.MTID,
    "pdpp": diffusion.PDPP,
    "skip-plan": skip_plan.SKIP_PLAN,
    "guide": Kind(Config, lambda *_: {}, _guide_alone),
}


def kind_of(model: str) -> Kind:
    if model not in KINDS:
        raise InputError(f"There is no model {model!r}; choose from {', '.join(KINDS)}.")
    return KINDS[model]


def own_keys(model: str) -> list[str]:
    """The `--set` keys that have an effect on this kind."""
    return list(kind_of(model).settings().settings())


def read_config(plain: Mapping[str, Any]) -> Config:
    """A configuration has every kind's sections, so one list of settings can serve them all.

    A stored one may also have those of a kind that is not registered here, which it never used.
    """
    kind_of(plain["model"])
    classes: dict[type, None] = dict.fromkeys(kind.settings for kind in KINDS.values())
    joined = _joined(*classes)
    return from_plain(joined, {k: v for k, v in plain.items() if hasattr(joined, k)}, "config")


def default_config(model: str = "mtid", settings: Mapping[str, object] | None = None) -> Config:
    return read_config({"model": model}).updated(settings or {})


def default_preset(dataset: str) -> PresetName:
    return "small" if dataset == "recordings" else "paper"


def preset_config(
    model: str,
    preset: PresetName | None,
    dataset: str,
    vocabulary_size: int,
    settings: Mapping[str, object] | None = None,
) -> Config:
    """A preset, or the dataset's default one, with `settings` on top."""
    preset = preset or default_preset(dataset)
    if preset not in get_args(PresetName):
        raise InputError(f"There is no preset {preset!r}; choose tiny, small or paper.")
    wanted, own = (preset, dataset, vocabulary_size), own_keys(model)
    presets = (kind.preset(*wanted) for kind in reversed(KINDS.values()))
    unused = {key: value for values in presets for key, value in values.items() if key not in own}
    chosen = {**unused, "data.window": default_window(dataset), **kind_of(model).preset(*wanted)}
    return default_config(model, {**chosen, **(settings or {})})


@cache
def _joined(*sections: type[Config]) -> type[Config]:
    # A class made at run time has no name to be pickled by.
    by_value = {"__reduce__": lambda self: (read_config, (dataclasses.asdict(self),))}
    bases = sorted(sections, key=lambda base: -len(base.__mro__))  # subclasses first
    return dataclasses.make_dataclass(
        "Config", [], bases=(*bases,), namespace=by_value, frozen=True
    )
