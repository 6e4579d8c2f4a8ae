"""A forked child has only the thread that forked it, so a lock held by another is never freed."""

import os
import weakref
from typing import Protocol


class Threaded(Protocol):
    def after_fork(self) -> None:
        """In the child, replace the locks and threads."""


_WATCHED: "weakref.WeakSet[Threaded]" = weakref.WeakSet()


def watch_forks(owner: Threaded) -> None:
    _WATCHED.add(owner)


def _in_child() -> None:
    for owner in list(_WATCHED):
        owner.after_fork()


os.register_at_fork(after_in_child=_in_child)
