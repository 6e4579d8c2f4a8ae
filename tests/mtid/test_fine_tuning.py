"""What starts from an earlier checkpoint: `mtid train --init` and `mtid guide`."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from mtid.checkpoint import load_checkpoint, load_model, save_checkpoint
from mtid.config import StageConfig
from mtid.evaluation.evaluate import evaluate
from mtid.models.base import UNRECORDED
from mtid.models.build import build_model
from mtid.problem import Problem
from mtid.training.add_guide import add_guide
from mtid.training.fine_tuning import inherit, shortened
from mtid.training.trainer import train
from mtid_runtime.bundle.encoder import EncoderSpec, Preprocessing
from mtid_runtime.errors import DataError, TrainingError
from tests.factories import (
    QUICK_TRAINING,
    copy_of,
    labels,
    queries,
    random_model,
    write_dataset,
)

FORMAT_1 = Path(__file__).parents[1] / "stored/format-1/model.pt"


def recorded(folder, videos, task="t", width=2, **splits):
    """Recordings whose features depend on the video's name."""
    write_dataset(folder, labels(videos, task, **splits), videos=())
    for name in videos:
        rows = np.random.default_rng(ord(name)).standard_normal((40, width), np.float32)
        np.save(folder / "features" / f"{name}.npy", rows)
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A finished PDPP of four steps and 12 updates, beside its recordings."""
    data = recorded(tmp_path_factory.mktemp("first"), {"a": "pqrsp", "b": "qprsq"})
    settings = QUICK_TRAINING | {"train.steps": 12, "train.warmup": 6}
    train(data, 4, data / "m.pt", model="pdpp", preset="tiny", settings=settings)
    return data / "m.pt"


@pytest.mark.parametrize("kind", ["mtid", "pdpp", "skip-plan"])
def test_known_steps_and_tasks_keep_their_scores_wherever_they_now_stand(kind):
    earlier = random_model(kind, 4).model
    earlier.scaler.mean.fill_(0.5)
    old = earlier.problem
    steps, tasks = ("new step", *old.steps[::-1]), ("new task", *old.tasks[::-1])
    moved = [steps.index(name) for name in old.steps]
    mask = ((0,), *(tuple(sorted(moved[step] for step in own)) for own in old.task_mask[::-1]))
    model = build_model(earlier.config, Problem(4, old.observation_dim, tasks, steps, mask)).eval()
    kept = inherit(model, earlier)
    assert kept.kept_weights == sum(weight.numel() for weight in earlier.parameters())
    assert (kept.new_steps, kept.new_tasks) == (["new step"], ["new task"]) and kept.new_weights

    start, goal, noise = queries(old, 3)
    wider = np.zeros((3, 4, len(steps)), np.float32)
    wider[..., moved] = noise
    options = {"ddim_steps": 1, "task": old.tasks[0] if earlier.tasks else None}
    ours, theirs = (
        m.plan(start, goal, n, **options) for m, n in ((model, wider), (earlier, noise))
    )
    torch.testing.assert_close(ours.scores[..., moved], theirs.scores, atol=1e-4, rtol=0)
    if earlier.tasks:
        torch.testing.assert_close(ours.task_logits[:, 1:].flip(1), theirs.task_logits)


def test_undeclared_rows_are_never_matched_by_position(monkeypatch):
    earlier = random_model("skip-plan").model
    monkeypatch.setattr(type(earlier), "named_axes", lambda _: {})
    problem = dataclasses.replace(earlier.problem, steps=earlier.problem.steps[::-1])
    model = build_model(earlier.config, problem)
    for owner, value in ((earlier, 2.0), (model, 1.0)):
        owner.gain = torch.nn.Parameter(torch.tensor(value))
    monkeypatch.setattr("mtid.training.fine_tuning.model_outline", outline_with_gain)
    head = model.network.decoders[0].head.output
    assert inherit(model, earlier).new_weights == head.weight.numel() + head.bias.numel()
    assert model.gain == 2


def outline_with_gain(config, problem):
    model = build_model(config, problem)
    model.gain = torch.nn.Parameter(torch.tensor(0.0))
    return model


def test_init_inherits_says_what_it_kept_and_remembers_every_video(cli, first, tmp_path):
    data = recorded(tmp_path / "new", {"c": "oqrpo", "d": "qorpq", "a": "oqrp"}, "u", a="test")
    flags = ("--init", first, "--data", data, "--out", tmp_path / "m.pt", "--json")
    result = cli("mtid", "train", *flags, "--set", "train.learning_rate=0")
    assert result.json["updates"] == {"planner": 4}
    for words in ("Kept ", "New steps (1): o.", "New tasks (1): u.", "Dropped steps (1): s."):
        assert words in result.err
    model, earlier = load_model(tmp_path / "m.pt"), load_model(first)
    assert model.config == earlier.config.updated({"train.learning_rate": 0})
    assert model.problem.horizon == 4 and model.guide.knowledge.steps == tuple("opqr")
    blocks = (m.denoiser.unet.blocks[1].state_dict() for m in (model, earlier))
    torch.testing.assert_close(*blocks)
    assert len(model.trained_on) == 4 and set(earlier.trained_on) < set(model.trained_on)
    with pytest.raises(DataError, match="trained on 1 of the 1 test videos"):
        evaluate(tmp_path / "m.pt", data)


def test_the_schedule_is_a_third_as_long_but_for_what_the_user_sets():
    stage = StageConfig(steps=90, warmup=9, halve_at=(30, 60), ema_from=45)
    third = StageConfig(steps=30, warmup=3, halve_at=(10, 20), ema_from=15)
    assert shortened(stage, "train", ["train_classifier.steps"]) == third
    assert shortened(stage, "train", ["train.warmup"]) == dataclasses.replace(third, warmup=9)
    assert shortened(stage, "train", ["train.steps"]) == stage


def test_a_fine_tuning_resumes_exactly_and_only_as_it_began(first, tmp_path):
    def tune(name, **options):
        train(first.parent, None, tmp_path / name, **({"init": first} | options))
        return load_model(tmp_path / name).state_dict()

    unbroken = tune("a.pt")
    tune("b.pt", train_steps=2)
    with pytest.raises(TrainingError, match="its --init was"):
        tune("b.pt", resume=True, init=tmp_path / "a.pt")
    with pytest.raises(TrainingError, match=r"its train\.steps was 4"):
        tune("b.pt", resume=True, settings={"train.steps": 12})
    torch.testing.assert_close(tune("b.pt", resume=True), unbroken, rtol=0, atol=0)


def test_init_refuses_another_width_encoder_model_or_preset(cli, first, tmp_path):
    def tune(data, *flags, init=first):
        out = tmp_path / "m.pt"
        return cli("mtid", "train", "--init", init, "--data", data, "--out", out, *flags)

    wide = recorded(tmp_path / "wide", {"c": "pqrs"}, width=3)
    assert tune(wide).refused("observations of 9 values", "takes 6")
    assert tune(first.parent, "--model", "mtid").refused("inherits its model (pdpp)")
    assert tune(first.parent, "--preset", "tiny").refused("--preset")

    spec, earlier = EncoderSpec("their/encoder", "aa", 2, Preprocessing(8)), load_checkpoint(first)
    earlier.model.problem = dataclasses.replace(earlier.model.problem, encoder=spec)
    save_checkpoint(earlier, tmp_path / "camera.pt")
    data = recorded(tmp_path / "other", {"c": "pqrs"})
    other = dataclasses.asdict(spec) | {"sha256": "bb"}
    (data / "dataset.json").write_text(json.dumps({"encoder": other}))
    assert tune(data, init=tmp_path / "camera.pt").refused("another encoder", "their/encoder")
    assert not (tmp_path / "m.pt").exists()


@pytest.mark.filterwarnings("ignore:The scale")
def test_an_older_checkpoint_gains_a_guide_in_place_and_plans_as_before(cli, tmp_path):
    path, earlier = copy_of(FORMAT_1, tmp_path), load_checkpoint(FORMAT_1)
    problem = earlier.model.problem
    # Only some of its steps and one of its tasks, so that the folder's ids are not the model's.
    order, width = problem.steps[:-5:-1], problem.observation_dim // 3
    data = recorded(tmp_path / "data", dict.fromkeys("abc", order), problem.tasks[-1], width)
    flags = ("--ckpt", path, "--data", data, "--out", path)
    assert cli("mtid", "guide", *flags, "--set", "unet.width=8").refused("only guide.*")
    assert cli("mtid", "guide", *flags, "--set", "guide.ridge=2").status == 0

    now = load_checkpoint(path)
    torch.testing.assert_close(now.model.state_dict(), earlier.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(now.queries, earlier.queries) and now.model.config.guide.ridge == 2
    assert UNRECORDED in now.model.trained_on and len(now.model.trained_on) == 4
    rows = np.load(data / "features/a.npy")
    (plan,) = now.model.guide.plan(rows[0:3].reshape(1, -1), rows[26:29].reshape(1, -1), 4, None)
    assert [problem.steps[step] for step in plan.step_ids] == list(order)


def test_a_guide_needs_the_models_own_steps(first, tmp_path):
    with pytest.raises(DataError, match="does not know: 'z'"):
        add_guide(first, recorded(tmp_path, {"c": "pqrz"}), tmp_path / "m.pt")
    assert not (tmp_path / "m.pt").exists()


def test_a_guide_keeps_the_checkpoint_that_it_replaces(cli, first, tmp_path):
    out = copy_of(first, tmp_path)
    said = cli("mtid", "guide", "--ckpt", out, "--data", first.parent, "--out", out).err
    assert "kept as" in said and (tmp_path / "m.pt.previous").read_bytes() == first.read_bytes()


@pytest.mark.parametrize(("video", "seen"), [("a", True), ("c", False)])
def test_validation_videos_that_were_trained_on_are_refused(cli, first, tmp_path, video, seen):
    recorded(tmp_path, {"b": "qprsq", video: "pqrsp"}, **{video: "val"})
    flags = ("--init", first, "--train-steps", 1, "--out", tmp_path / "m.pt")
    result = cli("mtid", "train", "--data", tmp_path, *flags)
    assert result.refused("1 of the 1 validation videos, such as a") if seen else not result.status


def test_changed_data_is_named_with_a_way_to_keep_the_weights(first, tmp_path):
    data, resume = tmp_path / "data", copy_of(first.with_name("m.pt.resume"), tmp_path)
    recorded(data, {"a": "pqrsp", "c": "qprsq"})
    settings = QUICK_TRAINING | {"train.steps": 12, "train.warmup": 6}
    out = tmp_path / "m.pt"
    with pytest.raises(TrainingError, match=r"training data has changed.*--init"):
        train(data, 4, out, model="pdpp", preset="tiny", settings=settings, resume=True)
    assert train(data, 4, tmp_path / "new.pt", init=resume, train_steps=1).inherited.kept_weights


@pytest.mark.parametrize("window", [None, "pdpp"])
def test_recordings_get_the_before_window_and_a_run_keeps_its_own(window, tmp_path):
    data, out = recorded(tmp_path, {"a": "pqrsp", "b": "qprsq"}), tmp_path / "m.pt"
    options = {"model": "skip-plan", "preset": "tiny", "settings": QUICK_TRAINING}
    chosen = {"settings": QUICK_TRAINING | {"data.window": window}} if window else {}
    train(data, 3, out, train_steps=1, **options | chosen)
    train(data, 3, out, train_steps=2, resume=True, **options)
    train(data, 3, tmp_path / "tuned.pt", init=out, train_steps=1)
    add_guide(out, data, tmp_path / "guided.pt")
    for name in ("m.pt", "tuned.pt", "guided.pt"):
        assert load_model(tmp_path / name).config.data.window == (window or "before")


def test_another_spelling_of_a_name_is_the_checkpoints(first, tmp_path):
    data = recorded(tmp_path, {"c": "PQRSP", "d": "QPRSQ"}, task="T.", d="test")
    assert evaluate(first, data).windows == 2
    kept = train(data, 4, tmp_path / "m.pt", init=first, train_steps=1).inherited
    assert (kept.new_weights, kept.new_steps, kept.dropped_steps) == (0, [], [])
