"""Fitting a guide, storing it beside any planner, and replaying videos in a closed loop."""

import dataclasses

import numpy as np
import pytest
import torch

from mtid.checkpoint import load_checkpoint, load_model, save_checkpoint
from mtid.config import DataConfig, GuideConfig
from mtid.data.dataset import load_dataset
from mtid.evaluation.closed_loop import edit_score, replay
from mtid.guide.fitting import fit_guide
from mtid.guide.logistic import fit_binary
from mtid.guide.model import Guide
from mtid.training.trainer import train
from mtid_export.export import export_bundle
from mtid_runtime import Planner
from mtid_runtime.bundle.knowledge import Term
from mtid_runtime.errors import MtidError
from mtid_runtime.routing.features import OF_CONTEXT, OF_PROGRESS, OrderFeature
from mtid_runtime.routing.scoring import Query, Scoring
from tests.factories import QUICK_TRAINING, copy_of, write_dataset

SMALL = GuideConfig(landmarks=64, folds=2)


def with_features(kitchen, folder, change, splits=("train", "test")):
    root = copy_of(kitchen.catalog.root, folder)
    for video in (video for split in splits for video in kitchen.usable[split]):
        path = root / "features" / f"{video.name}.npy"
        np.save(path, change(np.load(path)))
    return load_dataset(root, 3, DataConfig(kitchen.window))


def test_a_fit_repeats_and_never_sees_the_test_split(kitchen, guide, tmp_path):
    again = fit_guide(with_features(kitchen, tmp_path, np.negative, ["test"]), GuideConfig())
    assert again.knowledge == guide.knowledge
    torch.testing.assert_close(again.state_dict(), guide.state_dict())


def test_confidence_is_honest_where_features_tell_nothing(kitchen, tmp_path):
    """The training videos could still be learnt by heart, so only held-out ones give this."""
    stream = np.random.default_rng(0)
    dataset = with_features(kitchen, tmp_path, lambda rows: stream.normal(size=rows.shape))
    guide, test = fit_guide(dataset, GuideConfig()), dataset.windows["test"]
    plans = guide.plan(test.start, test.goal, 3)
    right = np.mean([plan.step_ids for plan in plans] == test.steps, axis=1) == 1
    confidence = np.mean([plan.alternatives[0].share for plan in plans])
    assert confidence < 0.25 and confidence == pytest.approx(right.mean(), abs=0.15)
    # A task is not likelier for being rarer, as the task of a held-out video is.
    terms = guide.knowledge.weights.task_from_start
    assert next(term.weight for term in terms if term.feature == "videos") == pytest.approx(1)


@pytest.mark.parametrize("width", [1, 40])
def test_one_video_is_enough(tmp_path, width):
    rows = [f"a,Count,{name},{5 * i},{5 * i + 4},train" for i, name in enumerate("1234")]
    table = "\n".join(["video,task,step,start,end,split", *rows])
    dataset = load_dataset(write_dataset(tmp_path, table, 20, width, ["a"]), 3, DataConfig())
    guide, start = fit_guide(dataset, SMALL), dataset.windows["train"].start[0]
    route = guide.route(start, done=[])
    assert (route.steps, route.familiar) == (list("1234"), True)
    assert route.confidence < 0.9
    assert guide.route(start + 19, done=list("1234")).finished


def test_features_far_from_zero_make_faint_ones_unfamiliar(kitchen, tmp_path):
    """Seen from the mean, everything near zero lies in the direction of the dimmest videos."""
    stream = np.random.default_rng(0)
    dataset = with_features(kitchen, tmp_path, lambda rows: stream.uniform(0.2, 2) * (rows + 5))
    guide = fit_guide(dataset, dataclasses.replace(SMALL, components=16, landmarks=256))
    faint = np.vstack([np.zeros(96), stream.normal(size=(20, 96))])
    known, strange = (
        np.mean(guide.router.familiar(observations, observations))
        for observations in (dataset.windows["test"].start, faint)
    )
    assert known >= 0.9 and strange == 0


def test_weights_that_do_not_fit_are_refused(guide):
    state = guide.state_dict()
    for damaged in ({}, state | {"heads.readout": state["heads.readout"][:, 1:]}):
        with pytest.raises(ValueError, match="the guide's weights"):
            Guide.restore(guide.knowledge, damaged)
    with pytest.raises(ValueError, match="known step ids"):
        dataclasses.replace(guide.knowledge, steps=guide.knowledge.steps[:-1])
    weights = dataclasses.replace(guide.knowledge.weights, arrival=(Term("smell", 1.0),))
    with pytest.raises(MtidError, match="weighs 'smell', which this release does not know"):
        Scoring(guide.router.scoring.order, weights)


def test_logistic_regression_finds_the_true_weights_or_keeps_its_prior():
    def fit(prior, examples, pull):
        terms = fit_binary(tuple(map(Term, "ab", prior)), examples, pull)
        return [term.weight for term in terms]

    stream, true = np.random.default_rng(0), np.array([1.5, -0.7])
    features = stream.normal(size=(4000, 2))
    outcomes = stream.random(4000) < 1 / (1 + np.exp(-features @ true))
    examples = list(zip(features, outcomes, strict=True))
    np.testing.assert_allclose(fit(np.zeros(2), examples, 1), true, atol=0.12)
    np.testing.assert_allclose(fit(-true, examples[:3], 1e3), -true, atol=0.01)


def test_one_declaration_adds_a_feature_to_the_fit_and_the_routes(kitchen, tea, monkeypatch):
    for table in (OF_CONTEXT, OF_PROGRESS):
        for name, feature in table.items():
            monkeypatch.setitem(table, name, dataclasses.replace(feature, prior=None))
    monkeypatch.setitem(OF_PROGRESS, "times", OrderFeature(0.0, lambda _, now: now.counts * 1.0))
    guide = fit_guide(kitchen, SMALL)
    (term,) = guide.knowledge.weights.step_blind
    assert term.feature == "times" and term.weight < -1  # no step of these videos comes twice
    done = [guide.knowledge.steps.index(step) for step in tea.steps[:-1]]
    route = guide.router.answer(Query(None, length=1, done=done))
    assert route.steps == tea.steps[-1:]


def test_skip_plan_gets_a_guide_with_tasks(kitchen, tea, tmp_path):
    settings = QUICK_TRAINING | {f"guide.{key}": value for key, value in vars(SMALL).items()}
    settings["data.window"] = kitchen.window
    options = {"model": "skip-plan", "preset": "tiny", "settings": settings, "train_steps": 1}
    train(kitchen.catalog.root, 3, tmp_path / "model.pt", **options)
    with Planner.load(export_bundle(tmp_path / "model.pt", precisions=("fp32",)).root) as planner:
        plan = planner.plan(tea.starts[3], tea.goals[5])
        route = planner.route(tea.starts[3], done=tea.steps[:3], task="Make tea")
    assert (plan.task, plan.familiar, route.steps) == (None, True, tea.steps[3:])


def test_a_guide_is_added_to_a_checkpoint_that_has_none(cli, trained, recordings, tmp_path):
    loaded, bare, out = load_checkpoint(trained), tmp_path / "bare.pt", tmp_path / "guided.pt"
    expected = loaded.model.guide.knowledge
    loaded.model.attach(None, None)
    save_checkpoint(loaded, bare)
    command = ("mtid", "guide", "--ckpt", bare, "--data", recordings, "--out", out)
    assert cli(*command, "--set", "unet.width=8").refused("only guide.* settings")
    assert cli(*command).status == 0
    model, ends = load_model(out), loaded.queries[:4].unbind(1)
    assert model.guide.knowledge.sequences == expected.sequences
    assert torch.equal(model.sample(*ends).scores, loaded.model.sample(*ends).scores)


def test_the_closed_loop_and_its_baseline(guide, kitchen):
    loop = replay(guide, kitchen)
    assert (loop.videos, loop.boundaries) == (9, 54)
    assert (loop.guide.next_step, loop.guide.finished_at_end) == (100, 100)
    assert loop.guide.finished_early == loop.done_alone.finished_early == 0
    # History cannot tell the task at first, nor which of two free steps comes next.
    assert 50 < loop.done_alone.next_step < 85
    assert loop.done_alone.edit_score < loop.guide.edit_score > 90


def test_the_baseline_ignores_what_is_seen(guide, kitchen, tmp_path):
    loop = replay(guide, kitchen)
    blinded = replay(guide, with_features(kitchen, tmp_path, np.negative, ["test"]))
    assert blinded.done_alone == loop.done_alone
    assert blinded.guide.next_step < loop.guide.next_step and blinded.familiar < loop.familiar


@pytest.mark.parametrize(
    ("first", "second", "score"),
    [
        ("kitten", "sitting", 4 / 7),
        ("ab", "ba", 0),
        ("abc", "", 0),
        ("", "", 1),
        ("abc", "bc", 2 / 3),
    ],
)
def test_edit_score(first, second, score):
    assert edit_score(first, second) == edit_score(second, first) == pytest.approx(score)
