"""The search against brute force, and the order's tables against plain counting."""

import dataclasses
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtid.guide.priors import prior_weights
from mtid_runtime.bundle.knowledge import DEPTHS, ApproachTerm, StepTerm
from mtid_runtime.routing.evidence import FAMILIARITY_WIDTH, HEADS, SKETCH_WIDTH, Evidence
from mtid_runtime.routing.features import OF_CONTEXT, OF_OBSERVATION, OF_PROGRESS
from mtid_runtime.routing.linear import NextStep
from mtid_runtime.routing.order import DISCOUNT, END, Order, Progress
from mtid_runtime.routing.scoring import Query, Scoring
from mtid_runtime.routing.search import SHARPNESS, search

STEPS, LONGEST = 4, 3
step_ids = st.integers(0, STEPS - 1)
videos = st.lists(st.lists(step_ids, min_size=1, max_size=6), min_size=1, max_size=3)
tasks = st.lists(videos, min_size=1, max_size=3)
ONLY = np.zeros(1, int)


def random_evidence(stream, tasks):
    width = len(HEADS) * (STEPS + 1) + 2 * tasks + SKETCH_WIDTH + FAMILIARITY_WIDTH
    return Evidence.split(stream.uniform(-0.1, 0.5, width).astype(np.float32), STEPS)


def random_step_terms(stream):
    """Of every feature, for some depths, and some for the end alone."""
    depths = [None, *range(DEPTHS)]
    return tuple(
        StepTerm(name, stream.normal(0, 0.2), stream.choice(depths), end_only)
        for name in (*OF_CONTEXT, *OF_PROGRESS, *OF_OBSERVATION)
        for end_only in (False, True)
    )


def random_question(sequences, seed, goal, **arguments):
    stream, prior = np.random.default_rng(seed), prior_weights()
    weights = dataclasses.replace(
        prior,
        step_with_history=prior.step_with_history + random_step_terms(stream),
        step_without_history=prior.step_without_history + random_step_terms(stream),
        approach=tuple(ApproachTerm("lately", stream.normal(), back) for back in range(LONGEST)),
    )
    start, seen = (random_evidence(stream, len(sequences)) for _ in range(2))
    goals = {"none": None, "named": int(stream.integers(STEPS)), "seen": seen}
    query = Query(start, goals[goal], **arguments)
    question = Scoring(Order(sequences, STEPS), weights).question(query)
    return query, dataclasses.replace(question, longest=LONGEST)


def log_softmax(logits, sharpness=1.0):
    return logits - np.logaddexp.reduce(sharpness * logits) / sharpness


def brute_force(sequences, query, question):
    """Each allowed route's best score, and its weight, by scoring every one on its own.

    What is allowed is read from the query, so the question's masks are checked too. The task
    graph's rules have a brute force of their own, in `test_promises.py`.
    """
    sharpness = 1.0 if query.length else SHARPNESS
    fixed_and_seen = query.length and isinstance(query.goal, Evidence)
    scores, weights = {}, Counter()
    for task in np.flatnonzero(question.task_scores > -np.inf):
        own = {step for video in sequences[task] for step in video}
        lengths = [query.length] if query.length else range(LONGEST + 1)
        for steps in (s for n in lengths for s in itertools.product(sorted(own), repeat=n)):
            if query.goal is not None and not steps:
                continue  # a goal that is reached already is judged outside the search
            named = isinstance(query.goal, int)
            if named and (
                steps[-1] != query.goal or (not query.length and steps[-1] in steps[:-1])
            ):
                continue
            progress = Progress(*(part[[task]] for part in question.start))
            totals, slot = np.full(2, question.task_scores[task]), END
            for depth, slot in enumerate(question.order.slots[task, list(steps)]):
                logits = question.logits(progress, depth)[0].astype(float)
                totals += log_softmax(logits, sharpness)[slot], log_softmax(logits)[slot]
                if fixed_and_seen:
                    totals += question.approach[len(steps) - 1 - depth][task, slot]
                progress = question.advance(progress, ONLY, ONLY + slot, depth)
            endings = []
            cut = query.goal is None and not query.length and len(steps) == LONGEST
            if cut:
                endings.append(totals)
            if query.length or query.goal is not None:
                endings.append(totals + question.arrival[task, slot])
            if not (query.length or named or cut):
                logits = question.logits(progress, len(steps))[0].astype(float)
                end = log_softmax(logits, sharpness)[END], log_softmax(logits)[END]
                endings.append(totals + end + question.closing[task, slot])
            for score, log_weight in endings:
                scores[steps] = max(score, scores.get(steps, -np.inf))
                weights[steps] += np.exp(log_weight)
    return scores, weights


@pytest.mark.parametrize("history", ["unknown", "nothing", "some"])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("goal", ["none", "named", "seen"])
@settings(max_examples=max(5, settings().max_examples // 16))
@given(sequences=tasks, seed=st.integers(0, 2**32), data=st.data())
def test_the_search_equals_brute_force(goal, fixed, history, sequences, seed, data):
    some = st.lists(step_ids, min_size=1, max_size=4)
    query, question = random_question(
        sequences,
        seed,
        goal,
        length=data.draw(st.integers(1, LONGEST)) if fixed else None,
        done=data.draw(some) if history == "some" else {"nothing": []}.get(history),
        task=data.draw(st.none() | st.integers(0, len(sequences) - 1)),
    )
    # A task is ruled out exactly if it has no route.
    for task, videos in enumerate(sequences):
        has_route = goal != "named" or any(query.goal in video for video in videos)
        assert (question.task_scores[task] > -np.inf) == bool(
            has_route and query.task in (None, task)
        )
    scores, weights = brute_force(sequences, query, question)
    if not scores:
        return

    top = data.draw(st.integers(1, 5))
    result = search(question, top)
    if not (fixed or result.exact):
        result = search(question, top, width=len(sequences) * STEPS**LONGEST)
    assert result.exact
    expected = sorted(scores.values(), reverse=True)[:top]
    assert [route.score for route in result.routes] == pytest.approx(expected, abs=1e-3)
    assert [scores[route.steps] for route in result.routes] == pytest.approx(expected, abs=1e-3)
    assert len({route.steps for route in result.routes}) == len(expected)
    if fixed:
        assert result.total == pytest.approx(sum(weights.values()), rel=1e-3)
        for route in result.routes:
            assert route.weight == pytest.approx(weights[route.steps], rel=1e-3)
        for position, step in np.ndindex(query.length, STEPS):
            weight = sum(w for steps, w in weights.items() if steps[position] == step)
            assert result.positions[position, step] == pytest.approx(weight, rel=1e-3)

    # A narrow beam finds real routes, and knows when it may have missed better ones.
    narrow = search(question, top, width=2)
    assert all(route.score <= scores[route.steps] + 1e-3 for route in narrow.routes)
    if narrow.exact:
        assert [route.score for route in narrow.routes] == pytest.approx(expected, abs=1e-3)


def test_a_beam_that_loses_the_best_route_says_so():
    lost = 0
    for seed in range(30):
        question = random_question([[[0, 1, 2, 3], [2, 0, 3]]], seed, "seen", length=3)[1]
        wide, narrow = search(question, 1), search(question, 1, width=1)
        if narrow.routes[0].steps != wide.routes[0].steps:
            lost += 1
            assert wide.exact and not narrow.exact
    assert lost


@settings(max_examples=settings().max_examples // 4)
@given(sequences=tasks, data=st.data())
def test_a_step_in_a_route_counts_as_a_step_that_is_done(sequences, data):
    order = Order(sequences, STEPS)
    own = sorted({step for video in sequences[0] for step in video})
    done = data.draw(st.lists(st.sampled_from(own), max_size=12))
    progress = Progress(*(part[:1] for part in order.begin([])[0]))
    for step in done:
        progress = order.advance(progress, ONLY, order.slots[0, [step]])
    expected = order_features(order, order.begin(done)[0])[:1]
    np.testing.assert_allclose(order_features(order, progress), expected, atol=1e-4)


def order_features(order, progress):
    terms = [StepTerm(name, 1.0) for name in (*OF_CONTEXT, *OF_PROGRESS)]
    return NextStep(order, terms).features(progress, [], 0)


@settings(max_examples=settings().max_examples // 4)
@given(sequences=tasks, done=st.lists(step_ids), depth=st.integers(0, 5), seed=st.integers(0, 999))
def test_scoring_weighs_the_features_that_a_fit_is_given(sequences, done, depth, seed):
    stream, order = np.random.default_rng(seed), Order(sequences, STEPS)
    terms, start = random_step_terms(stream), random_evidence(stream, len(sequences))
    model, progress = NextStep(order, terms), order.begin(done)[0]
    features = model.features(progress, [start] * len(sequences), depth)
    expected = np.where(order.possible, [term.weight for term in terms] @ features, -np.inf)
    logits = model.logits(start, order.possible)(progress, depth)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def next_step_chances(order, done):
    """Of the steps by id and then the end, in an order of one task that has every step."""
    logs = OF_CONTEXT["longest context"].value(order, order.begin(done)[0].context)[0]
    return np.roll(np.exp(logs), -1)


def test_the_order_discounts_its_counts():
    order = Order([[[0, 1, 2]] * 3 + [[0, 1, 3], [2, 1, 0]]], STEPS)
    after_two = next_step_chances(order, [3, 0, 1])  # training never saw all three
    counts = np.array([0, 0, 3, 1, 0])
    expected = np.maximum(counts - DISCOUNT, 0) + 2 * DISCOUNT * next_step_chances(order, [3, 1])
    np.testing.assert_allclose(after_two, expected / 4, atol=1e-3)


def test_the_order_remembers_more_than_two_steps():
    order = Order([[[0, 1, 1, 1, 1, 2], [3, 1, 1, 1, 1, 0]] * 2], STEPS)
    assert next_step_chances(order, [0, 1, 1, 1, 1]).argmax() == 2
    assert next_step_chances(order, [3, 1, 1, 1, 1]).argmax() == 0
