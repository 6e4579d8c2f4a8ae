"""One run of a task on a robot: its camera, its goal, and the steps done and ruled out."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from mtid_runtime.core.arrays import Floats
from mtid_runtime.errors import CameraError, InputError
from mtid_runtime.planner import Planner
from mtid_runtime.routing.query import Run
from mtid_runtime.routing.route import Route
from mtid_runtime.vision.rolling import MAX_GAP, RollingBuffer

MAX_AGE = 2.0
MAX_FRAME_PIXELS = 10_000_000  # for frames that arrive compressed; 4K has 8.3 million
NEW_RUN = Run(done=())

T = TypeVar("T")


class Session:
    """Any number of threads may share one. A change that is refused changes nothing.

    `progress` is replaced at every change, so one that was read earlier stays as it was.
    """

    def __init__(
        self, planner: Planner, *, max_age: float | None = MAX_AGE, max_gap: float | None = MAX_GAP
    ) -> None:
        self.planner, self.progress = planner, NEW_RUN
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
            self.progress = self.planner.router.queries.change(self.progress, **changes)

    def reset(self, **settings: Any) -> None:
        """Begin a run in which nothing is done or avoided, unless `settings` say otherwise."""
        with self._lock:
            self.progress = self.planner.router.queries.change(NEW_RUN, **settings)

    def route(
        self, start: ArrayLike | None = None, *, length: int | None = None, top: int = 3
    ) -> Route:
        """The route from `start`, or from the camera's scene."""
        if start is None:
            return self.from_camera(lambda scene: self.route(scene, length=length, top=top))
        router = self.planner.router
        return router.route(start, router.queries.make(self.progress, length=length, top=top))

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
