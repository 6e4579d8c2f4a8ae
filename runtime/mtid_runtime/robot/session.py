"""One run of a task on a robot: its camera, its goal, and the steps done and ruled out."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import as_observation
from mtid_runtime.core.vocabulary import task_id
from mtid_runtime.errors import CameraError, InputError
from mtid_runtime.planner import Planner
from mtid_runtime.routing.route import Route
from mtid_runtime.routing.router import MAX_NAMES
from mtid_runtime.vision.rolling import MAX_GAP, RollingBuffer

MAX_AGE = 2.0
MAX_FRAME_PIXELS = 10_000_000  # for frames that arrive compressed; 4K has 8.3 million

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Progress:
    """The arguments of `Planner.route` that last from one route to the next."""

    goal: str | Floats | None = None
    task: str | None = None
    done: tuple[str, ...] | None = ()
    avoid: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        goal = self.goal if isinstance(self.goal, str | None) else self.goal.tolist()
        return vars(self) | {"goal": goal}


class Session:
    """Any number of threads may share one. A change that is refused changes nothing.

    `progress` is replaced at every change, so one that was read earlier stays as it was.
    """

    def __init__(
        self, planner: Planner, *, max_age: float | None = MAX_AGE, max_gap: float | None = MAX_GAP
    ) -> None:
        self.planner, self.progress = planner, Progress()
        self._lock = threading.RLock()
        self._camera = None
        if planner.manifest.encoder is not None:
            self._camera = planner.vision.rolling_buffer(
                background=True, max_age=max_age, max_gap=max_gap
            )

    @property
    def camera(self) -> RollingBuffer:
        """Without an encoder in the bundle, this raises the error that says how to get one."""
        return self._camera or self.planner.vision.rolling_buffer()

    def add_frame(self, frame: ArrayLike, timestamp: float) -> None:
        """As `camera.add`, but a clock that jumps back is taken for a camera that has restarted."""
        try:
            self.camera.add(frame, timestamp)
        except CameraError:
            self.camera.clear()
            self.camera.add(frame, timestamp)

    def mark_done(self, step: str) -> None:
        with self._lock:
            if self.progress.done is None:
                raise InputError("The history is unknown, so no step can join it. Set done first.")
            self.update(done=(*self.progress.done, step))

    def avoid(self, step: str) -> None:
        with self._lock:
            self.update(avoid=(*self.progress.avoid, step))

    def update(self, **changes: Any) -> None:
        """Replace any of `goal`, `task`, `done` and `avoid`, given as to `Planner.route`."""
        with self._lock:
            self.progress = self._checked(dataclasses.replace(self.progress, **changes))

    def reset(self, **settings: Any) -> None:
        """Begin a run in which nothing is done or avoided, unless `settings` say otherwise."""
        with self._lock:
            self.progress = self._checked(Progress(**settings))

    def route(
        self, start: ArrayLike | None = None, *, length: int | None = None, top: int = 3
    ) -> Route:
        """The route from `start`, or from the camera's scene."""
        if start is None:
            return self.from_camera(lambda scene: self.route(scene, length=length, top=top))
        return self.planner.route(start, length=length, top=top, **vars(self.progress))

    def from_camera(self, ask: Callable[[Floats], T]) -> T:
        """What `ask` makes of the camera's scene, provided that the scene is still fresh then."""
        camera = self.camera
        age, asked = camera.age, time.monotonic()
        answer = ask(camera.observation())
        waited = time.monotonic() - asked
        if camera.max_age is not None and age + waited > camera.max_age:
            raise CameraError(
                f"The scene went stale in the {waited:.1f} s that the answer took; max_age is "
                f"{camera.max_age:g} s. If the camera is running, raise max_age or use a faster "
                "back end."
            )
        return answer

    def close(self) -> None:
        """Stop the camera's thread. The planner stays open."""
        if self._camera is not None:
            self._camera.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, progress: Progress) -> Progress:
        router, goal, task = self.planner.router, progress.goal, progress.task
        if isinstance(goal, str):
            (goal,) = self._names([goal], "goal")
        elif goal is not None:
            goal = as_observation(goal, self.planner.manifest.observation_dim, "goal").copy()
        if task is not None:
            task_id(router.knowledge.tasks, task)
        done = None if progress.done is None else self._names(progress.done, "done")
        return Progress(
            goal, task, done, tuple(dict.fromkeys(self._names(progress.avoid, "avoid")))
        )

    def _names(self, names: Iterable[str], argument: str) -> tuple[str, ...]:
        if isinstance(names, str) or not isinstance(names, Iterable):
            raise InputError(f"{argument} must be a list of steps' names, not {names!r}.")
        if argument == "done" and isinstance(names, Set):
            raise InputError("done must list the steps in order, which a set does not keep.")
        router, given = self.planner.router, tuple(names)
        if len(given) > MAX_NAMES:
            raise InputError(f"{argument} may hold {MAX_NAMES:,} steps. Reset between runs.")
        return tuple(router.knowledge.steps[router.names.ids(name, argument)[0]] for name in given)
