import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mtid_runtime import MtidWarning, Planner
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.errors import InputError, PlanningError
from mtid_runtime.sampling.noise import seeded_noise
from tests.factories import exported, queries, random_model

ONES = np.ones(24)


@pytest.fixture(scope="module")
def planner(bundle):
    with Planner.load(bundle.root, "onnxruntime") as loaded:
        yield loaded


def test_noise_depends_on_the_seed_and_the_samples_index_alone():
    assert np.array_equal(seeded_noise(7, 5, 3, 3)[:2], seeded_noise(7, 2, 3, 3))
    assert not np.array_equal(seeded_noise(7, 1, 3, 3), seeded_noise(2**32 + 7, 1, 3, 3))


def test_samples_vote_as_pytorchs_do(planner, checkpoint):
    starts, goals, _ = queries(checkpoint.model.problem, 3)
    expected = checkpoint.model.sample(
        starts, goals, samples=150, seed=4, task="task 0"
    ).scores.numpy()
    plans = planner.plan_batch(starts, goals, samples=150, seed=4, task="task 0")
    for plan, scores in zip(plans, expected, strict=True):
        own = np.array(planner.manifest.task_mask[0])
        sampled = [tuple(steps) for steps in own[scores[..., own].argmax(axis=2)].tolist()]
        assert [(tuple(a.step_ids), a.share) for a in plan.alternatives] == [
            (ids, n / 150) for ids, n in Counter(sampled).most_common()
        ]
        np.testing.assert_allclose(
            plan.scores, scores[sampled.index(tuple(plan.step_ids))], atol=1e-3
        )
        assert (plan.task, plan.steps) == ("task 0", [f"step {i}" for i in plan.step_ids])
    assert max(len(plan.alternatives) for plan in plans) > 1


def test_each_query_of_a_batch_may_have_its_own_task(planner):
    given, predicted = planner.plan_batch([ONES] * 2, [ONES] * 2, task=["task 2", None])
    assert (given.task, predicted.task) == ("task 2", f"task {predicted.task_logits.argmax()}")
    assert planner.plan_batch([], []) == []


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f8"),
        lambda x: np.asfortranarray(x.reshape(3, 8)),
        lambda x: x[None],
        lambda x: x.reshape(1, 3, 8),
        lambda x: x.repeat(2)[::2],
    ],
)
def test_observations_in_any_form(planner, bundle, form, cli, tmp_path):
    observation = np.arange(24, dtype=np.float32) / 16
    expected = planner.plan(observation, ONES)
    assert np.array_equal(planner.plan(form(observation), ONES.tolist()).scores, expected.scores)
    np.save(tmp_path / "my start.npy", form(observation))
    np.save(tmp_path / "goal.npy", ONES)
    report = cli(
        "mtid-plan",
        bundle.root,
        "--start",
        tmp_path / "my start.npy",
        "--goal",
        tmp_path / "goal.npy",
        "--json",
    ).json
    assert (report["task"], report["steps"], report["step_ids"]) == (
        expected.task,
        expected.steps,
        expected.step_ids,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": np.ones(23)}, r"start has shape \(23,\); expected 24 values, or 3 rows of 8"),
        ({"start": np.ones((8, 3))}, "start has shape"),
        ({"goal": ONES * np.nan}, "goal holds NaN"),
        ({"goal": ONES * 1e300}, "infinity"),
        ({"goal": "goal.npy"}, "real numbers"),
        ({"goal": [[1], [1, 2]]}, "not an array"),
        ({"task": "dance"}, "Unknown task 'dance'.*'task 0'"),
        ({"task": 1}, "Unknown task"),
        ({"samples": 10_001}, "1 to 10,000"),
        ({"samples": 0}, "samples"),
        ({"seed": -1}, "seed"),
        ({"noise": np.ones((7, 3))}, r"expected \(3, 7\)"),
    ],
)
def test_bad_input_is_refused(planner, arguments, message):
    with pytest.raises(InputError, match=message):
        planner.plan(**({"start": ONES, "goal": ONES} | arguments))


def test_mismatched_batches_are_refused(planner):
    with pytest.raises(InputError, match="2 starts and 1 goals"):
        planner.plan_batch([ONES, ONES], [ONES])
    with pytest.raises(InputError, match="one observation per query"):
        planner.plan_batch(ONES, ONES)


@pytest.mark.parametrize("factor", [0, 0.015, 70])
def test_features_off_the_training_scale_warn(planner, factor):
    with pytest.warns(MtidWarning, match="far from the training scale"):
        planner.plan(ONES, ONES * factor)


def test_scores_that_are_not_finite_are_an_error(planner):
    with pytest.raises(PlanningError, match="not finite"), pytest.warns(MtidWarning):
        planner.plan(ONES * 3e38, ONES)


def test_threads_get_their_own_answers(planner, checkpoint):
    starts, goals, _ = queries(checkpoint.model.problem, 40)
    with ThreadPoolExecutor(8) as pool:
        together = [plan.scores for plan in pool.map(planner.plan, starts, goals)]
    np.testing.assert_allclose(
        together, [p.scores for p in planner.plan_batch(starts, goals)], atol=1e-5
    )


def test_the_largest_request_runs_in_chunks(planner):
    tracemalloc.start()
    plan = planner.plan(ONES, ONES, samples=10_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(other.share for other in plan.alternatives) == pytest.approx(1)
    assert peak < 8e6  # one `condition` for each sample would take 28 MB


def test_a_model_without_tasks(tmp_path):
    with Planner.load(exported(tmp_path, random_model("skip-plan")).root) as planner:
        plan = planner.plan(ONES, ONES, samples=3)
        assert (plan.task, plan.task_logits, [a.share for a in plan.alternatives]) == (
            None,
            None,
            [1],
        )
        with pytest.raises(InputError, match="without tasks"):
            planner.plan(ONES, ONES, task="task 0")


@pytest.mark.parametrize("path", [None, 3, b"kitchen.bundle"])
def test_a_bundle_is_named_by_text_or_a_path(path):
    with pytest.raises(InputError, match="must name a bundle's folder"):
        Planner.load(path)


def test_back_ends_and_precisions_are_checked(bundle, no_tensorrt):
    with Planner.load(bundle.root) as planner:
        assert planner.precision == "fp32" and "is not installed" in planner.backend_reason
    for options in ({"backend": "tpu"}, {"precision": "fp64"}):
        with pytest.raises(InputError, match=next(iter(options.values()))):
            Planner.load(bundle.root, **options)


def test_either_step_of_a_tie_agrees():
    reference = np.array([[[1.0, 0.99, 0.985]], [[1.0, 0.97, 0.0]]])
    picks = np.eye(3)[:, None, None].repeat(2, axis=1)
    assert [plans_agree(reference, pick).tolist() for pick in picks] == [
        [True, True],
        [True, False],
        [False, False],
    ]
    assert not plans_agree(reference, reference * np.nan).any()
