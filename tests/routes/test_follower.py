"""A follower, on made-up videos in which each step has a look of its own."""

import dataclasses
import shutil
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtid.checkpoint import load_model
from mtid_runtime import Planner
from mtid_runtime.bundle import FOLLOWER
from mtid_runtime.errors import BundleError, InputError
from mtid_runtime.following import chains
from mtid_runtime.following.model import FollowerModel
from mtid_runtime.following.scene import familiarity
from mtid_runtime.routing.evidence import Familiarity
from tests.test_stored_formats import FORMAT_2

TEA = "Make tea"


class Film:
    def __init__(self, video, catalog):
        self.task, self.rows = catalog.tasks[video.task], video.features
        self.steps = [catalog.steps[step.id] for step in video.steps]
        self.starts = [int(step.start) for step in video.steps] + [len(self.rows)]

    def of(self, first, end=None):
        """The rows of some steps."""
        return self.rows[self.starts[first] : self.starts[first + 1 if end is None else end]]

    def until(self, step):
        return self.rows[: self.starts[step]]


@pytest.fixture(scope="module")
def films(kitchen):
    return [Film(video, kitchen.catalog) for video in kitchen.read_videos("test")]


@pytest.fixture(scope="module")
def film(films):
    return next(film for film in films if film.task == TEA)


def show(follower, rows):
    return [follower.add(row) for row in rows][-1]


def passes_the_gate(route):
    return route.familiar and route.next_confidence >= 0.5


def test_it_knows_the_state_of_the_job_untold(router, films):
    for film in films:
        follower = router.follower()
        assert follower.belief.done == [] and follower.belief.current is None
        show(follower, film.until(0))
        for index, step in enumerate(film.steps):
            belief = show(follower, film.of(index)[:-1])
            assert (belief.current, belief.done) == (step, film.steps[:index])
            route = follower.route()
            assert route.steps[0] == step and not route.finished
            if index > 1:
                assert belief.task == film.task and belief.task_confidence > 0.8
                assert sorted(route.steps) == sorted(film.steps[index:])
            follower.add(film.of(index)[-1])


def test_it_notices_the_end(router, film):
    follower = router.follower(TEA)
    belief = show(follower, [*film.rows, *film.until(0), *film.until(0)])
    assert (belief.current, belief.done) == (None, film.steps)
    for row in film.until(0):
        follower.add(row)
        assert (route := follower.route()).finished and passes_the_gate(route)


def test_a_belief_is_its_own_and_the_same_everywhere(router, guide, film):
    """Nor does asking for routes, or using the row's array again, change any."""
    whole, asked, row = router.follower(), router.follower(), np.empty_like(film.rows[0])
    beliefs = [whole.add(row) for row in film.rows]
    for second, belief in enumerate(beliefs[:20]):
        row[:] = film.rows[second]
        assert asked.add(row) == belief
        asked.route()
        asked.belief.done.append("something")
    in_torch = show(guide.follower(), film.rows)
    assert in_torch.done == beliefs[-1].done
    assert in_torch.confidence == pytest.approx(beliefs[-1].confidence)


def test_a_route_takes_the_arguments_of_any_other(router, film):
    follower = router.follower(TEA)
    show(follower, [*film.until(1), *film.of(1)[:3]])
    assert follower.route(length=2).steps == film.steps[1:3]
    assert follower.route("add tea bag").steps == film.steps[1:4]
    assert len(follower.route(top=1).alternatives) == 1
    assert "add tea bag" not in follower.route(skip=["add tea bag"]).steps
    route = follower.route(avoid=["add tea bag"])
    assert (route.steps, route.blocked) == (film.steps[1:3], film.steps[3:])
    assert film.steps[1] not in follower.route(avoid=[film.steps[1]]).steps


def test_a_failed_step_is_not_done_because_it_was_seen(router, film):
    follower = router.follower(TEA)
    assert show(follower, [*film.until(4), *film.of(4)[:3]]).done == film.steps[:4]
    route = follower.route(avoid=[film.steps[3]])
    assert (route.steps, route.blocked, route.next_confidence) == ([], film.steps[3:], 0)
    follower.mark_done(film.steps[3])
    assert not follower.route(avoid=[film.steps[3]]).blocked


def test_a_step_that_it_did_not_see_is_on_the_route_or_costs_confidence(router, film):
    seen, missed = router.follower(TEA), router.follower(TEA)
    show(seen, [*film.until(5), *film.of(5)[:3]])
    show(missed, [*film.until(3), *film.of(4), *film.of(5)[:3]])
    route = missed.route()
    assert "add tea bag" in route.steps or route.confidence < 0.7 * seen.route().confidence


@pytest.mark.parametrize("known", [True, False])
def test_it_begins_part_way(router, film, known):
    follower = router.follower(TEA, film.steps[:3] if known else None)
    if not known:
        assert not passes_the_gate(follower.route())
    belief = show(follower, film.of(3, 5)[:-1])
    assert belief.current == film.steps[4] and sorted(belief.done) == sorted(film.steps[:4])
    assert follower.route().steps == film.steps[4:]


def test_told_facts_outrank_the_camera(router, film):
    follower = router.follower(TEA)
    belief = follower.begin("fetch cup")
    assert (belief.current, belief.confidence) == ("fetch cup", 1)
    assert show(follower, film.rows).current == "fetch cup" == follower.route().steps[0]
    assert follower.mark_done("fetch cup").done == ["fetch cup"]
    assert follower.belief.current is None
    assert "fetch cup" in show(follower, film.until(1)).done
    assert "fetch cup" not in follower.route().steps


def test_a_step_that_is_begun_is_not_done_whatever_was_seen(router, film):
    follower = router.follower(TEA)
    assert show(follower, [*film.until(4), *film.of(4)[:2]]).done == film.steps[:4]
    assert film.steps[3] not in follower.begin(film.steps[3]).done
    assert film.steps[3] not in follower.begin(None).done


@pytest.mark.parametrize("late", [0, 3])
@pytest.mark.parametrize("told", [range(6), range(0, 6, 2), [4]])
def test_a_step_that_is_both_seen_and_told_counts_once(router, film, told, late):
    follower = router.follower(TEA)
    moments = {film.starts[index + 1] + late: film.steps[index] for index in told}
    for second, row in enumerate([*film.rows, *film.until(0), *film.until(0)]):
        if second in moments:
            follower.mark_done(moments[second])
        follower.add(row)
    assert follower.belief.done == film.steps


def test_with_no_camera_it_is_a_route_from_what_was_told(router, film):
    follower = router.follower()
    for step in film.steps:
        assert not follower.route().finished
        follower.begin(step)
        follower.mark_done(step)
    assert (follower.belief.task, follower.belief.done) == (TEA, film.steps)
    assert (route := follower.route()).finished and passes_the_gate(route)
    assert follower.mark_done("stir").done == [*film.steps, "stir"]


@pytest.mark.parametrize("blind", ["zeros", "wait"])
def test_what_it_cannot_see_completes_nothing(router, film, blind):
    follower = router.follower(TEA)
    before = show(follower, [*film.until(5), *film.of(5)[:2]])
    if blind == "zeros":
        belief = show(follower, np.zeros((120, film.rows.shape[1])))
        route = follower.route()
        assert not (belief.familiar or route.familiar or route.finished)
        assert {route.next_confidence, *(one.confidence for one in route.alternatives)} == {0}
    else:
        belief = follower.wait(120)
        assert not passes_the_gate(follower.route())
    assert (belief.current, belief.done) == (before.current, before.done)
    assert belief.confidence < 0.01
    after = follower.add(film.of(5)[2])
    assert (after.current, after.done, after.familiar) == (before.current, before.done, True)


def test_it_catches_up_after_a_gap(router, film):
    follower = router.follower(TEA)
    show(follower, film.until(3))
    follower.wait(len(film.of(3)))
    assert show(follower, film.of(4)[:-1]).current == film.steps[4]


def test_time_alone_completes_nothing(router, film):
    follower = router.follower(TEA)
    before = show(follower, [*film.until(3), *film.of(3)[:2]])
    after = show(follower, [film.of(3)[2]] * 300)
    assert (after.current, after.done) == (before.current, before.done)


def idle(film, seconds):
    """The scene before the job, with the noise that the training videos have."""
    noise = np.random.RandomState(0).standard_normal((seconds, film.rows.shape[1]))
    return film.until(0).mean(axis=0) + 0.5 * noise


@pytest.mark.parametrize("steps", [0, 2])
def test_a_long_wait_in_plain_view_completes_nothing(router, film, steps):
    follower = router.follower(TEA)
    belief = show(follower, [*film.until(steps), *idle(film, 600)])
    assert (belief.current, belief.done) == (None, film.steps[:steps])
    assert show(follower, film.of(steps, 6)[:-1]).done == film.steps[:5]


def test_an_idle_scene_after_a_gap_shows_no_later_step(router, film):
    follower = router.follower(TEA)
    show(follower, [*film.until(1), *film.of(1)[:2]])
    follower.wait(1000)
    assert set(show(follower, idle(film, 8)).done) <= set(film.steps[:2])


def test_an_idle_scene_does_not_finish_a_job_that_was_joined(router, film):
    follower = router.follower(TEA, None)
    for row in idle(film, 60):
        follower.add(row)
        assert not ((route := follower.route()).finished and passes_the_gate(route))


def test_a_begun_step_places_a_job_that_was_joined(router, film):
    follower = router.follower(TEA, None)
    assert follower.begin(film.steps[0]).done == []
    assert sorted(router.follower(TEA, None).begin(film.steps[3]).done) == sorted(film.steps[:3])


def test_a_row_is_as_familiar_as_the_guide_finds_it(guide, film):
    for row in (*film.rows[::5], 0 * film.rows[0], -3 * film.rows[9]):
        ours = familiarity(row, guide.stored_follower.looks)
        theirs = Familiarity.of(guide.evidence(np.tile(row, (1, 3))))
        assert ours.likeness == pytest.approx(theirs.likeness[0], abs=1e-5)
        assert ours.log_size == pytest.approx(theirs.log_size, abs=1e-5)


def test_another_tasks_footage_is_noticed(router, films, film):
    other = next(one for one in films if one.task == "Repot a plant")
    follower = router.follower(TEA)
    assert all(follower.add(row).on_task for row in film.until(2))
    belief = show(follower, other.rows)
    assert (belief.task, belief.on_task, belief.confidence) == (TEA, False, 0)
    assert not follower.route().finished and follower.route().next_confidence == 0


def test_memory_is_bounded_on_a_stream_that_never_ends(guide, film, monkeypatch):
    monkeypatch.setattr(chains, "_MAX_REPEATS", 3)
    follower = FollowerModel(guide.router, guide.stored_follower).follower()
    belief = show(follower, np.tile(film.rows, (6, 1)))
    assert max(Counter(belief.done).values()) == 3
    tracemalloc.start()
    sizes = []
    for _ in range(4):
        show(follower, film.rows)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] < sizes[1] + 10_000


@settings(max_examples=25)
@given(data=st.data())
def test_any_calls_leave_a_sound_belief(router, film, data):
    steps = st.sampled_from(router.manifest.steps)
    calls = st.one_of(
        st.tuples(st.just("add"), st.sampled_from([*film.rows, 0 * film.rows[0]])),
        st.tuples(st.just("wait"), st.sampled_from([0.2, 5, 1e9])),
        st.tuples(st.just("begin"), st.none() | steps),
        st.tuples(st.just("mark_done"), steps),
    )
    told = data.draw(st.none() | st.lists(steps, max_size=3))
    follower, told = router.follower(data.draw(st.sampled_from([None, TEA])), told), told or []
    for name, argument in data.draw(st.lists(calls, max_size=12)):
        belief = getattr(follower, name)(argument)
        told = told + [argument] * (name == "mark_done")
        remaining = iter(belief.done)
        assert all(step in remaining for step in told)
        assert 0 <= belief.confidence <= 1 and 0 <= belief.task_confidence <= 1
    route = follower.route()
    assert 0 <= route.confidence <= route.next_confidence + 1e-9 <= 1 + 2e-9
    assert route.task == follower.belief.task


def test_threads_may_share_one(router, film):
    follower, routes = router.follower(TEA), []
    asking = threading.Thread(target=lambda: routes.extend(follower.route() for _ in range(10)))
    asking.start()
    belief = show(follower, film.rows)
    asking.join()
    assert len(routes) == 10 and belief == show(router.follower(TEA), film.rows)


def test_hindsight_labels_a_whole_video(router, film):
    rows = np.concatenate([film.until(3), film.of(4, 6)])
    timeline = router.following.label(rows)
    assert (timeline.task, timeline.unseen) == (TEA, ["add tea bag"])
    whole = router.following.label(film.rows, TEA)
    assert [segment.step for segment in whole.segments] == film.steps and not whole.unseen
    assert [one.start for one in whole.segments] == pytest.approx(film.starts[:-1], abs=1)
    dark = router.following.label(0 * film.rows)
    assert (dark.segments, dark.familiar) == ([], 0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda f: f.add(np.ones(7)), "32"),
        (lambda f: f.add(np.ones((3, 32))), "row"),
        (lambda f: f.add(np.full(32, np.nan)), "NaN|finite"),
        (lambda f: f.wait(-1), "at least 0"),
        (lambda f: f.mark_done("stirr"), "stir"),
        (lambda f: f.begin(3), "begin"),
        (lambda f: f.route(length=0), "length"),
    ],
)
def test_bad_input_changes_nothing(router, film, call, words):
    follower, untouched = router.follower(), router.follower()
    with pytest.raises(InputError, match=words):
        call(follower)
    assert show(follower, film.until(2)) == show(untouched, film.until(2))


def test_an_older_guide_says_how_to_get_a_follower():
    with (
        Planner.load(FORMAT_2 / "model.bundle", "onnxruntime", threads=1) as planner,
        pytest.raises(BundleError, match="mtid guide --ckpt"),
    ):
        planner.follower()
    with pytest.raises(BundleError, match="mtid guide --ckpt"):
        load_model(FORMAT_2 / "model.pt").guide.follower()


def test_arrays_that_do_not_fit_are_refused(guide_bundle, tmp_path):
    root = shutil.copytree(guide_bundle.root, tmp_path / "odd.bundle")
    with np.load(root / FOLLOWER) as arrays:
        np.savez(root / FOLLOWER, **{**arrays, "cells": arrays["cells"][1:]})
    with pytest.raises(BundleError, match="do not fit"):
        dataclasses.replace(guide_bundle, root=root).read_follower()
