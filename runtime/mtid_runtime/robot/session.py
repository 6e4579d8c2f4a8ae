"""One robot's runs of a task: its camera, its goal, and the steps done and ruled out."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from numpy.typing import ArrayLike

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS, as_observation, as_row
from mtid_runtime.errors import CameraError, InputError, MtidError, NoRunError
from mtid_runtime.planner import Planner
from mtid_runtime.robot.events import Change, Event, Sighting
from mtid_runtime.robot.given_rows import GivenRows
from mtid_runtime.robot.journal.format import BundleRecord
from mtid_runtime.robot.journal.writer import Journal, RunLog
from mtid_runtime.robot.run_state import NEW_RUN, Id, RunState
from mtid_runtime.routing.query import Run
from mtid_runtime.routing.route import Route
from mtid_runtime.vision.pixels import Channels
from mtid_runtime.vision.rolling import MAX_AGE, MAX_GAP, RollingBuffer

if TYPE_CHECKING:
    from mtid_runtime import Belief

DEFAULT_NAME = "default"
MAX_NAME_LENGTH = 64
SNAPSHOT_EVERY = 200  # events; a restart goes through about this many

T = TypeVar("T")


class Session:
    """Any number of threads may share one. A change that is refused changes nothing.

    So does one that repeats an `id` of the same run. `progress` and `belief` are replaced at every
    change, so one that was read earlier stays as it was.

    With `follow`, the camera tells what is done. With a `journal`, the open run of this `name`
    comes back. Otherwise a run begins at once or, with `wait_for_reset`, at the first `reset`.
    """

    def __init__(
        self,
        planner: Planner,
        *,
        max_age: float | None = MAX_AGE,
        max_gap: float | None = MAX_GAP,
        noiseless: bool = False,
        clock: Callable[[], float] | None = None,
        follow: bool = False,
        journal: str | Path | Journal | None = None,
        name: str = DEFAULT_NAME,
        wait_for_reset: bool = False,
    ) -> None:
        self.planner, self.name = planner, check_name(name)
        self.belief: Belief | None = None
        self.not_resumed: str | None = None  # why the journal's open run did not come back
        self.resumed = False
        self._follow, self._max_age = follow, max_age
        self._lock = threading.RLock()  # never held while the camera is waited for
        self._state: RunState | None = None
        self._rows = GivenRows(max_age)
        self._resumed_at: float | None = None  # until the stream goes on
        self._snapshot_at = 0  # a position in the run
        self._camera = None
        with ExitStack() as stack:
            self.journal = journal if isinstance(journal, Journal | None) else None
            if not isinstance(journal, Journal | None):
                self.journal = stack.enter_context(Journal(journal))
            self._log = None
            if self.journal is not None:
                self._log = self.journal.claim(self.name, BundleRecord.of(planner.manifest))
                stack.callback(self._log.release)
            if planner.manifest.encoder is not None and planner.vision.takes_live_camera:
                self._camera = planner.vision.rolling_buffer(
                    background=True,
                    max_age=max_age,
                    max_gap=max_gap,
                    noiseless=noiseless,
                    clock=clock,
                )
                stack.enter_context(self._camera)
            self._resume()
            if not (self.resumed or self.not_resumed or wait_for_reset):
                self.reset()
            self._resources = stack.pop_all()

    @property
    def camera(self) -> RollingBuffer:
        """If the bundle cannot take a live camera, this raises the error that says why."""
        return self._camera or self.planner.vision.rolling_buffer()

    @property
    def running(self) -> bool:
        return self._state is not None

    @property
    def progress(self) -> Run:
        """What the run has been told. What the camera has shown is in `belief`."""
        state = self._state
        return NEW_RUN if state is None else state.progress

    @property
    def live(self) -> bool:
        """Whether fresh frames or rows come. While none do, `belief` is that of the last ones."""
        if self._has_rows():
            return self._rows.problem is None
        return self._camera is not None and self._camera.ready

    def add_frame(
        self, frame: ArrayLike, timestamp: float, *, channels: Channels = "rgb", source: str = ""
    ) -> None:
        self.camera.add(frame, timestamp, channels=channels, source=source)

    def add_row(self, row: ArrayLike, timestamp: float) -> None:
        """One second of features, in place of frames. A repeat of a `timestamp` is dropped."""
        manifest = self.planner.manifest
        if manifest.window != "before":
            raise InputError(
                f"This model was trained with the {manifest.window} window, so it expects to see "
                "its next step under way, and live rows show only what came before. Train it "
                "again with --window before."
            )
        features = as_row(row, manifest.observation_dim // OBSERVATION_SECONDS, "row").copy()
        with self._lock:
            self._running()
            if self._camera is not None and self._camera.age < math.inf:
                raise InputError("This session has a camera's frames. Give frames or rows alone.")
            if (missed := self._rows.add(features, timestamp)) is not None:
                self._see(features, missed, {"timestamp": float(timestamp)})

    def begin(self, step: str | None, id: Id = None) -> None:
        """Say that a step is now under way. None withdraws it."""
        self._tell("begin", step, id)

    def mark_done(self, step: str, id: Id = None) -> None:
        self._tell("done", step, id)

    def avoid(self, step: str, id: Id = None) -> None:
        """Say that a step cannot be done."""
        self._tell("avoid", step, id)

    def skip(self, step: str, id: Id = None) -> None:
        """Waive a step: it counts as met, though not done."""
        self._tell("skip", step, id)

    def update(self, **changes: Any) -> None:
        """Replace any of `goal`, `task`, `done`, `avoid` and `skip`, as for `Planner.route`."""
        self._change(lambda state: state.update(changes))

    def reset(self, *, follow: bool | None = None, id: Id = None, **settings: Any) -> None:
        """Begin a run in which nothing is done or avoided, unless `settings` say otherwise.

        If the present run began with this `id`, it goes on.
        """
        state = RunState(self.planner)
        event = state.start(settings, self._follow if follow is None else follow, id)
        if event.data["follow"] and self.planner.manifest.encoder is not None:
            _ = self.camera
        state.apply(event)
        self._catch_up()
        with self._lock:
            if self._state is not None and self._state.repeats_start(event):
                return
            if self._log is not None:
                self._log.start(event)
            self._take(state)

    def end(self) -> None:
        """End the run, if there is one. `reset` begins the next."""
        self._catch_up()
        with self._lock:
            if self._log is not None:
                self._log.end()
            self._take(None)

    def route(
        self, start: ArrayLike | None = None, *, length: int | None = None, top: int = 3
    ) -> Route:
        """The route from `start`, or from the camera's scene, or from all that it has shown."""
        self._running()
        if start is not None:
            start = as_observation(start, self.planner.manifest.observation_dim, "start")

        def ask(scene: Floats) -> tuple[Route, Event, int | None]:
            watched = start is None and self.belief is not None
            if watched and self._camera is not None:
                self._camera.flush()
            # A follower knows only whole seconds since it began, and the lens may be covered now.
            watched = watched and self.planner.router.recognises(scene.reshape(1, -1))[0]
            with self._lock:
                state, number = self._running(), self._log.run if self._log else None
                run, seen = state.progress, None if watched and state.follower else scene
                event = state.event("answer", {"length": length, "top": top}, seen)
                if state.follower:
                    return state.route(run, seen, length, top), event, number
            return state.route(run, seen, length, top), event, number

        route, event, number = self.from_camera(ask) if start is None else ask(start)
        if self._log is not None:  # only now is it known that the answer is given
            event.data["route"] = route
            self._log.note(event, number)
        return route

    def from_camera(self, ask: Callable[[Floats], T]) -> T:
        """What `ask` makes of the camera's scene, provided that the scene is still fresh then."""
        camera = self._rows if self._has_rows() else self.camera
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
        """Stop the camera's thread. The planner stays open, and so does the run in a journal."""
        self._catch_up()
        self._resources.close()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _running(self) -> RunState:
        if (state := self._state) is None:
            raise NoRunError(f"{self.not_resumed or 'There is no run.'} Begin one with reset().")
        return state

    def _has_rows(self) -> bool:
        """Whether the scene comes from `add_row`, or will have to."""
        if self._camera is not None and self._camera.age < math.inf:
            return False
        return self._rows.age < math.inf or (self._camera is None and self.belief is not None)

    def _resume(self) -> None:
        if self._log is None or self._log.run is None:
            return
        if reason := self._log.foreign:
            self.not_resumed = reason
            return
        state = self._recalled(self._log)
        for event in self._log.events(since=state.position):
            state.apply(event)
        with self._lock:
            self._take(state)
            self.resumed = True
            if state.streamed_until is not None:
                self._resumed_at = time.monotonic()
                self._note("gap", {"seconds": max(1, round(time.time() - state.streamed_until))})

    def _recalled(self, log: RunLog) -> RunState:
        """The run as of its snapshot. Without one that this release can use, as of no event."""
        with suppress(KeyError, TypeError, ValueError):
            if (memory := log.snapshot()) is not None:
                state = RunState(self.planner)
                state.apply(next(log.events()))
                state.recall(memory)
                return state
        return RunState(self.planner)

    def _take(self, state: RunState | None) -> None:
        self._state, self._snapshot_at = state, 0
        self._rows = GivenRows(self._max_age, state.timestamp if state else None)
        self.belief = self.not_resumed = self._resumed_at = None
        self.resumed = False
        self._read_belief()
        wanted = state is not None and (self.belief is not None or self._log is not None)
        if self._camera is not None and (wanted or self._camera.on_second == self._see):
            self._camera.on_second = self._see if wanted else None

    def _tell(self, kind: Change, step: str | None, id: Id) -> None:
        self._change(lambda state: state.step(kind, step, id))

    def _change(self, make: Callable[[RunState], Event | None]) -> None:
        self._catch_up()
        with self._lock:
            state = self._running()
            if (event := make(state)) is not None:
                if self._log is not None:
                    self._log.keep(event)
                state.apply(event)
                self._applied(state)

    def _catch_up(self) -> None:
        """Wait for the seconds that the camera has shown, so that they come before what is told."""
        if self._camera is not None and self._camera.on_second == self._see:
            with suppress(MtidError):  # a failed encoder refuses no change; routes report it
                self._camera.flush()

    def _see(self, row: Floats, missed: int, data: dict[str, Any] | None = None) -> None:
        with self._lock:
            if self._state is None:
                return
            if self._resumed_at is not None:
                missed, self._resumed_at = round(time.monotonic() - self._resumed_at) - 1, None
            if missed > 0:
                self._note("gap", {"seconds": missed})
            self._note("row", data or {}, row)

    def _note(self, kind: Sighting, data: dict[str, Any], features: Floats | None = None) -> None:
        state = self._running()
        state.apply(event := state.event(kind, data, features))
        if self._log is not None:
            self._log.note(event)
        self._applied(state)

    def _applied(self, state: RunState) -> None:
        self._read_belief()
        if self._log is not None and state.position >= self._snapshot_at + SNAPSHOT_EVERY:
            self._snapshot_at = state.position
            self._log.note_snapshot(state.memory())

    def _read_belief(self) -> None:
        state, before = self._state, self.belief
        if state is None or state.follower is None:
            return
        self.belief = now = state.follower.belief
        same = before and (before.task, before.current) == (now.task, now.current)
        if self._log is not None and not (before and same and before.done == now.done):
            self._log.note(state.event("belief", vars(now)))


def check_name(name: object) -> str:
    """U+FFFD stands for any bytes that were not UTF-8, so two such names could be taken for one."""
    if not (
        isinstance(name, str)
        and name.strip()
        and len(name) <= MAX_NAME_LENGTH
        and name.isprintable()
        and "\ufffd" not in name
    ):
        raise InputError(
            f"A session's name must be 1 to {MAX_NAME_LENGTH} printable characters, not "
            f"{repr(name)[:200]}."
        )
    return name
