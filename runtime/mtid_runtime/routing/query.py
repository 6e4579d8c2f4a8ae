"""What a caller asks of a route, and the one place where it is checked.

Python, `mtid-plan`, `Session`, HTTP and ROS 2 all make their queries with a `QueryMaker`, so
whatever holds one may trust it: its names are the guide's own spellings.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.limits import MAX_LENGTH, check_range
from mtid_runtime.core.observations import as_observation
from mtid_runtime.core.vocabulary import StepNames, task_id
from mtid_runtime.errors import InputError

MAX_TOP = 100
MAX_NAMES = 10_000  # in each of `done`, `avoid` and `skip`


@dataclass(frozen=True, eq=False)
class Run:
    """The part of a query that lasts from one route to the next."""

    goal: Floats | str | None = None  # an observation (O,), the last step, or the task's end
    task: str | None = None  # None has it recognised
    done: tuple[str, ...] | None = None  # in order; None if the history is unknown
    avoid: tuple[str, ...] = ()  # cannot be done
    skip: tuple[str, ...] = ()  # count as met, though not done


@dataclass(frozen=True, eq=False)
class RouteQuery(Run):
    """Every argument of `Planner.route` but the start, which a camera gives at the last moment."""

    length: int | None = None  # None for as many steps as it takes
    top: int = 3


class QueryMaker:
    """Checks arguments against one guide's tasks and steps, and its observations' width."""

    def __init__(self, tasks: tuple[str, ...], steps: StepNames, observation_dim: int) -> None:
        self._tasks, self._steps, self._width = tasks, steps, observation_dim

    def make(self, run: Run | None = None, /, **arguments: Any) -> RouteQuery:
        """A query of `arguments`. Those left out are the run's, and are not checked again."""
        lasting = {} if run is None else vars(run)
        return RouteQuery(**lasting | self._checked(arguments))

    def change(self, run: Run, /, **arguments: Any) -> Run:
        return dataclasses.replace(run, **self._checked(arguments))

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: self._check(name, value) for name, value in arguments.items()}

    def _check(self, argument: str, value: Any) -> object:
        match argument:
            case "goal" | "task" | "done" | "length" if value is None:
                return None
            case "goal" if isinstance(value, str):
                return self._steps.spelling(value, "goal")
            case "goal":  # a copy, since the caller may reuse the array during a run
                return as_observation(value, self._width, "goal").copy()
            case "task":
                return self._tasks[task_id(self._tasks, value)]
            case "done":
                return self._names(value, "done")
            case "avoid" | "skip":
                return tuple(dict.fromkeys(self._names(value, argument)))
            case "length":
                return check_range("length", value, 1, MAX_LENGTH)
            case "top":
                return check_range("top", value, 1, MAX_TOP)
        raise TypeError(f"A route has no argument {argument!r}.")

    def _names(self, names: object, argument: str) -> tuple[str, ...]:
        given = names if isinstance(names, list | tuple) else _listed(names, argument)
        if len(given) > MAX_NAMES:
            raise InputError(
                f"{argument} has too many names; the limit is {MAX_NAMES:,}. Reset it between runs."
            )
        return tuple([self._steps.spelling(name, argument) for name in given])


def _listed(names: object, argument: str) -> list[object]:
    """Any other collection of names, read no further than just past the limit."""
    if argument == "done" and isinstance(names, Set):
        raise InputError("done must be a list of step names in order, not a set.")
    if isinstance(names, str | bytes | Mapping) or not isinstance(names, Iterable):
        example = f", such as [{names!r}]" if isinstance(names, str) else ""
        raise InputError(
            f"{argument} must be a list of step names{example}, not a {type(names).__name__}."
        )
    return list(itertools.islice(names, MAX_NAMES + 1))
