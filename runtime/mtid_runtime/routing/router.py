"""Routes from observations and names. The runtime and the PyTorch guide both use it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.core.arrays import Flags, Floats
from mtid_runtime.core.limits import MAX_LENGTH
from mtid_runtime.core.observations import as_observation, off_scale, warn_if_off_scale
from mtid_runtime.core.plan import Alternative, Plan
from mtid_runtime.core.vocabulary import StepNames
from mtid_runtime.errors import NoRouteError, PlanningError
from mtid_runtime.routing.confidence import candidates, confidences
from mtid_runtime.routing.evidence import Evidence, Familiarity
from mtid_runtime.routing.order import Order
from mtid_runtime.routing.posing import Posed, is_too_far, pose
from mtid_runtime.routing.query import QueryMaker, RouteQuery
from mtid_runtime.routing.route import Route, RouteAlternative
from mtid_runtime.routing.scoring import Query, Scoring

_PLAN_ALTERNATIVES = 3
_PAIRS_PER_CALL = 256
_NO_COSINE = -2.0


class Router:
    """`network` is the guide's: observations (B, O) to evidence (B, E). Threads may share one."""

    def __init__(
        self,
        knowledge: Knowledge,
        network: Callable[[Floats], Floats],
        observation_dim: int,
        feature_rms: float | None = None,
    ) -> None:
        self.knowledge, self._network = knowledge, network
        self._width, self._feature_rms = observation_dim, feature_rms
        self._names = StepNames(knowledge.steps)
        self.queries = QueryMaker(knowledge.tasks, self._names, observation_dim)
        order = Order(knowledge.sequences, len(knowledge.steps), knowledge.graphs)
        self.scoring = Scoring(order, knowledge.weights)

    def route(self, start: ArrayLike, query: RouteQuery) -> Route:
        """The route from an observation, for a query that `queries` made."""
        scene = as_observation(start, self._width, "start")
        return self.answer(self.in_ids(scene, query), query.top)

    def in_ids(self, start: ArrayLike | None, query: RouteQuery) -> Query:
        """A query in ids and evidence. With no `start`, it has no scene."""
        seen = {} if start is None else {"the start": as_observation(start, self._width, "start")}
        if isinstance(query.goal, np.ndarray):
            seen["the goal"] = query.goal
        for name, observation in seen.items():
            warn_if_off_scale(observation[None], self._feature_rms, name)
        values = self._evidence(np.array(list(seen.values()))) if seen else ()
        evidence = dict(zip(seen, map(self.read, values), strict=True))
        task = None if query.task is None else self.knowledge.tasks.index(query.task)
        id_of = self._step_finder(evidence.get("the start"), query.done or (), task)
        return Query(
            evidence.get("the start"),
            id_of(query.goal) if isinstance(query.goal, str) else evidence.get("the goal"),
            query.length,
            None if query.done is None else [id_of(name) for name in query.done],
            [step for name in query.avoid for step in self._names.ids[name]],
            task,
            [step for name in query.skip for step in self._names.ids[name]],
        )

    def answer(self, query: Query, top: int = 3) -> Route:
        """The route for a query in ids and evidence."""
        if query.first is not None and query.first not in (*query.avoid, *query.skip):
            return self._after_first(query, query.first, top)
        posed = self._pose(query)
        ranked = candidates(posed, query, top)[0]
        task, rules = ranked[0].task, posed.rules
        blocked, familiar = self._in_order(task, rules.blocked[task]), self._is_familiar(query)
        chances, next_chance = confidences(self.scoring, query.mode, ranked)
        # There is nothing to act on in an unfamiliar scene, in an empty route that is blocked, or
        # in one that begins after the end.
        usable = [
            familiar
            and bool(one.steps or not blocked)
            and not (query.goal is None and rules.only_pads(one.task, one.steps))
            for one in ranked
        ]
        alternatives = [
            self._alternative(one.steps, chance * kept)
            for one, chance, kept in zip(ranked, chances, usable, strict=True)
        ]
        best = alternatives[0]
        return Route(
            task=self.knowledge.tasks[task],
            steps=list(best.steps),
            step_ids=list(best.step_ids),
            finished=familiar and not (best.steps or blocked),
            confidence=best.confidence,
            next_confidence=next_chance * usable[0],
            familiar=familiar,
            alternatives=alternatives,
            ready=self._ready(posed, task, best.step_ids),
            blocked=blocked,
            overdue=self._in_order(task, rules.overdue[task]),
        )

    def plan(
        self, starts: Floats, goals: Floats, tasks: Sequence[int | None], horizon: int
    ) -> list[Plan]:
        """For each pair of (queries, O), its route of `horizon` steps, as a plan."""
        pairs = (pair for ends in self._paired(starts, goals) for pair in zip(*ends, strict=True))
        return [
            self._plan(Query(self.read(start), self.read(goal), horizon, task=task))
            for (start, goal), task in zip(pairs, tasks, strict=True)
        ]

    def familiar(self, starts: Floats, goals: Floats) -> list[bool]:
        """For each pair of (queries, O), whether both ends are like the training data."""
        verdicts: list[bool] = []
        for ends in self._paired(starts, goals):
            verdicts += map(all, self._familiar(Familiarity.of(ends)).T.tolist())
        return verdicts

    def recognises(self, observations: Floats) -> Flags:
        """For each of (n, O), whether it is like the training data."""
        return self._familiar(Familiarity.of(self._evidence(observations)))

    def admits(self, features: Floats, seen: Familiarity) -> Flags:
        """The same, for n observations or rows whose familiarity is already known."""
        return self._familiar(seen) & ~off_scale(features, self._feature_rms)

    def read(self, values: Floats) -> Evidence:
        """The network's output for one observation, (E,), part by part."""
        if not np.isfinite(values).all():
            raise PlanningError("The guide's evidence is not finite. Check the features' scale.")
        return Evidence.split(values, len(self.knowledge.steps))

    def _evidence(self, observations: Floats) -> Floats:
        """The network's output. What is far from the training scale is like nothing."""
        values = np.array(self._network(observations))
        Familiarity.of(values).likeness[off_scale(observations, self._feature_rms)] = _NO_COSINE
        return values

    def _paired(self, starts: Floats, goals: Floats) -> Iterator[Floats]:
        """The network's output for some starts and their goals, (2, queries, E), in chunks."""
        for first in range(0, len(starts), _PAIRS_PER_CALL):
            rows = slice(first, first + _PAIRS_PER_CALL)
            values = self._evidence(np.concatenate([starts[rows], goals[rows]]))
            yield values.reshape(2, -1, values.shape[1])

    def _familiar(self, seen: Familiarity) -> Flags:
        low, high = self.knowledge.log_sizes
        alike = (seen.likeness >= self.knowledge.min_likeness).all(axis=-1)
        return alike & (low <= seen.log_size) & (seen.log_size <= high)

    def _is_familiar(self, query: Query) -> bool:
        seen = [end for end in (query.start, query.goal) if isinstance(end, Evidence)]
        return all(self._familiar(end.familiarity) for end in seen)

    def _step_finder(
        self, start: Evidence | None, done: Sequence[str], task: int | None
    ) -> Callable[[str], int]:
        """Two tasks of a benchmark may each have a step of one name. The likelier task's is meant.

        Tasks rank by being given, then by the names done, and then by sight.
        """
        ids = self._names.ids
        if not self._names.ambiguous:
            return lambda name: ids[name][0]
        has = self.scoring.order.slots > 0
        ranks = 1.5 + (np.zeros(len(has)) if start is None else start.like_task.astype(float) / 10)
        ranks += sum(has[:, ids[name]].any(axis=1) for name in done)
        if task is not None:
            ranks[task] = ranks.max() + 1
        of_step = (has * ranks[:, None]).max(axis=0)
        return lambda name: max(ids[name], key=of_step.__getitem__)

    def _plan(self, query: Query) -> Plan:
        """Its `scores` are each position's step probabilities."""
        ranked, result = candidates(self._pose(query), query, _PLAN_ALTERNATIVES)
        scores = (result.positions[:, :-1] / result.total).astype(np.float32)
        no_history = np.zeros(len(self.knowledge.tasks))
        logits = self.scoring.task_logits(Query(query.start, query.goal), no_history)
        logits = np.maximum(logits - np.logaddexp.reduce(logits), -100).astype(np.float32)
        familiar, chances = self._is_familiar(query), confidences(self.scoring, query.mode, ranked)
        others = [
            Alternative(self._named(one.steps), list(one.steps), chance if familiar else 0.0)
            for one, chance in zip(ranked, chances[0], strict=True)
        ]
        task, steps = self.knowledge.tasks[ranked[0].task], ranked[0].steps
        return Plan(task, self._named(steps), list(steps), scores, logits, others, familiar)

    def _pose(self, query: Query) -> Posed:
        posed = pose(self.scoring, query)
        if posed and not is_too_far(posed, query):
            return posed
        knowledge = self.knowledge
        goal = f"the goal {knowledge.steps[query.goal]!r}" if isinstance(query.goal, int) else None
        where = "any task" if query.task is None else f"the task {knowledge.tasks[query.task]!r}"
        if posed:
            reason = (
                f"{goal or 'the goal'} is more than {MAX_LENGTH} steps away. Choose a nearer "
                "one, or leave the goal out and ask again after each step"
            )
        elif query.task is not None and not knowledge.sequences[query.task]:
            reason = f"no training video shows {where}. Leave the task out, or train with one"
        else:
            reason = f"{goal} is not a step of {where} in training"
        raise NoRouteError(f"There is no route: {reason}.")

    def _after_first(self, query: Query, first: int, top: int) -> Route:
        """`first` and then the route from its end. The confidences take `first` for granted."""
        if query.done is None:
            only = np.where(np.arange(len(self.knowledge.steps) + 1) == first, 0.0, -np.inf)
            return self.answer(replace(query, first=None, prefer=only), top)
        length = query.length and (query.length - 1 or None)
        rest = self.answer(
            replace(query, first=None, done=[*query.done, first], length=length), top
        )
        sure = float(rest.familiar)
        routes: dict[tuple[int, ...], float] = {}
        for other in rest.alternatives:
            steps = (first, *other.step_ids)[: query.length or MAX_LENGTH]
            certain = query.length == 1 or (rest.blocked and not rest.steps)
            routes.setdefault(steps, other.confidence if routes or not certain else sure)
        alternatives = [self._alternative(*route) for route in routes.items()]
        best, task = alternatives[0], self.knowledge.tasks.index(rest.task)
        # What needs `first` is not ready while that is under way.
        before = self._pose(
            Query(query.start, None, None, query.done, query.avoid, task, query.skip)
        )
        return replace(
            rest,
            steps=list(best.steps),
            step_ids=list(best.step_ids),
            finished=False,
            confidence=best.confidence,
            next_confidence=sure,
            alternatives=alternatives,
            ready=self._ready(before, task, best.step_ids),
        )

    def _ready(self, posed: Posed, task: int, route: Sequence[int]) -> list[str]:
        """The route's first step, and then the others by their probability."""
        question = posed.question
        slots = np.flatnonzero(posed.rules.ready(task, route))
        if len(slots) > 1:
            logits = question.logits(question.start.take(np.array([task])), 0)[0, slots]
            slots = slots[np.argsort(-logits, kind="stable")]
        ids = question.order.step_ids[task, slots].tolist()
        return self._named(list(dict.fromkeys([*route[:1], *ids])))

    def _in_order(self, task: int, steps: Flags) -> list[str]:
        """The names of `steps`, (S,), each after those that it needs."""
        if not steps.any():
            return []
        order, slots = self.scoring.order, np.flatnonzero(steps)
        depths = order.graph.earlier[task, slots].sum(axis=1)
        return self._named(order.step_ids[task, slots[np.argsort(depths, kind="stable")]].tolist())

    def _alternative(self, steps: Sequence[int], confidence: float) -> RouteAlternative:
        return RouteAlternative(self._named(steps), list(steps), confidence)

    def _named(self, steps: Sequence[int]) -> list[str]:
        return [self.knowledge.steps[step] for step in steps]
