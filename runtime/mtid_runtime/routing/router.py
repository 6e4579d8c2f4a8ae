"""Routes and plans from evidence, with names. The runtime and the PyTorch guide both use it."""

from collections.abc import Sequence

import numpy as np

from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.limits import check_range
from mtid_runtime.core.plan import Alternative, Plan
from mtid_runtime.core.vocabulary import StepNames, task_id
from mtid_runtime.errors import InputError, NoRouteError, PlanningError
from mtid_runtime.routing.confidence import Candidate, candidates, confidences
from mtid_runtime.routing.evidence import Evidence
from mtid_runtime.routing.order import Order
from mtid_runtime.routing.route import Route, RouteAlternative
from mtid_runtime.routing.scoring import Query, Scoring
from mtid_runtime.routing.search import MAX_LENGTH, Result

MAX_TOP = 100
MAX_NAMES = 10_000  # in `done`, and in `avoid`
_PLAN_ALTERNATIVES = 3


class Router:
    """Evidence is the guide's output for one observation, (K,). Threads may share a router."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge
        self.scoring = Scoring(Order(knowledge.sequences, len(knowledge.steps)), knowledge.weights)
        self.names = StepNames(knowledge.steps)

    def route(
        self,
        start: Floats,
        goal: Floats | str | None = None,
        *,
        length: int | None = None,
        done: Sequence[str] | None = None,
        avoid: Sequence[str] = (),
        task: str | None = None,
        top: int = 3,
    ) -> Route:
        """`Planner.route`, with evidence in place of observations."""
        given = None if task is None else task_id(self.knowledge.tasks, task)
        done_ids = None if done is None else self._spellings("done", done)
        avoid_ids = [i for ids in self._spellings("avoid", avoid) for i in ids]
        # Two tasks of a benchmark may each have a step of one name.
        own = self._likeliest_steps(start, done_ids or [], given)
        target: Evidence | int | None = None
        if isinstance(goal, str):
            target = max(self.names.ids(goal, "goal"), key=own.__getitem__)
        elif goal is not None:
            target = self.read(goal)
        query = Query(
            self.read(start),
            target,
            None if length is None else check_range("length", length, 1, MAX_LENGTH),
            None if done_ids is None else [max(ids, key=own.__getitem__) for ids in done_ids],
            avoid_ids,
            given,
        )
        return self.answer(query, check_range("top", top, 1, MAX_TOP))

    def answer(self, query: Query, top: int = 3) -> Route:
        """The route for a query in ids."""
        return self._route(query, self._search(query, top)[0])

    def plan(self, start: Floats, goal: Floats, horizon: int, task: str | None = None) -> Plan:
        """A route of `horizon` steps. Its `scores` are each position's step probabilities."""
        given = None if task is None else task_id(self.knowledge.tasks, task)
        ends = self.read(start), self.read(goal)
        query = Query(*ends, horizon, task=given)
        ranked, result = self._search(query, _PLAN_ALTERNATIVES)
        route = self._route(query, ranked)
        scores = (result.positions[:, :-1] / result.total).astype(np.float32)
        logits = self.scoring.task_logits(Query(*ends), np.zeros(len(self.knowledge.tasks)))
        logits = np.maximum(logits - np.logaddexp.reduce(logits), -100).astype(np.float32)
        others = [Alternative(a.steps, a.step_ids, a.confidence) for a in route.alternatives]
        return Plan(route.task, route.steps, route.step_ids, scores, logits, others, route.familiar)

    def read(self, values: Floats) -> Evidence:
        if not np.isfinite(values).all():
            raise PlanningError("The guide's evidence is not finite. Check the features' scale.")
        return Evidence.split(values, len(self.knowledge.steps))

    def familiar(self, *evidence: Floats) -> bool:
        """Whether all these observations are like the training data."""
        return self._familiar(*(Evidence.split(one, len(self.knowledge.steps)) for one in evidence))

    def _familiar(self, *observations: Evidence | int | None) -> bool:
        low, high = self.knowledge.log_sizes
        return all(
            (one.likeness >= self.knowledge.min_likeness).all() and low <= one.log_size <= high
            for one in observations
            if isinstance(one, Evidence)
        )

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
        return Route(
            task=self.knowledge.tasks[ranked[0].task],
            steps=list(best.steps),
            step_ids=list(best.step_ids),
            finished=not best.steps,
            confidence=best.confidence,
            next_confidence=next_chance,
            familiar=self._familiar(query.start, query.goal),
            alternatives=alternatives,
        )

    def _spellings(self, argument: str, names: object) -> list[list[int]]:
        """For each name, the ids of all steps that have it."""
        kinds = (list, tuple, np.ndarray, Sequence, *((set, frozenset) * (argument == "avoid")))
        if isinstance(names, str | bytes) or not isinstance(names, kinds):
            example = f", such as [{names!r}]" if isinstance(names, str) else ""
            raise InputError(
                f"{argument} must be a list of step names{example}, not a {type(names).__name__}."
            )
        if len(names) > MAX_NAMES:
            raise InputError(f"{argument} has {len(names):,} names; the limit is {MAX_NAMES:,}.")
        return [self.names.ids(name, argument) for name in names]

    def _likeliest_steps(self, start: Floats, done: list[list[int]], task: int | None) -> Floats:
        """A rank for each step id: that of its best task, by the names done and then by sight."""
        order = self.scoring.order
        if not self.names.ambiguous:
            return np.zeros(len(self.knowledge.steps))
        has = order.slots > 0
        ranks = 1.5 + self.read(start).tasks[1].astype(float) / 10
        ranks += sum(has[:, ids].any(axis=1) for ids in done)
        if task is not None:
            ranks[task] = ranks.max() + 1
        return np.asarray((has * ranks[:, None]).max(axis=0))
