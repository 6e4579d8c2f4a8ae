"""Graphs learnt from sequences of steps, and the graph as a judge."""

import numpy as np
import pytest

from mtid_runtime.bundle.graph_learning import learn_graph, learn_graphs, support
from mtid_runtime.bundle.task_graph import GraphStep, TaskGraph
from mtid_runtime.routing.scoring import Query
from tests.routes.test_promises import router_of

CLEAN = [[0, 1, 2, 3, 4, 5], [0, 2, 1, 3, 4, 5]] * 4
NEEDS = {0: (), 1: (0,), 2: (0,), 3: (1, 2), 4: (3,), 5: (4,)}
DOUBTFUL = [[*range(8)]] * 6 + [[0, 2, 1, *range(3, 8)]] * 2 + [[*range(1, 8)], [*range(5)]]


def test_mistakes_and_accidental_repeats_do_not_change_the_graph():
    careless = [[0, 3, 1, 5], [1, 0, 2, 4, 4, 3, 5], [0, 2, 1, 3, 4]]
    for videos in (CLEAN, CLEAN + careless):
        graph = learn_graph(videos)
        assert graph.needs == NEEDS and set(graph.times.values()) == {1} and not graph.given
    assert support(CLEAN + careless, 3, 1) == (10, 11)


def test_a_rare_step_is_optional_and_a_usual_repeat_is_required():
    videos = [[0, 1, 1, 1, 3]] * 6 + [[0, 1, 1, 1, 1, 2, 3]] * 3
    graph = learn_graph(videos)
    assert graph.times == {0: 1, 1: 3, 2: 0, 3: 1}
    assert graph.needs[3] == (1, 2)  # the need through the optional step is stated too


@pytest.mark.parametrize("videos", [1, 3, 5, 10, 40])
def test_steps_in_any_order_get_few_needs(videos):
    stream = np.random.default_rng(0)
    tasks = [[stream.permutation(8).tolist() for _ in range(videos)] for _ in range(20)]
    pairs = [sum(map(len, graph.earlier.values())) for graph in learn_graphs(tasks)]
    assert np.mean(pairs) <= 0.05 * 28


def test_three_videos_that_agree_prove_no_order():
    assert not any(learn_graph([[0, 1, 2, 2]] * 3).needs.values())
    assert learn_graph([[0, 1, 2, 2]] * 3).times == {0: 1, 1: 1, 2: 1}


def test_a_doubtful_need_holds_nothing_back_until_it_fails():
    router = router_of([DOUBTFUL], steps=8)
    graph = router.knowledge.graphs[0]
    assert 1 not in graph.earlier[2]
    assert {step: needs for step, needs in graph.may_need.items() if needs} == {2: (1,)}
    assert router.answer(Query(None, done=[0])).ready == ["1", "2"]
    assert router.answer(Query(None, done=[0], avoid=[1])).blocked == list("1234567")
    assert router.answer(Query(None, done=[0], avoid=[2])).steps == ["1"]
    # Where nobody errs, the same disagreement shows that the two are free.
    assert not any(learn_graph(DOUBTFUL[:8]).may_need.values())


def test_a_step_that_half_the_videos_lack_is_optional_only_if_they_are_careful():
    careful = [[*range(8), 8]] * 5 + [[*range(8)]] * 5
    careless = [[step for step in video if step != row % 8] for row, video in enumerate(careful)]
    assert (learn_graph(careful).times[8], learn_graph(careless).times[8]) == (0, 1)


def test_a_repeat_is_required_though_some_videos_stop_short():
    assert learn_graph([[0, 1, 1, 2]] * 7 + [[0, 1, 2]] * 3).times[1] == 2
    assert learn_graph([[0, 1, 1, 2]] * 5 + [[0, 1, 2]] * 5).times[1] == 1


def test_the_graph_judges_steps_and_routes():
    graph = TaskGraph((GraphStep(0, 2), GraphStep(1, 0, (0,)), GraphStep(2, 1, (1,))))
    assert graph.allows([0], 2) and graph.allows([], 7) and graph.allows([2], 2)
    assert not graph.allows([], 2) and not graph.allows([0, 2], 1)
    assert graph.is_sound([0, 1, 2]) and not graph.is_sound([1, 0])
    assert graph.missing([0, 2]) == [0] and not graph.completes([0], [2])
    assert graph.completes([2], [0, 0]) and not graph.completes([], [2, 0, 0])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((GraphStep(0, 1, (1,)), GraphStep(1, 1, (0,))), "cycle"),
        ((GraphStep(0), GraphStep(0)), "each step once"),
        ((GraphStep(0, 1, (), (1,)),), "may need"),
        ((GraphStep(0, 1, (9,)),), "known step ids"),
    ],
)
def test_a_graph_that_cannot_be_is_refused(steps, message):
    with pytest.raises(ValueError, match=message):
        router_of([CLEAN], [TaskGraph(steps)])
