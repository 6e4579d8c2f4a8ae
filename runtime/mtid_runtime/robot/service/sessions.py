"""The service's sessions, by name."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from mtid_runtime.errors import MtidError, NoRunError
from mtid_runtime.planner import Planner
from mtid_runtime.robot.journal.writer import Journal
from mtid_runtime.robot.session import DEFAULT_NAME, Session

MAX_SESSIONS = 32
IDLE_SECONDS = 60.0  # without a run or a frame, after which a session may make way for another


class SessionLimitError(MtidError):
    """There is no room for one more session."""


class Sessions:
    """A session comes with its first frame or its first run. Any thread may call.

    `limit` does not count the default session, and turns away no run that the journal holds.
    `options` are those of each `Session`.
    """

    def __init__(
        self,
        planner: Planner,
        journal: Journal | None = None,
        limit: int = MAX_SESSIONS,
        **options: Any,
    ) -> None:
        self.planner, self.journal, self._limit = planner, journal, limit
        self.has_cameras = planner.manifest.encoder is not None and planner.vision.takes_live_camera
        self._new = partial(Session, planner, journal=journal, wait_for_reset=True, **options)
        self._lock = threading.Lock()
        self._users: Counter[str] = Counter()  # requests under way
        self._ended: set[str] = set()
        names = dict.fromkeys([DEFAULT_NAME, *(journal.open_names if journal else ())])
        with ExitStack() as stack:
            self._sessions = {name: stack.enter_context(self._new(name=name)) for name in names}
            stack.pop_all()

    @property
    def all(self) -> list[Session]:
        return list(self._sessions.values())

    @property
    def notices(self) -> list[str]:
        """What became of each run that the journal held."""
        return [
            f"Session {session.name!r}: {session.not_resumed or 'its run is resumed.'}"
            for session in self.all
            if session.resumed or session.not_resumed
        ]

    def find(self, name: str) -> Session | None:
        return self._sessions.get(name)

    def running(self, name: str) -> Session:
        session = self.find(name)
        if session is None or not session.running:
            which = "There is no run" if name == DEFAULT_NAME else f"Session {name!r} has no run"
            why = session and session.not_resumed
            raise NoRunError(
                f"{why or f'{which}: it was not begun, has ended, or was lost in a restart.'} "
                "Begin one with PUT /session, giving the steps that are done."
            )
        return session

    @contextmanager
    def opened(self, name: str) -> Iterator[Session]:
        """The session of that name, made if need be. It is not closed while the block runs."""
        with self._lock:
            if name not in self._sessions:
                self._make_room(name)
                self._sessions[name] = self._new(name=name)
            self._users[name] += 1
            session = self._sessions[name]
        try:
            yield session
        finally:
            with self._lock:
                self._users -= Counter([name])
                if name in self._ended and name not in self._users:
                    self._ended.remove(name)
                    if not session.running:
                        self._sessions.pop(name).close()

    def end(self, name: str) -> bool:
        """End a session's run, and free its camera and its place. Says whether it had a run."""
        recorded = self.journal is not None and name in self.journal.open_names
        if name not in self._sessions and not recorded:
            return False
        with self.opened(name) as session:
            running = session.running
            session.end()
            self._ended.add(name)
        return running

    def close(self) -> None:
        for session in self.all:
            session.close()

    def __enter__(self) -> "Sessions":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _make_room(self, newcomer: str) -> None:
        named = [name for name in self._sessions if name != DEFAULT_NAME]
        if newcomer == DEFAULT_NAME or len(named) < self._limit:
            return
        if (idle := next(filter(self._is_idle, named), None)) is None:
            raise SessionLimitError(
                f"The limit is {self._limit} named sessions. End one with DELETE "
                f"/session?session=NAME, or raise --max-sessions. In use: {', '.join(named)}."
            )
        self._sessions.pop(idle).close()

    def _is_idle(self, name: str) -> bool:
        session = self._sessions[name]
        filming = self.has_cameras and session.camera.age <= IDLE_SECONDS
        return not (session.running or filming or name in self._users)
