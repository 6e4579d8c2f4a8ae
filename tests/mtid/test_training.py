import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mtid.checkpoint import load_checkpoint, load_model
from mtid.config import Config, DataConfig, LossConfig, StageConfig
from mtid.data import feature_files
from mtid.data.dataset import load_dataset
from mtid.evaluation.evaluate import evaluate
from mtid.models.base import Objective
from mtid.models.diffusion.losses import position_weights, proximity_loss, step_weights
from mtid.models.skip_plan.planner import focal_loss
from mtid.training.batches import shifted_windows
from mtid.training.processes import Process
from mtid.training.stage import Stage, learning_rate
from mtid.training.trainer import train
from mtid_runtime.errors import OutputError, TrainingError
from tests.factories import QUICK_TRAINING, copy_of, labels, set_flags, snapshot, write_dataset

pytestmark = pytest.mark.usefixtures("without_a_guide")


def quick(data, out, steps, settings=None, **options):
    train(
        data,
        4,
        out,
        preset="tiny",
        settings=QUICK_TRAINING | (settings or {}),
        train_steps=steps,
        **options,
    )
    return load_model(out).state_dict()


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ("gradient", [7, 1, 7]),
        ("gradient", [7, 1, 1, 7]),
        ("gradient", [7, 4, 1, 4, 7]),
        ("ends", [7, 1, 1, 1, 7]),
        ("uniform", [1, 1, 1]),
    ],
)
def test_position_weights(weights, expected):
    assert position_weights(LossConfig(weights), len(expected)).tolist() == expected


def test_the_losses_on_worked_examples():
    mask = torch.tensor([[1.0, 0.0]])
    assert step_weights(LossConfig(rho=2, rho_on="others"), mask).tolist() == [[1, 2]]
    error = torch.tensor([[[1.0, 2.0], [3.0, 0.0]]])
    loss = proximity_loss(
        error, 0 * error, torch.tensor([7.0, 1.0]), step_weights(LossConfig(rho=2), mask)
    )
    assert loss == 7 * (2 * 1 + 4) + 2 * 9
    logits = torch.tensor([[1.0, 3.0]]).log()
    assert focal_loss(logits, torch.tensor([0]), 1.5).item() == pytest.approx(
        0.75**1.5 * math.log(4)
    )


def test_the_learning_rate_warms_up_then_halves():
    rates = [learning_rate(Config().train, update) for update in (1110, 3333, 8333, 19_999)]
    assert rates == pytest.approx([5e-4 / 3, 5e-4, 2.5e-4, 6.25e-5])


def test_mtid_learns(trained, recordings):
    result = evaluate(trained, recordings).model
    assert result.sr > 70 and result.task_accuracy > 95
    assert load_checkpoint(trained).queries.shape == (64, 2, 24)
    rows = [
        json.loads(line) for line in trained.with_suffix(".metrics.jsonl").read_text().splitlines()
    ]
    assert [row["stage"] for row in rows] == ["classifier"] * 16 + ["planner"] * 31


@pytest.mark.parametrize(("model", "horizon"), [("pdpp", 3), ("skip-plan", 3), ("skip-plan", 5)])
def test_the_other_models_learn(recordings, tmp_path, model, horizon):
    train(recordings, horizon, tmp_path / "m.pt", model=model, preset="tiny")
    result = evaluate(tmp_path / "m.pt", recordings).model
    assert result.macc > 75
    assert (result.task_accuracy is None) == (model == "skip-plan")
    assert [chain["source"] for chain in result.sub_chains].count("decoder") == 3 * (horizon == 5)


@pytest.mark.parametrize("model", ["mtid", "skip-plan"])
def test_resuming_is_exact(recordings, tmp_path, model):
    unbroken = quick(recordings, tmp_path / "a.pt", 14, model=model)
    early = quick(recordings, tmp_path / "b.pt", 5, model=model)
    resumed = quick(recordings, tmp_path / "b.pt", 14, model=model, resume=True)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert any(not torch.equal(early[name], resumed[name]) for name in early)
    with pytest.raises(TrainingError, match="its seed was 0"):
        quick(recordings, tmp_path / "b.pt", 14, model=model, resume=True, seed=1)


def test_a_run_of_the_first_release_resumes_with_its_own_settings(tmp_path):
    """That release stopped this run after three updates, and reached the loss below after six."""
    data = write_dataset(tmp_path / "data", labels({"a": "pqrsp", "b": "qprsq"}))
    stored = copy_of(Path(__file__).parents[1] / "stored/stopped-run.pt.resume", tmp_path)
    settings = {"unet.width": 4, "classifier.width": 4, "interpolation.enabled": False}
    summary = train(data, 3, stored.with_suffix(""), settings=settings, train_steps=6, resume=True)
    assert summary.loss == pytest.approx({"planner": 19.952074}, abs=1e-4)
    assert load_model(summary.checkpoint).config.data.shift == 0


def test_the_checkpoint_that_a_run_found_is_kept_through_all_its_saves(recordings, tmp_path):
    out, previous = tmp_path / "m.pt", tmp_path / "m.pt.previous"
    quick(recordings, out, 1)
    first = out.read_bytes()
    assert not previous.exists()
    for steps, resume in ((2, False), (4, True)):
        quick(recordings, out, steps, {"run.save_every": 1}, resume=resume)
        assert previous.read_bytes() == first != out.read_bytes()
    second = out.read_bytes()
    quick(recordings, out, 1)
    assert previous.read_bytes() == second and not (tmp_path / "m.pt.resume.previous").exists()

    previous.write_text("notes")
    before = snapshot(tmp_path)
    with pytest.raises(OutputError, match=r"m\.pt\.previous exists and is not a checkpoint"):
        quick(recordings, out, 1)
    assert snapshot(tmp_path) == before


def test_a_stopped_run_is_kept_when_another_starts_afresh(recordings, tmp_path):
    quick(recordings, tmp_path / "m.pt", 1)
    (tmp_path / "m.pt").unlink()
    stopped = (tmp_path / "m.pt.resume").read_bytes()
    quick(recordings, tmp_path / "m.pt", 3, {"run.save_every": 1})
    assert (tmp_path / "m.pt.resume.previous").read_bytes() == stopped


def test_a_second_writer_is_refused_and_the_first_finishes(cli, recordings, tmp_path, monkeypatch):
    out, update, seconds = tmp_path / "m.pt", Stage.update, []

    def update_with_rivals(stage, batches):
        for command in (("train", "--model", "guide"), ("guide", "--ckpt", out)):
            seconds.append(cli("mtid", *command, "--data", recordings, "--out", out))
        return update(stage, batches)

    monkeypatch.setattr(Stage, "update", update_with_rivals)
    quick(recordings, out, 1, model="skip-plan")
    assert [second.refused("Another run is writing", out) for second in seconds] == [True, True]
    assert load_model(out).config.model == "skip-plan"


@pytest.mark.filterwarnings("ignore:The scale")
def test_validation_videos_are_scored_as_it_goes_and_teach_nothing(cli, tmp_path):
    videos = {"a": "pqrsp", "b": "pqrsp", "c": "pqrsq"}
    stage = {"steps": 40, "learning_rate": 0.02, "warmup": 0, "ema_decay": 0}
    stage |= {"observation_noise": 0, "observation_dropout": 0}
    settings = QUICK_TRAINING | {f"train.{key}": value for key, value in stage.items()}

    def run(split):
        data = write_dataset(tmp_path / split, labels(videos, c=split), videos=videos)
        noise = np.random.default_rng(0).normal(0, 0.1, (3, 40, 2))
        for name, own in zip(videos, noise, strict=True):
            np.save(path := data / f"features/{name}.npy", np.load(path) + own)
        flags = ("--model", "skip-plan", "--out", data / "m.pt", "--json", *set_flags(settings))
        return cli("mtid", "train", "--data", data, *flags), load_model(data / "m.pt")

    (watched, model), (unwatched, same) = run("val"), run("test")
    torch.testing.assert_close(model.state_dict(), same.state_dict(), rtol=0, atol=0)
    assert model.trained_on == same.trained_on and unwatched.json["validation_sr"] is None
    rows = map(json.loads, (tmp_path / "val/m.metrics.jsonl").read_text().splitlines())
    logged = {row["update"]: row["validation_sr"] for row in rows if "validation_sr" in row}
    assert list(logged) == list(range(4, 41, 4))
    sr = evaluate(tmp_path / "val/m.pt", tmp_path / "test").model.sr
    assert 0 < sr < 100 and watched.json["validation_sr"] == logged[40] == pytest.approx(sr)
    assert f"Update 40: SR {sr:.1f} on the validation videos." in watched.err


@pytest.mark.parametrize(("window", "starts"), [("pdpp", [22, 24, 26]), ("before", [16, 15, 14])])
def test_shifted_observations_move_into_the_step_that_they_show(tmp_path, window, starts):
    times = [("p", 11, 20), ("q", 20, 35), ("r", 35, 37), ("s", 37, 58)]
    rows = "".join(f"a,{step},{start},{end},train\n" for step, start, end in times)
    data = write_dataset(tmp_path, "video,step,start,end,split\n" + rows, seconds=60, videos="a")
    dataset = load_dataset(data, 3, DataConfig(window), ["train"])
    parts = shifted_windows(dataset, 3, 0.5)
    assert [part.start[1, 0] for part in parts] == starts
    # A step of two seconds has no time to spare.
    assert [part.goal[:, 0].tolist() for part in parts] == [[35, 53], [35, 50], [35, 47]]
    assert all(np.array_equal(part.steps, dataset.windows["train"].steps) for part in parts)
    assert shifted_windows(dataset, 3, 0) == []


def test_the_shift_reaches_the_batches(recordings, tmp_path):
    plain, shifted = (
        quick(recordings, tmp_path / f"{n}.pt", 1, {"data.shift": n}, model="skip-plan")
        for n in (0, 1)
    )
    assert torch.equal(plain["scaler.mean"], shifted["scaler.mean"])
    assert any(not torch.equal(plain[name], shifted[name]) for name in plain)


@pytest.fixture
def new_memory_is_nan(monkeypatch):
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *a, **k: empty_like(*a, **k).fill_(torch.nan))


@pytest.mark.usefixtures("new_memory_is_nan")
def test_momentum_starts_from_zero_when_the_first_fp16_update_overflows():
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(network.weight)
    config = StageConfig(optimizer="sgd", learning_rate=0.5, warmup=0)
    objective = Objective("planner", network, lambda x: network(x).float().sum())
    stage = Stage(objective, config, Process(torch.device("cpu")), torch.float16)
    batches, weights = SimpleNamespace(get=lambda *_: torch.ones(1, 1)), []
    for _ in range(3):  # the gradient is 1, and the first loss scale of 65,536 is past FP16
        stage.update(batches)
        weights.append(network.weight.item())
    assert weights == pytest.approx([1, 1 - 0.5, 1 - 0.5 - 0.5 * 1.9])


def test_the_checkpoint_holds_the_moving_average(recordings, tmp_path):
    def weight(name, steps, ema_from):
        settings = {"train.ema_from": ema_from, "train.ema_decay": 0.75}
        return quick(recordings, tmp_path / name, steps, settings)["denoiser.unet.output.weight"]

    torch.testing.assert_close(
        weight("a.pt", 7, 4), 0.75 * weight("b.pt", 4, 99) + 0.25 * weight("c.pt", 6, 99)
    )


def test_training_never_opens_a_video_of_a_given_test_split(tmp_path, monkeypatch):
    monkeypatch.undo()  # the guide reads videos too
    opened, map_npy = set(), feature_files.map_npy
    data = write_dataset(tmp_path, labels({"a": "pqrsp", "b": "pqrsp"}, b="test"))
    monkeypatch.setattr(feature_files, "map_npy", lambda p: opened.add(p.stem) or map_npy(p))
    quick(data, tmp_path / "m.pt", 2)
    assert opened == {"a"}


def test_divergence_stops_training_and_keeps_the_last_good_checkpoint(recordings, tmp_path):
    quick(recordings, tmp_path / "m.pt", 2)
    earlier = (tmp_path / "m.pt").read_bytes()
    reckless = {"train.learning_rate": 1e9, "train.warmup": 10**6, "run.save_every": 1}
    reckless["train_classifier.steps"] = 1
    with pytest.raises(TrainingError, match=r"diverged.*m\.pt\.resume"):
        quick(recordings, tmp_path / "m.pt", 30, reckless)
    assert (tmp_path / "m.pt").read_bytes() == earlier
    assert all(
        weight.isfinite().all() for weight in load_model(tmp_path / "m.pt.resume").parameters()
    )


@pytest.mark.parametrize("model", ["mtid", "skip-plan"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_full_precision(recordings, tmp_path, model, precision):
    def loss(name):
        settings = QUICK_TRAINING | {"run.precision": name}
        return train(
            recordings,
            4,
            tmp_path / name,
            model=model,
            preset="tiny",
            settings=settings,
            train_steps=2,
        ).loss

    mixed, full = loss(precision), loss("fp32")
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.1)


WITHOUT_RANDOM_DRAWS = """
import torch
from mtid.launch import mtid
torch.randn_like, torch.randint_like = torch.ones_like, lambda task, steps: task % steps
mtid()
"""


def test_two_processes_train_like_one(recordings, tmp_path, monkeypatch):
    # Without dropout and random draws, a gradient depends only on which windows are in the batch.
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    monkeypatch.setattr(torch, "randint_like", lambda task, steps: task % steps)
    (script := tmp_path / "train.py").write_text(WITHOUT_RANDOM_DRAWS)
    stage = {"batch_size": 8, "observation_dropout": 0, "optimizer": "sgd", "learning_rate": 0.5}
    settings = QUICK_TRAINING | {"classifier.dropout": 0, "interpolation.dropout": 0}
    settings |= {f"{s}.{key}": v for s in ("train", "train_classifier") for key, v in stage.items()}
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    launcher += " --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    flags = "train --horizon=4 --preset=tiny --train-steps=6 --device=cpu --json"
    command = [sys.executable, *launcher.split(), "--", script, *flags.split()]
    result = subprocess.run(
        [*command, *set_flags(settings), "--data", recordings, "--out", tmp_path / "two.pt"],
        capture_output=True,
        text=True,
        timeout=400,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["updates"] == {"classifier": 6, "planner": 6}
    one = quick(recordings, tmp_path / "one.pt", 6, settings)
    torch.testing.assert_close(load_model(tmp_path / "two.pt").state_dict(), one, atol=1e-4, rtol=0)


def test_a_setting_of_another_model_is_named(cli, recordings, tmp_path):
    flags = ("--model", "guide", "--set", "unet.width=64", "--set", "data.split_seed=1")
    result = cli("mtid", "train", "--data", recordings, "--out", tmp_path / "m.pt", *flags)
    assert result.status == 0 and "no effect on --model guide: unet.width." in result.err
