"""Routes from observations and names. The runtime and the PyTorch guide both use it."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import as_observation, warn_if_off_scale
from mtid_runtime.core.plan import Alternative, Plan
from mtid_runtime.core.vocabulary import StepNames
from mtid_runtime.errors import NoRouteError, PlanningError
from mtid_runtime.routing.confidence import Candidate, candidates, confidences
from mtid_runtime.routing.evidence import Evidence, Familiarity
from mtid_runtime.routing.order import Order
from mtid_runtime.routing.query import QueryMaker, RouteQuery
from mtid_runtime.routing.route import Route, RouteAlternative
from mtid_runtime.routing.scoring import Query, Scoring
from mtid_runtime.routing.search import Result

_PLAN_ALTERNATIVES = 3
_PAIRS_PER_CALL = 256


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
        seen = {"the start": as_observation(start, self._width, "start")}
        if isinstance(query.goal, np.ndarray):
            seen["the goal"] = query.goal
        for name, observation in seen.items():
            warn_if_off_scale(observation[None], self._feature_rms, name)
        evidence = map(self.read, self._network(np.array(list(seen.values()))))
        return self.answer(self._in_ids(query, *evidence), query.top)

    def answer(self, query: Query, top: int = 3) -> Route:
        """The route for a query in ids and evidence."""
        return self._route(query, self._search(query, top)[0])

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

    def read(self, values: Floats) -> Evidence:
        """The network's output for one observation, (E,), part by part."""
        if not np.isfinite(values).all():
            raise PlanningError("The guide's evidence is not finite. Check the features' scale.")
        return Evidence.split(values, len(self.knowledge.steps))

    def _paired(self, starts: Floats, goals: Floats) -> Iterator[Floats]:
        """The network's output for some starts and their goals, (2, queries, E), in chunks."""
        for first in range(0, len(starts), _PAIRS_PER_CALL):
            rows = slice(first, first + _PAIRS_PER_CALL)
            values = self._network(np.concatenate([starts[rows], goals[rows]]))
            yield values.reshape(2, -1, values.shape[1])

    def _familiar(self, seen: Familiarity) -> NDArray[np.bool_]:
        low, high = self.knowledge.log_sizes
        alike = (seen.likeness >= self.knowledge.min_likeness).all(axis=-1)
        return alike & (low <= seen.log_size) & (seen.log_size <= high)

    def _in_ids(self, query: RouteQuery, start: Evidence, goal: Evidence | None = None) -> Query:
        task = None if query.task is None else self.knowledge.tasks.index(query.task)
        id_of = self._step_finder(start, query.done or (), task)
        return Query(
            start,
            id_of(query.goal) if isinstance(query.goal, str) else goal,
            query.length,
            None if query.done is None else [id_of(name) for name in query.done],
            [step for name in query.avoid for step in self._names.ids[name]],
            task,
            [step for name in query.skip for step in self._names.ids[name]],
        )

    def _step_finder(
        self, start: Evidence, done: Sequence[str], task: int | None
    ) -> Callable[[str], int]:
        """Two tasks of a benchmark may each have a step of one name. The likelier task's is meant.

        Tasks rank by being given, then by the names done, and then by sight.
        """
        ids = self._names.ids
        if not self._names.ambiguous:
            return lambda name: ids[name][0]
        has = self.scoring.order.slots > 0
        ranks = 1.5 + start.like_task.astype(float) / 10
        ranks += sum(has[:, ids[name]].any(axis=1) for name in done)
        if task is not None:
            ranks[task] = ranks.max() + 1
        of_step = (has * ranks[:, None]).max(axis=0)
        return lambda name: max(ids[name], key=of_step.__getitem__)

    def _plan(self, query: Query) -> Plan:
        """Its `scores` are each position's step probabilities."""
        ranked, result = self._search(query, _PLAN_ALTERNATIVES)
        route = self._route(query, ranked)
        scores = (result.positions[:, :-1] / result.total).astype(np.float32)
        no_history = np.zeros(len(self.knowledge.tasks))
        logits = self.scoring.task_logits(Query(query.start, query.goal), no_history)
        logits = np.maximum(logits - np.logaddexp.reduce(logits), -100).astype(np.float32)
        others = [Alternative(a.steps, a.step_ids, a.confidence) for a in route.alternatives]
        return Plan(route.task, route.steps, route.step_ids, scores, logits, others, route.familiar)

    def _search(self, query: Query, top: int) -> tuple[list[Candidate], Result]:
        if found := candidates(self.scoring, query, top):
            return found
        knowledge, goal = self.knowledge, query.goal
        where = "any task" if query.task is None else f"the task {knowledge.tasks[query.task]!r}"
        if query.task is not None and not knowledge.sequences[query.task]:
            reason = f"no training video shows {where}. Leave the task out, or train with one"
        elif not isinstance(goal, int):
            reason = f"avoid leaves no step of {where}. Take some steps out of it"
        elif goal in query.avoid:
            reason = f"the goal {knowledge.steps[goal]!r} is also in avoid. Take it out of one"
        else:
            reason = f"the goal {knowledge.steps[goal]!r} is not a step of {where} in training"
        raise NoRouteError(f"There is no route: {reason}.")

    def _route(self, query: Query, ranked: list[Candidate]) -> Route:
        chances, next_chance = confidences(self.scoring, query.mode, ranked)
        alternatives = [
            RouteAlternative([self.knowledge.steps[i] for i in one.steps], list(one.steps), chance)
            for one, chance in zip(ranked, chances, strict=True)
        ]
        best = alternatives[0]
        seen = [end for end in (query.start, query.goal) if isinstance(end, Evidence)]
        return Route(
            task=self.knowledge.tasks[ranked[0].task],
            steps=list(best.steps),
            step_ids=list(best.step_ids),
            finished=not best.steps,
            confidence=best.confidence,
            next_confidence=next_chance,
            familiar=all(self._familiar(end.familiarity) for end in seen),
            alternatives=alternatives,
        )
