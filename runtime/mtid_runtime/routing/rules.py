"""What the task graphs allow the routes of one query, step by step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtid_runtime.core.arrays import Array, Flags, Floats, Ints
from mtid_runtime.core.limits import MAX_LENGTH
from mtid_runtime.routing.order import END, Order

_NEVER = np.float32(-np.inf)


class Standing(NamedTuple):
    """Where H histories stand in their tasks' graphs."""

    task: Ints  # (H,)
    due: Ints  # (H, S), how many more times the route must hold each step
    room: Ints  # (H, S), and how many more times it may
    new: Flags  # (H, S), the step was never done
    unmet: Flags  # (H, S), and the steps that need it wait for it

    def take(self, rows: Ints) -> "Standing":
        parts: list[Array] = [part.take(rows, axis=0) for part in self]
        return Standing(*parts)


class Rules:
    """The rules of every task for one history. Tables are (C, S), and arguments are in ids.

    Where the history is unknown, a route may begin anywhere. Its first step then says which steps
    are presumably still to come, and the rules apply to those.
    """

    blocked: Flags  # avoided and required, or waiting for such a step; none if the goal is free
    overdue: Flags  # required, and passed over
    excluded: Flags  # no route holds them
    start: Standing

    def __init__(
        self,
        order: Order,
        done: Sequence[int] | None,
        avoid: Sequence[int] = (),
        skip: Sequence[int] = (),
        goal: int | None = None,
        length: int | None = None,
    ) -> None:
        self._order, self._graph = order, order.graph
        self._known, self._length, self._errand = done is not None, length, False
        self._exact = length is not None
        graph = order.graph
        self.counts, avoided, skipped = (self._count(steps) for steps in (done, avoid, skip))
        self._goal = None if goal is None else order.step_ids == goal
        new = (self.counts == 0) & order.is_step
        self._left = np.where(skipped, 0, np.maximum(graph.times - self.counts, 0))
        passed = _any_of(graph.earlier.transpose(0, 2, 1), self.counts > 0)

        self.blocked = more = (avoided > 0) & (self._left > 0)
        while more.any():
            more = _any_of(graph.blockers, more) & new & (skipped == 0) & ~self.blocked
            self.blocked = self.blocked | more
        self.excluded = self.blocked | (avoided + skipped > 0)
        self.overdue = passed & new & (self._left > 0) & ~self.blocked
        unmet = new & (self._left > 0)
        self._scope = ~self.excluded

        if self._goal is not None:
            needed = _any_of(graph.earlier.transpose(0, 2, 1), self._goal)
            self.overdue &= needed
            # A goal that was done before has had its needs, or has done without them.
            wanted = (needed | self._goal) & (self._goal & new).any(axis=1, keepdims=True)
            self.blocked |= self._goal & new & (avoided > 0) & (skipped == 0)
            self.blocked &= (self.blocked & wanted).any(axis=1, keepdims=True)
            self._scope &= wanted | self._goal
            self._left = np.where(self._goal, 1, unmet)
            unmet |= self._goal & new & ~self.excluded

        due = self._left * self._scope
        room = np.where(passed & new & ~unmet, 0, np.maximum(graph.most - self.counts, 0))
        room *= order.is_step & ~self.excluded
        self._unmet, self._late = unmet, passed & ~unmet
        self._sure = graph.given | self.blocked.any(axis=1)
        self._hindered = bool(self.excluded.any())
        self._stopped = bool(self.blocked.any())
        tasks = np.arange(len(room))
        self.start = Standing(tasks, due * self._known, room, new, unmet & self._known)

    def without_padding(self) -> None:
        """A route may be shorter than the length asked for."""
        self._exact = False

    def run_errand(self, steps: Flags | None = None) -> None:
        """Routes hold what is due and nothing else, and no longer aim at a goal or a length.

        `steps` narrows what is due.
        """
        self._errand, self._exact, self._goal = True, False, None
        self._sure = np.ones_like(self._sure)
        if steps is not None:
            self._scope = self._scope & steps
        due = self.start.due * self._scope
        room = self.start.room * (self._scope & (not self._known))
        self.start = self.start._replace(due=due, room=room)

    def too_short(self) -> Flags:
        """(C,), whether the length asked for ends before the goal can be reached."""
        return np.asarray(self.start.due.sum(axis=1) > (self._length or MAX_LENGTH))

    def weigh(self, logits: Floats, now: Standing, depth: int) -> tuple[Floats, Floats, Flags]:
        """From the order's logits (H, S): what to expect, what is allowed, and what is of use.

        The first two are logits, for a route's probability and for its rank. A learnt graph comes
        from the same videos as the order, so it changes ranks only. The third also leaves out the
        steps after which the goal could not be reached in time.
        """
        free = ~(now.new & _any_of(self._graph.needs.take(now.task, axis=0), now.unmet))
        allowed, total = free & (now.room + now.due > 0), now.due.sum(axis=1)
        if self._exact and (stuck := ~allowed.any(axis=1)).any():
            # Only repeats can fill an exact length that runs past the end.
            usable = self._order.is_step & ~self.excluded
            allowed |= np.reshape(stuck, (-1, 1)) & ~now.new & usable[now.task]
        allowed[:, END] = total == 0
        useful = allowed
        if self._goal is not None:
            useful = allowed & self._towards_goal(self._goal[now.task], now, total, depth)

        if not self._known and depth == 0 and (self._hindered or self._errand):
            logits = self._moved_on(logits, now.task, allowed)
        elif self._stopped:
            # Where a blocked step would come next, the alternative is to stop.
            would = np.where(self.blocked[now.task], logits, _NEVER).max(axis=1)
            logits = logits.copy()
            logits[:, END] = np.maximum(logits[:, END], would)
        ranked = np.where(allowed, logits, _NEVER)
        if self._hindered:
            logits = np.where(self.excluded[now.task], _NEVER, logits)
        return np.where(self._sure.take(now.task)[:, None], ranked, logits), ranked, useful

    def advance(self, now: Standing, rows: Ints, slots: Ints, depth: int) -> Standing:
        """The histories `rows`, each after one more step."""
        now = now.take(rows)
        if depth == 0 and not self._known:
            now = self._presumed(now.task, slots)
        task, due, room, new, unmet = now
        cells = np.arange(0, room.size, room.shape[1]) + slots
        held = due.take(cells)
        if self._exact and self._goal is not None:  # it is still due as the last step
            held += self._goal[task, slots]
        due.put(cells, np.maximum(held - 1, 0))
        room.put(cells, np.maximum(room.take(cells) - 1, 0))
        new.put(cells, False)
        unmet.put(cells, False)
        room[self._graph.earlier[task, slots] & new & ~unmet] = 0  # it has missed its place
        return now

    def ready(self, task: int, route: Sequence[int]) -> Flags:
        """(S,), the steps that may be done now. A repeat counts if it is required or on `route`."""
        slots, tasks = self._order.slots[task, list(route)], np.array([task])
        held = np.bincount(slots, minlength=self._order.size) > 0
        if self._known:
            new, unmet = self.start.new[task], self._unmet[task]
            required = self.counts[task] < self._graph.times[task]
            open_ = (new & ~self._late[task]) | required | (held & ~self._spent(task))
        elif route:
            now = self._presumed(tasks, slots[:1])
            new, unmet = now.new[0], now.unmet[0]
            open_ = unmet
        else:
            return held
        ready = open_ & ~(new & _any_of(self._graph.needs[task], unmet)) & ~self.excluded[task]
        return np.asarray(ready)

    def only_pads(self, task: int, route: Sequence[int]) -> bool:
        """Whether the task is over, and `route` just repeats steps to fill the length asked for."""
        if not (route and self._known and self._exact):
            return False
        return bool(self._spent(task)[self._order.slots[task, route[0]]])

    def _spent(self, task: int) -> Flags:
        return np.asarray(self.start.room[task] + self.start.due[task] == 0)

    def _count(self, steps: Sequence[int] | None) -> Ints:
        if not steps:
            return np.zeros_like(self._order.step_ids)
        return np.bincount(steps, minlength=self._order.slots.shape[1]).take(self._order.step_ids)

    def _towards_goal(self, goal: Flags, now: Standing, total: Ints, depth: int) -> Flags:
        """The goal follows all else that is due, and other steps must leave room for those."""
        if depth == 0 and not self._known:
            earlier = self._graph.earlier[now.task]
            return ~_any_of(earlier, goal & (self._graph.most[now.task] == 1))
        spare = total < (self._length or MAX_LENGTH) - depth
        return np.asarray(~(goal & (total > 1)[:, None]) & (spare[:, None] | (now.due > 0)))

    def _presumed(self, task: Ints, slots: Ints) -> Standing:
        """How histories that are unknown presumably stand, if `slots` come next."""
        graph, (_, _, room, _, _) = self._graph, self.start.take(task)
        itself = slots[:, None] == np.arange(self._order.size)
        to_come = graph.to_come[task, slots] | itself
        if self._goal is not None:
            to_come |= self._goal[task]
        due = np.where(itself, 1, self._left[task]) * (to_come & self._scope[task])
        # Any other step that repeats may have been done, unless it needs one that is to come.
        new = to_come | (graph.most[task] == 1) | _any_of(graph.earlier[task], to_come & ~itself)
        # A step that is presumably done may still come, unless one that needs it is presumed done.
        behind = (graph.times[task] > 0) & ~to_come & ~self.excluded[task]
        room[new & ~to_come & _any_of(graph.earlier[task].transpose(0, 2, 1), behind)] = 0
        unmet = to_come & self._unmet[task]
        return Standing(task, due, room * (not self._errand), new, unmet)

    def _moved_on(self, logits: Floats, task: Ints, allowed: Flags) -> Floats:
        """With no history, the picture may show that a step is next which cannot be on the route.

        Its probability goes to the steps that could be done there instead, or else to the end.
        """
        chances = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64) + 1e-30
        to_come = self._graph.to_come[task] & allowed[:, None]
        waiting = to_come.astype(np.float32) @ self._graph.needs[task].transpose(0, 2, 1) > 0
        instead = (to_come & ~waiting) * chances[:, None]
        instead[..., END] = ~instead.any(axis=2)
        instead /= instead.sum(axis=2, keepdims=True)
        moved = np.einsum("ha,hab->hb", chances * ~allowed, instead)
        return np.where(allowed, np.log(chances + moved), _NEVER).astype(np.float32)


def _any_of(relation: Flags, steps: Flags) -> Flags:
    """(..., S): for each a, whether `relation` (..., S, S) links it to any b of `steps`."""
    return np.asarray((relation @ steps[..., None])[..., 0])
