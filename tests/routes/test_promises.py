"""What routes promise, on random graphs and histories, judged by sets and brute force."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from hypothesis import settings

from mtid.guide.priors import prior_weights
from mtid_runtime.bundle.graph_learning import learn_graphs
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.bundle.task_graph import GraphStep, TaskGraph
from mtid_runtime.errors import NoRouteError
from mtid_runtime.routing.evidence import FAMILIARITY_WIDTH, HEADS, SKETCH_WIDTH, Evidence
from mtid_runtime.routing.posing import pose
from mtid_runtime.routing.router import Router
from mtid_runtime.routing.scoring import Query
from mtid_runtime.routing.search import SHARPNESS, search

STEPS, EXAMPLES = 6, settings().max_examples
ONLY = np.zeros(1, int)


def router_of(sequences, graphs=None, steps=STEPS):
    """Every scene is familiar to it, and a step's name is its id."""
    tasks, names = tuple(map(str, range(len(sequences)))), tuple(map(str, range(steps)))
    graphs = graphs or learn_graphs(sequences)
    knowledge = Knowledge(tasks, names, sequences, graphs, prior_weights(), (-1, -1), (-1, 1))
    return Router(knowledge, None, 3)


def scene(stream, tasks=1, steps=STEPS):
    width = len(HEADS) * (steps + 1) + 2 * tasks + SKETCH_WIDTH + FAMILIARITY_WIDTH
    return Evidence.split(stream.uniform(-0.1, 0.5, width).astype(np.float32), steps)


def some(stream, most, steps=STEPS):
    return stream.integers(steps, size=stream.integers(most + 1)).tolist()


def random_graph(stream, steps):
    order = stream.permutation(steps).tolist()
    listed = (
        GraphStep(
            step,
            int(stream.choice([0, 1, 1, 1, 2])),
            tuple(need for need in order[:index] if stream.random() < 0.35),
        )
        for index, step in enumerate(order)
    )
    return TaskGraph(tuple(listed), given=bool(stream.random() < 0.5))


def random_router(stream, tasks, steps=STEPS):
    """The videos know nothing of the graphs, and lack some of their steps."""
    videos = [[[0, *some(stream, 5, steps)] for _ in range(3)] for _ in range(tasks)]
    return router_of(videos, [random_graph(stream, steps) for _ in videos], steps)


def ids(names):
    assert len(set(names)) == len(names)
    return set(map(int, names))


class Job:
    """One task's graph after a history, from the manual's words."""

    def __init__(self, graph, query):
        self.graph, self.done, self.skip = graph, list(query.done or ()), set(query.skip)
        self.avoid, self.goal = set(query.avoid) - self.skip, query.goal
        self.owed = set(graph.missing(self.done)) - self.skip
        self.blocked = self.avoid & self.owed
        for step in graph.named:
            if step not in {*self.done, *self.skip} and graph.awaited[step] & self.blocked:
                self.blocked.add(step)
        self.left_out = self.blocked | self.avoid | self.skip

    def allows(self, earlier, step):
        """A named goal counts as required."""
        done, graph = [*self.done, *earlier], self.graph
        if step in self.left_out or step in done:
            return step not in self.left_out
        required = {s for s in graph.named if graph.times[s] or s == self.goal} - self.skip
        if self.goal in self.avoid and not graph.times[self.goal]:
            required.discard(self.goal)
        if step not in required and any(step in graph.earlier[other] for other in done):
            return False
        return graph.awaited[step] & required <= set(done)

    def is_sound(self, route):
        return all(self.allows(route[:index], step) for index, step in enumerate(route))

    def still_to_do(self, route):
        return set(self.graph.missing([*self.done, *route])) - self.left_out


def random_query(stream, tasks, **fixed):
    late = stream.permutation(2 * STEPS)[stream.integers(3) :] % STEPS  # all, or nearly all
    arguments = {
        "done": late.tolist() if stream.random() < 0.2 else some(stream, 6),
        "avoid": some(stream, 2),
        "skip": some(stream, 1),
        "length": int(stream.integers(1, 9)) if stream.random() < 0.3 else None,
        "task": int(stream.integers(tasks)) if stream.random() < 0.3 else None,
    }
    return Query(scene(stream, tasks), **arguments | fixed)


def cases(count, **fixed):
    """A router, a query, its route and the job of the route's task."""
    for seed in range(count // 2):
        stream = np.random.default_rng(seed)
        tasks = int(stream.integers(1, 3))
        router = random_router(stream, tasks)
        for _ in range(3):
            drawn = {name: draw(stream, tasks) for name, draw in fixed.items()}
            query = random_query(stream, tasks, **drawn)
            route = router.answer(query)
            assert route.finished == (not route.steps and not route.blocked), seed
            assert route.steps or route.finished or route.next_confidence == 0, seed
            assert 0 <= route.confidence <= route.next_confidence <= 1, seed
            assert route.ready[:1] == route.steps[:1] or not route.steps, seed
            yield router, query, route, Job(router.knowledge.graphs[int(route.task)], query)


def test_a_route_to_the_end_keeps_every_promise():
    kinds = Counter()
    for router, query, route, job in cases(EXAMPLES):
        graph, jobs = job.graph, [Job(graph, query) for graph in router.knowledge.graphs]
        for other in route.alternatives:
            cut = len(other.steps) == query.length
            own = [job] if other is route.alternatives[0] else jobs
            steps = other.step_ids
            assert any(j.is_sound(steps) and (cut or not j.still_to_do(steps)) for j in own)
        assert ids(route.blocked) == job.blocked
        passed = {step for done in job.done for step in graph.earlier[done]} - set(job.done)
        assert ids(route.overdue) == passed & job.owed - job.blocked
        assert not route.finished or not job.owed
        allowed = {step for step in range(STEPS) if job.allows([], step)}
        wanted = {step for step in allowed if step in job.owed or step not in job.done}
        assert wanted <= ids(route.ready) <= wanted | (allowed & set(route.step_ids))
        if query.length and route.steps and not route.blocked:
            assert len(route.steps) == query.length
        kinds.update(name for name in ("finished", "blocked", "overdue") if getattr(route, name))
    assert len(kinds) == 3


def test_a_named_goal_brings_in_what_it_needs():
    for _, query, route, job in cases(EXAMPLES, goal=lambda stream, _: int(stream.integers(STEPS))):
        goal, steps = query.goal, route.step_ids
        assert job.is_sound(steps)
        if goal in job.done:
            assert not route.blocked
            assert route.finished or (steps[-1] == goal and (query.length or goal != job.done[-1]))
            continue
        needs = (job.graph.earlier[goal] & job.owed) - set(job.done)
        stopped = goal in job.avoid or bool((job.graph.earlier[goal] | {goal}) & job.blocked)
        assert ids(route.blocked) == (job.blocked | {goal} & job.avoid if stopped else set())
        wanted = (needs | {goal}) - job.left_out
        if len(wanted) > (query.length or 64):
            assert set(steps) < wanted and len(steps) == query.length
        elif stopped or goal in job.skip:
            assert sorted(steps) == sorted(wanted)
        else:
            assert wanted <= set(steps) and steps[-1] == goal
            assert query.length in (None, len(steps))


def test_a_route_to_a_seen_goal_waits_and_is_blocked_too():
    for _, _, route, job in cases(EXAMPLES, goal=scene):
        job.goal = None
        assert job.is_sound(route.step_ids) and ids(route.blocked) == job.blocked
        assert not (route.finished and route.overdue)


@pytest.mark.parametrize("named", [False, True])
def test_without_a_history_a_route_is_sound_after_some_history(named):
    goal = {"goal": lambda stream, _: int(stream.integers(STEPS))} if named else {}
    for router, query, route, job in cases(EXAMPLES // 2, done=lambda *_: None, **goal):
        steps, graph, order = route.step_ids, job.graph, router.scoring.order
        assert not set(steps) & job.left_out and not route.overdue
        assert named or ids(route.blocked) == job.blocked
        most = order.graph.most[int(route.task), order.slots[int(route.task)]]
        for index, step in enumerate(steps):
            if most[step] == 1 and step not in steps[:index]:  # so this is its first time
                later = {other for other in graph.named if step in graph.earlier[other]}
                direct = {other for other in later if step in graph.awaited[other]}
                assert not direct & set(steps[:index])
                if not (named or query.length):
                    assert later & job.owed - job.blocked <= set(steps)


def test_the_loop_always_ends_and_leaves_nothing_that_could_be_done():
    for seed in range(EXAMPLES // 4):
        stream = np.random.default_rng(seed)
        router = random_router(stream, 1)
        goal = [None, int(stream.integers(STEPS)), scene(stream)][seed % 3]
        done, failed = [], []
        while (route := router.answer(Query(scene(stream), goal, None, done, failed))).steps:
            (failed if stream.random() < 0.1 else done).append(route.step_ids[0])
            assert len(done) + len(failed) < 40
        job = Job(router.knowledge.graphs[0], Query(None, None, None, done, failed))
        assert goal is not None or (not job.still_to_do([]) and route.finished == (not job.owed))


def all_routes(job, most, earlier=()):
    """Every sound route that leaves nothing to do, and repeats no step more than `most` allows."""
    if not job.still_to_do(earlier):
        yield earlier
    for step in next_steps(job, most, earlier):
        yield from all_routes(job, most, (*earlier, step))


def next_steps(job, most, earlier):
    counts = Counter([*job.done, *earlier])
    return [s for s in job.graph.named if counts[s] < most[s] and job.allows(earlier, s)]


def test_the_search_finds_exactly_the_allowed_routes_and_the_order_ranks_them():
    for seed in range(EXAMPLES // 2):
        stream = np.random.default_rng(seed)
        router = random_router(stream, 1, steps=3)
        query = Query(scene(stream, 1, 3), done=some(stream, 3, 3), skip=some(stream, 1, 3))
        question = pose(router.scoring, query).question
        job, slots = Job(router.knowledge.graphs[0], query), question.order.slots[0]
        most, scores = question.order.graph.most[0, slots], {}
        for route in all_routes(job, most) if most[:3].sum() < 7 else ():
            progress, scores[route] = question.start, 0.0
            for depth, step in enumerate([*route, -1]):
                options = next_steps(job, most, route[:depth])
                options += [] if job.still_to_do(route[:depth]) else [-1]
                logits = question.logits(progress, depth)[0, slots].astype(float)
                total = np.logaddexp.reduce(SHARPNESS * logits[options]) / SHARPNESS
                scores[route] += logits[step] - total
                progress = question.advance(progress, ONLY, slots[[step]], depth)
        if scores:
            found = {route.steps: route.score for route in search(question, 1000, 1000).routes}
            assert found == pytest.approx(scores, abs=1e-3)
            best = tuple(router.answer(query).step_ids)
            assert scores[best] == pytest.approx(max(scores.values()), abs=1e-3)


def test_a_step_under_way_begins_the_route_and_a_preference_picks_the_next():
    graph = TaskGraph((GraphStep(0), GraphStep(1, 1, (0,)), GraphStep(2, 1, (1,)), GraphStep(3)))
    router = router_of([[[0, 1, 2, 3], [3, 0, 1, 2]]], [graph], 4)
    for liked in (0, 2, 3):
        prefer = np.where(np.arange(5) == liked, 0, -np.inf)
        query = Query(None, done=[], first=1, prefer=prefer)
        route = router.answer(query)
        assert route.step_ids[:2] == [1, liked] and sorted(route.step_ids) == [0, 1, 2, 3]
        assert (route.ready[0], ids(route.ready), route.overdue) == ("1", {0, 1, 3}, ["0"])
    assert router.answer(dataclasses.replace(query, length=1)).step_ids == [1]
    assert 1 not in router.answer(dataclasses.replace(query, avoid=[1])).step_ids


@pytest.mark.parametrize("videos", [1, 5])
@pytest.mark.parametrize("cycle", [100, 7], ids=["distinct steps", "repeats"])
def test_a_goal_beyond_the_longest_route_is_refused(videos, cycle):
    video, last = [*(index % cycle for index in range(100)), 100], 100
    router = router_of([[video] * videos], steps=101)
    values = np.zeros(len(HEADS) * 102 + 2 + SKETCH_WIDTH + FAMILIARITY_WIDTH, np.float32)
    start, end = Evidence.split(values.copy(), 101), Evidence.split(values, 101)
    start.steps["like next"][0] = end.steps["like just done"][last] = 4
    for goal, done in ((last, []), (last, video[:36]), (end, []), (last, None)):
        if done is None and cycle == 7:
            continue  # a step that repeats does not show how far the task has come
        with pytest.raises(NoRouteError, match="more than 64 steps away"):
            router.answer(Query(start, goal, done=done))
    assert router.answer(Query(None, last, done=video[:37])).step_ids[-1] == last
    route = router.answer(Query(None, done=[]))
    assert not route.finished
    assert cycle == 7 or route.step_ids == video[:64]
