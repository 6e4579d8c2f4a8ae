"""`Planner.route`, with a guide that has learnt the synthetic recordings."""

import dataclasses
import enum
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mtid.guide.model import Guide
from mtid_export.engines.build import build_engines
from mtid_runtime import MtidWarning, Planner
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.backends.selftest import run_selftest
from mtid_runtime.bundle import Bundle
from mtid_runtime.errors import BundleError, InputError, NoRouteError, PlanningError
from tests.factories import copy_of


def assert_alike(first, second):
    assert (first.task, first.steps, first.familiar) == (second.task, second.steps, second.familiar)
    assert first.confidence == pytest.approx(second.confidence, abs=1e-3)
    assert first.next_confidence == pytest.approx(second.next_confidence, abs=1e-3)


def knowing(guide, **changes):
    return Guide.restore(dataclasses.replace(guide.knowledge, **changes), guide.state_dict())


def test_a_route_is_all_that_is_left(router, takes):
    for take in takes:
        for index, start in enumerate(take.starts):
            route = router.route(start, done=take.steps[:index])
            assert (route.task, route.steps) == (take.task, take.steps[index:]) or index == 0
            assert sorted(route.steps) == sorted(take.steps[index:])
            assert route.steps == [router.manifest.steps[i] for i in route.step_ids]
            assert route.finished == (index == len(take.steps))


def test_an_unknown_history_is_not_an_empty_one(router, tea):
    assert router.route(tea.starts[3]).steps == tea.steps[3:]
    assert router.route(tea.starts[3], done=[]) != router.route(tea.starts[3])


@pytest.mark.parametrize("history", [True, False])
def test_a_route_stops_at_its_goal(router, tea, history):
    for goal in (tea.steps[4], tea.goals[4]):
        route = router.route(tea.starts[3], goal, done=tea.steps[:3] if history else None)
        assert (route.steps, route.finished) == (tea.steps[3:5], False)
        route = router.route(tea.starts[5], goal, done=tea.steps[:5] if history else None)
        assert (route.steps, route.finished) == ([], True)


def test_a_goal_that_was_passed_is_reached(router, tea):
    for goal, done in itertools.product((tea.steps[3], tea.goals[3]), (tea.steps[:5], None)):
        assert router.route(tea.starts[5], goal, done=done).finished


def test_avoiding_what_is_done_still_ends_in_finished(router, tea):
    for goal in (None, "stir", tea.goals[-1]):
        route = router.route(tea.starts[-1], goal, done=tea.steps, avoid=tea.steps)
        assert (route.finished, route.task) == (True, tea.task)


@pytest.mark.parametrize("done", [None, []])
@pytest.mark.parametrize("length", [None, 2])
def test_avoiding_a_whole_task_does_not_lead_into_another(router, tea, done, length):
    """As when a gripper is broken, and one step after another has failed."""
    route = router.route(tea.starts[3], done=done, length=length, avoid=tea.steps)
    assert (route.task, route.steps, route.ready, route.finished) == (tea.task, [], [], False)
    assert sorted(route.blocked) == sorted(tea.steps)
    assert route.confidence == route.next_confidence == 0 and len(route.alternatives) == 1


@pytest.mark.parametrize("length", [1, 3, 7, 64])
def test_length_is_exact_even_past_the_end(router, tea, length):
    for goal in (None, "stir", tea.goals[-1]):
        route = router.route(tea.starts[3], goal, length=length, done=tea.steps[:3])
        assert {len(other.steps) for other in route.alternatives} == {length}
        assert not route.finished and 0 <= route.confidence <= 1
        if length == 3:
            assert route.steps == tea.steps[3:] and route.confidence > 0.5
        elif length > 3:
            assert route.confidence < 0.5 or goal is not None


def test_the_repeats_that_fill_a_length_are_not_to_be_acted_on(router, tea):
    assert router.route(tea.starts[-2], length=3, done=tea.steps[:-1]).ready == ["stir"]
    over = router.route(tea.starts[-1], length=1, done=tea.steps)
    assert (len(over.steps), over.next_confidence, over.confidence) == (1, 0, 0)


def test_every_mix_of_arguments_gives_a_well_formed_route(router, tea):
    mixes = itertools.product(
        (None, "stir", tea.goals[-1]),
        (None, 2),
        (None, [], tea.steps[:1]),
        (None, "avoid", "skip"),
        (None, "Make tea"),
    )
    for goal, length, done, left_out, task in mixes:
        avoid = {"boil water", "pour water"} if left_out else ()
        arguments = {"length": length, "done": done, left_out or "avoid": avoid, "task": task}
        route = router.route(tea.starts[1], goal, **arguments, top=5)
        others, chances = route.alternatives, [other.confidence for other in route.alternatives]
        assert (others[0].steps, chances[0]) == (route.steps, route.confidence)
        assert len({tuple(other.steps) for other in others}) == len(others)
        assert chances == sorted(chances, reverse=True) and sum(chances) <= 1 + 1e-9
        assert 0 <= route.confidence <= route.next_confidence <= 1
        for other in others:
            assert not set(other.steps) & set(avoid)
            if isinstance(goal, str) and not (route.blocked or (length and done is not None)):
                assert other.steps[-1:] in ([goal], [])


def test_a_failed_step_blocks_what_needs_it_until_it_is_skipped(router, tea):
    asked = {"done": ["fill kettle"], "avoid": ["boil water"], "task": tea.task}
    route = router.route(tea.starts[1], **asked)
    assert route.steps == route.ready == ["fetch cup"] and not route.finished
    assert route.blocked == ["boil water", "add tea bag", "pour water", "stir"]
    assert router.route(tea.starts[1], "stir", **asked).blocked == route.blocked
    assert router.route(tea.starts[1], "fetch cup", **asked).blocked == []
    waived = router.route(tea.starts[1], **asked, skip=["boil water"])
    assert (waived.steps, waived.blocked) == (["fetch cup", *tea.steps[3:]], [])


@pytest.mark.parametrize("seen", [False, True])
def test_a_step_that_was_passed_over_is_still_to_do(router, tea, seen):
    done = [step for step in tea.steps if step != "boil water"]
    goal = tea.goals[-1] if seen else None
    route = router.route(tea.starts[-1], goal, done=done)
    assert (route.steps, route.overdue, route.finished) == (["boil water"], ["boil water"], False)
    assert router.route(tea.starts[-1], goal, done=done, skip=["boil water"]).finished


def test_without_a_history_a_failed_step_leaves_only_what_is_still_to_come(router, tea):
    route = router.route(tea.starts[4], avoid=["pour water"])
    assert (route.task, route.steps, route.blocked) == (tea.task, [], ["pour water", "stir"])
    assert router.route(tea.starts[4], skip=["pour water"]).steps == ["stir"]


def test_a_picture_alone_proves_the_end_less_than_a_history(router, takes):
    ends = [(router.route(take.starts[-1]), take) for take in takes]
    ends = [(route, take) for route, take in ends if route.finished]
    assert ends
    for route, take in ends:
        told = router.route(take.starts[-1], done=take.steps)
        assert told.finished and route.next_confidence < 0.5 < told.next_confidence


def test_an_unfamiliar_scene_gets_no_confidence_and_is_never_finished(router, tea):
    noise = np.random.default_rng(0).normal(0, router.manifest.feature_rms, 96)
    for start, goal in ((noise, None), (noise, "stir"), (tea.starts[-1], noise)):
        for done in (None, tea.steps[:2], tea.steps):
            route = router.route(start, goal, done=done)
            assert not (route.familiar or route.finished or route.confidence)
            assert route.next_confidence == 0 == max(a.confidence for a in route.alternatives)


def test_a_given_task_has_only_its_own_steps(router, tea):
    route = router.route(tea.starts[0], task="Repot a plant", done=[], top=10)
    own = router.manifest.task_mask[router.manifest.tasks.index("Repot a plant")]
    assert route.task == "Repot a plant" and len(route.steps) == 6
    assert {step for other in route.alternatives for step in other.step_ids} <= set(own)


@pytest.mark.parametrize("top", [1, 3, 10])
def test_top_counts_the_alternatives(router, tea, top):
    route = router.route(tea.starts[0], top=top)
    assert len({tuple(other.steps) for other in route.alternatives}) == top
    assert route.steps == router.route(tea.starts[0]).steps


@pytest.mark.parametrize(
    "done",
    [
        ["fill kettle", "boil water", "add tea bag"],
        ["fill kettle", "boil water", "boil water", "fetch cup", "add tea bag"],
        ["fetch cup", "boil water", "fill kettle", "add tea bag"],
        ["fill kettle", "boil water", "add soil", "fetch cup", "add tea bag"],
        ["fill kettle", "boil water", "fetch cup"] * 3000 + ["add tea bag"],
    ],
    ids=["skipped", "repeated", "misplaced", "of another task", "very long"],
)
def test_a_history_with_mistakes_gets_a_sensible_route(router, tea, done):
    route = router.route(tea.starts[4], done=done)
    assert route.task == "Make tea"
    assert [step for step in route.steps if step != "fetch cup"] == ["pour water", "stir"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"goal": "stirr"}, "Unknown step 'stirr' in goal. The closest steps: 'stir'"),
        ({"done": ["Fill kettle"]}, "in done. The closest steps: 'fill kettle'"),
        ({"avoid": ["boil"]}, "in avoid. The closest steps: 'boil water'"),
        ({"skip": ["boil"]}, "in skip. The closest steps: 'boil water'"),
        ({"task": "Make te"}, "Unknown task 'Make te'.*'Make tea'"),
        ({"done": "stir"}, r"done must be a list of step names, such as \['stir'\]"),
        ({"avoid": "stir"}, "avoid must be a list"),
        ({"done": {"stir"}}, "not a set"),
        ({"done": {"stir": False}}, "not a dict"),
        ({"avoid": None}, "avoid must be a list"),
        ({"avoid": itertools.repeat("stir")}, "limit is 10,000"),
        ({"done": [3]}, "done takes names of steps, not 3"),
        ({"done": ["stir"] * 10_001}, "limit is 10,000"),
        ({"length": 0}, "length .* 1 to 64"),
        ({"length": 65}, "length .* 1 to 64"),
        ({"length": 2.5}, "length .* whole number"),
        ({"top": 0}, "top .* 1 to 100"),
        ({"top": 101}, "top .* 1 to 100"),
        ({"start": np.ones(5)}, "start has shape"),
        ({"goal": np.full(96, np.nan)}, "goal holds NaN"),
        ({"goal": ["stir"]}, "goal"),
    ],
)
def test_bad_input_is_refused(router, tea, arguments, message):
    with pytest.raises(InputError, match=message):
        router.route(**({"start": tea.starts[0]} | arguments))


def test_a_name_may_be_any_kind_of_text(router, tea):
    step = enum.Enum("Step", {"STIR": "stir"}, type=str).STIR
    route = router.route(tea.starts[3], step, done=np.array(tea.steps[:3]))
    assert route == router.route(tea.starts[3], "stir", done=tea.steps[:3])


def test_a_goal_of_another_task_is_named(router, tea):
    with pytest.raises(NoRouteError, match="'serve' is not a step of the task 'Make tea'"):
        router.route(tea.starts[0], "serve", task="Make tea")


def test_a_task_without_training_videos_has_no_route(guide, tea):
    known = guide.knowledge
    without = knowing(guide, sequences=((), *known.sequences[1:]))
    start = tea.starts[0]
    assert without.route(start).task != known.tasks[0]
    with pytest.raises(NoRouteError, match="no training video shows"):
        without.route(start, task=known.tasks[0])


def test_a_name_that_two_tasks_use_means_the_step_of_the_task_at_hand(guide, takes):
    names = tuple("finish" if name in ("stir", "serve") else name for name in guide.knowledge.steps)
    router = knowing(guide, steps=names)
    for take in (take for take in takes if take.task != "Repot a plant"):
        start = take.starts[3]
        route = router.route(start, "finish", done=take.steps[:3])
        assert route.step_ids[-1] == guide.knowledge.steps.index(take.steps[-1])
        assert "finish" not in router.route(start, avoid=["finish"]).steps


def test_only_observations_like_the_training_data_are_familiar(router, guide, takes, tea):
    assert np.mean([router.route(start).familiar for t in takes for start in t.starts]) >= 0.9
    noise = np.random.default_rng(0).normal(0, router.manifest.feature_rms, (20, 96))
    assert not any(router.route(row, length=1).familiar for row in noise)
    assert not router.route(tea.starts[0], noise[0]).familiar
    assert router.plan(tea.starts[0], tea.goals[2]).familiar is True
    assert router.plan(tea.starts[0], noise[0]).familiar is False
    for factor in (0, 0.1, 50):
        with pytest.warns(MtidWarning, match="far from the training scale"):
            assert not router.route(factor * tea.starts[0]).familiar
        with pytest.warns(MtidWarning, match="far from the training scale"):
            assert not guide.route(factor * tea.starts[0]).familiar


def test_evidence_that_is_not_finite_is_an_error(router):
    with pytest.raises(PlanningError, match="not finite"), pytest.warns(MtidWarning):
        router.route(np.full(96, 3e38))


def test_threads_and_pytorch_give_the_same_routes(router, guide, takes):
    starts = np.concatenate([take.starts for take in takes[::2]])
    expected = [router.route(start) for start in starts]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(router.route, starts)) == expected
    for start, route in zip(starts, expected, strict=True):
        assert_alike(guide.route(start), route)


def test_tensorrt_gives_the_same_routes_and_tests_the_guide(
    simulate, guide_bundle, router, tea, tmp_path
):
    device, bundle = simulate(), Bundle.open(copy_of(guide_bundle.root, tmp_path))
    assert build_engines(bundle).selftest.passed
    with Planner.load(bundle.root, "tensorrt") as planner:
        for start in tea.starts:
            assert_alike(planner.route(start, tea.goals[-1]), router.route(start, tea.goals[-1]))
    for name in ("onnxruntime", "tensorrt"):
        with open_backend(bundle, name) as backend:
            checks = run_selftest(bundle, backend).graphs
            assert [(check.graph, check.passed) for check in checks] == [("guide", True)]
    device.corruption["evidence"] = 1.01
    assert build_engines(bundle).selftest.first_divergence == "guide"


def test_a_guide_alone_answers_plan_with_a_route(router, takes):
    starts, goals = [take.starts[1] for take in takes], [take.goals[3] for take in takes]
    for take, plan in zip(takes, router.plan_batch(starts, goals), strict=True):
        route = router.route(take.starts[1], take.goals[3], length=3)
        assert (plan.task, plan.steps) == (route.task, route.steps) == (take.task, take.steps[1:4])
        assert plan.alternatives[0].share == pytest.approx(route.confidence, abs=1e-3)
        assert plan.scores.shape == (3, len(router.manifest.steps))
        assert plan.scores.argmax(axis=1).tolist() == plan.step_ids
        np.testing.assert_allclose(plan.scores.sum(axis=1), 1, atol=1e-4)
        assert router.manifest.tasks[plan.task_logits.argmax()] == take.task
        other = router.plan(take.starts[1], take.goals[3], seed=9, samples=4)
        np.testing.assert_allclose(other.scores, plan.scores, atol=1e-4)


def test_a_long_batch_keeps_each_querys_task_and_familiarity(router, tea, monkeypatch):
    monkeypatch.setattr("mtid_runtime.routing.router._PAIRS_PER_CALL", 2)
    noise = np.random.default_rng(0).normal(0, router.manifest.feature_rms, 96).astype(np.float32)
    starts, goals = tea.starts[:5].copy(), tea.goals[1:6].copy()
    starts[1] = goals[4] = noise
    tasks = [None, "Make coffee", None, "Repot a plant", "Make tea"]
    plans = router.plan_batch(starts, goals, task=tasks)
    alone = [
        router.plan(*query[:2], task=query[2]) for query in zip(starts, goals, tasks, strict=True)
    ]
    assert [(p.task, p.steps) for p in plans] == [(p.task, p.steps) for p in alone]
    assert router.router.familiar(starts, goals) == [p.familiar for p in alone]
    assert [p.familiar for p in plans] == [p.familiar for p in alone]
    assert plans[0].familiar and not (plans[1].familiar or plans[4].familiar)


def test_a_bundle_without_a_guide_says_how_to_get_one(bundle):
    with Planner.load(bundle.root, "onnxruntime") as planner:
        assert planner.plan(np.ones(24), np.ones(24)).familiar is None
        with pytest.raises(BundleError, match=r"mtid guide --ckpt X\.pt --data DIR --out Y\.pt"):
            planner.route(np.ones(24))
