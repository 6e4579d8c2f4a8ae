"""The closed loop as a task graph judges it, and the graph's picture."""

import dataclasses
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtid.evaluation.closed_loop import Judge, replay
from mtid.evaluation.report.graph import lay_out
from mtid.evaluation.tally import Tally, estimate
from mtid.tasks.listing import ListedNeed, ListedStep, ListedTask
from mtid_bench.synthetic import PROCEDURES
from mtid_runtime.bundle.task_graph import GraphStep, TaskGraph
from tests.mtid.test_seeing_errors import Page


def test_the_judge_on_a_worked_example():
    graph = TaskGraph((GraphStep(0), GraphStep(1, 2, (0,)), GraphStep(2, 0)))
    judge = Judge(graph, [[0, 0, 1, 3]])  # no video has 2, and none of this task has 4

    def allowed(done):
        return [step for step in range(5) if judge.allows(done, step)]

    assert allowed([]) == [0, 2, 3] and allowed([0, 1]) == [0, 1, 2, 3]
    assert allowed([0, 0, 1, 1, 3]) == [2]
    assert judge.completes([0], [1, 3, 1]) and judge.completes([1], [0, 1])
    for route in ([0, 1], [1, 0, 1], [0, 1, 1, 4]):
        assert not judge.completes([], route)


def test_means_pool_the_videos_and_intervals_resample_them():
    videos = [Tally(), Tally()]
    for video, answers in zip(videos, ([True] * 3, [False]), strict=True):
        for right in answers:
            video.add_percent(right=right)
    videos[0].add("rare", delay=4)
    found = estimate(videos)
    assert (found[None].means, found[None].intervals) == ({"right": 75}, {"right": [0, 100]})
    assert (found["rare"].means, found["rare"].intervals) == ({"delay": 4}, {})


def test_a_harmless_change_of_order_is_allowed(guide, kitchen):
    known, graphs = guide.knowledge, {}
    for task, names in PROCEDURES.items():
        stages = [(), *(tuple(map(known.steps.index, stage)) for stage in names)]
        steps = (GraphStep(step, 1, needs) for needs, stage in pairwise(stages) for step in stage)
        graphs[known.tasks.index(task)] = TaskGraph(tuple(steps))
    loop = replay(guide, kitchen, graphs)
    assert loop.guide.next_allowed == loop.guide.completes == loop.recorded_allowed == 100
    assert loop.done_alone.next_step < loop.done_alone.next_allowed < 100
    assert sum(task.boundaries for task in loop.tasks.values()) == loop.boundaries
    lowest, *_, highest = gates = loop.done_alone.thresholds
    assert [gate.acted_on for gate in gates] == sorted((g.acted_on for g in gates), reverse=True)
    assert lowest.acted_on == 100 > highest.acted_on and lowest.recorded < highest.recorded


def test_an_unfamiliar_answer_is_never_acted_on(guide, kitchen, monkeypatch):
    answer = guide.router.answer

    def unfamiliar(query, top):
        return dataclasses.replace(answer(query, top), familiar=False)

    monkeypatch.setattr(guide.router, "answer", unfamiliar)
    gates = replay(guide, kitchen).guide.thresholds
    assert {(gate.acted_on, gate.recorded, gate.allowed) for gate in gates} == {(0, None, None)}


def test_a_file_judges_the_tasks_that_it_has(cli, guide_file, kitchen, tmp_path):
    (rules := tmp_path / "t.csv").write_text("task,step,needs\nMake tea,fill kettle,stir\n")
    run = ("mtid", "eval", "--ckpt", guide_file, "--data", kitchen.catalog.root, "--tasks", rules)
    loop = cli(*run, "--report", path := tmp_path / "r.html", "--json").json["closed_loop"]
    tea, coffee = (loop["tasks"][name]["guide"] for name in ("Make tea", "Make coffee"))
    assert loop["judged_by_file"] == ["Make tea"] and coffee["next_allowed"] > 90
    # Of each video's six answers, the first breaks the need.
    assert tea["next_allowed"] == tea["completes"] == pytest.approx(500 / 6)
    low, high = loop["guide"]["intervals"]["next_allowed"]
    page = Page(path)
    assert f"{loop['guide']['next_allowed']:.1f} [{low:.1f}, {high:.1f}]" in page.texts
    assert page.attributes.count(("class", "graph")) == 4 and page.says("task graph of --tasks")
    rules.write_text("task,step,needs\nMake tea,fill the kettle,\n")
    assert cli(*run).refused("line 2", "'fill kettle'")


@settings(max_examples=25)
@given(st.lists(st.sets(st.integers(0, 13), max_size=3), max_size=14))
def test_a_drawing_has_every_need_and_no_overlap(drawn):
    names = [f"{index} " + "word 好 " * index for index in range(len(drawn))]
    steps = [
        ListedStep(name, 1, 1, [ListedNeed(names[need], 1, 1) for need in needs if need < index])
        for index, (name, needs) in enumerate(zip(names, drawn, strict=True))
    ]
    drawing = lay_out(ListedTask("task", False, 1, steps))
    assert all(line.start.y + line.start.height < line.end.y for line in drawing.lines)
    for a, b in combinations(drawing.nodes, 2):
        assert a.y != b.y or abs(a.x - b.x) > (a.width + b.width) / 2

    def source(node):
        return node.step.step if node.step else source(*node.above)

    boxes = {n.step.step: {*map(source, n.above)} for n in drawing.nodes if n.step}
    assert boxes == {step.step: {need.step for need in step.needs} for step in steps}
