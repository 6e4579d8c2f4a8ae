"""Rules about tasks, steps and sizes that checkpoints and bundles share."""

import difflib
import reprlib
import unicodedata
from collections.abc import Sequence

from mtid_runtime.core.limits import check_horizon
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.errors import InputError


def check_sizes(
    horizon: int,
    observation_dim: int,
    tasks: Sequence[str],
    steps: Sequence[str],
    task_mask: Sequence[Sequence[int]],
) -> None:
    """Raise ValueError unless these describe a possible planner."""
    check_horizon(horizon)
    if observation_dim < 1 or observation_dim % OBSERVATION_SECONDS:
        raise ValueError(f"observation_dim must be a positive multiple of 3, not {observation_dim}")
    if not steps:
        raise ValueError("steps must not be empty")
    if len(task_mask) != len(tasks) or any(not 0 <= i < len(steps) for m in task_mask for i in m):
        raise ValueError("task_mask must list known step ids for each task")


def task_id(tasks: Sequence[str], name: object) -> int:
    """The id of a task that a user named."""
    if not tasks:
        raise InputError("This model plans without tasks. Leave the task out.")
    for spelling in (name, unicodedata.normalize("NFC", name)) if isinstance(name, str) else ():
        if spelling in tasks:
            return tasks.index(spelling)
    shown = tasks if len(tasks) <= 20 else difflib.get_close_matches(str(name), tasks, 5, 0)
    raise InputError(
        f"Unknown task {name!r}. {'Known' if shown is tasks else 'The closest'} tasks: "
        f"{', '.join(map(repr, shown))}."
    )


class StepNames:
    """Finds the steps that a user named. A benchmark may give several steps one name."""

    def __init__(self, steps: Sequence[str]) -> None:
        self._steps = steps
        self.ids: dict[str, list[int]] = {}
        for index, name in enumerate(steps):
            self.ids.setdefault(name, []).append(index)
        self.ambiguous = len(self.ids) < len(steps)

    def spelling(self, name: object, argument: str) -> str:
        """The name as it is in `ids`."""
        if not isinstance(name, str):
            raise InputError(f"{argument} takes names of steps, not {reprlib.repr(name)}.")
        if ids := self.ids.get(name) or self.ids.get(unicodedata.normalize("NFC", name).strip()):
            return self._steps[ids[0]]
        shown = name[:200]
        nearest = ", ".join(map(repr, difflib.get_close_matches(shown, self.ids, 3, 0)))
        raise InputError(f"Unknown step {shown!r} in {argument}. The closest steps: {nearest}.")
