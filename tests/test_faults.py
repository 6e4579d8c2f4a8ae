"""Every writer, stopped at several points: what was there stays whole, and work can go on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mtid.checkpoint import load_model, save_checkpoint
from mtid_export.engines.build import build_engines
from mtid_runtime import Planner
from mtid_runtime.bundle import Bundle
from tests.conftest import COMMANDS
from tests.factories import QUICK_TRAINING, copy_of, exported, random_model, set_flags, snapshot
from tests.videos import plain, write_video


@pytest.fixture(scope="module")
def suffer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", "tests.faulty"], cwd=Path(__file__).parents[1], **pipes
    ) as server:

        def call(fault, point, command, *arguments):
            print(
                json.dumps([COMMANDS[command], list(map(str, arguments)), fault, point]),
                file=server.stdin,
                flush=True,
            )
            status, output = json.loads(server.stdout.readline())
            assert status == {"kill": -9, "interrupt": 130}.get(fault, 1), output
            assert "Traceback" not in output
            assert ("Cannot write" in output) == (fault in ("full", "quota")), output

        yield call


def leftovers(folder):
    return list(folder.rglob("*.partial"))


def test_training(suffer, cli, recordings, trained, tmp_path):
    def command(name):
        flags = set_flags(QUICK_TRAINING | {"run.save_every": 2})
        return (
            "mtid",
            "train",
            "--data",
            recordings,
            "--preset=tiny",
            "--train-steps=8",
            *flags,
            "--out",
            tmp_path / name,
        )

    earlier = copy_of(trained, tmp_path).rename(tmp_path / "broken.pt").read_bytes()
    faults = [
        ("kill", 1),
        ("quota", 50_000),
        ("kill", 6),
        ("full", 5),
        ("interrupt", 7),
        ("kill", 5),
        ("kill", 3),
    ]
    for fault in faults:
        suffer(*fault, *command("broken.pt"), "--resume")
        assert (tmp_path / "broken.pt").read_bytes() == earlier
    assert "Resuming the planner after update 6" in cli(*command("broken.pt"), "--resume").err
    cli(*command("unbroken.pt"))
    weights = [load_model(tmp_path / name).state_dict() for name in ("broken.pt", "unbroken.pt")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (tmp_path / "broken.metrics.jsonl").read_text() == (
        tmp_path / "unbroken.metrics.jsonl"
    ).read_text()
    assert leftovers(tmp_path) == []


def test_export(suffer, cli, tmp_path):
    root = exported(tmp_path, random_model("skip-plan")).root
    save_checkpoint(random_model("skip-plan", seed=1), tmp_path / "new.pt")
    earlier = snapshot(root)
    last_flush = len(earlier) + 1  # each file, then their folder
    command = ("mtid-export", "--ckpt", tmp_path / "new.pt", "--out", root, "--precision=fp32")
    command += ("--force",)
    for fault in [("quota", 1000), ("full", 3), ("interrupt", 2), ("kill", last_flush)]:
        suffer(*fault, *command)
        assert snapshot(root) == earlier
    suffer("kill", last_flush + 1, *command)  # just after the exchange
    assert Bundle.open(root).manifest.source.checkpoint == "new.pt"
    assert cli(*command).status == 0
    assert leftovers(tmp_path) == []


def test_engine_building(suffer, simulate, bundle, tmp_path):
    simulate()
    root = copy_of(bundle.root, tmp_path)
    build_engines(Bundle.open(root), max_batch=2)
    for fault in [
        ("quota", 1000),
        ("full", 3),
        ("interrupt", 1),
        *(("kill", point) for point in (1, 2, 3, 4, 9)),
    ]:
        suffer(*fault, "mtid-build", root, "--max-batch=3", "--force")
        Planner.load(root, "tensorrt").close()
    assert build_engines(Bundle.open(root), max_batch=3).selftest.passed
    assert (len(list(root.glob("engines/*.engine"))), leftovers(root)) == (3, [])


def test_feature_extraction(suffer, cli, encoder, tmp_path):
    (videos := tmp_path / "videos").mkdir()
    for index in range(3):
        write_video(videos / f"{index}.mp4", [plain(50 * index)] * 60, fps=2)
    command = ("mtid", "features", videos, "--encoder", encoder, "--out")
    cli(*command, tmp_path / "unbroken")
    whole = snapshot(tmp_path / "unbroken")
    for fault in [
        ("kill", 1),
        ("quota", 1000),
        ("kill", 3),
        ("full", 1),
        ("interrupt", 3),
        ("kill", 1),
    ]:
        suffer(*fault, *command, tmp_path / "broken")
        visible = {
            path: data
            for path, data in snapshot(tmp_path / "broken").items()
            if ".partial" not in str(path)
        }
        if description := visible.pop(Path("dataset.json"), None):  # its aspects come last
            assert json.loads(description)["encoder"]
        assert visible.items() <= whole.items()
    assert cli(*command, tmp_path / "broken", "--json").json["reused"] == ["0", "1"]
    assert snapshot(tmp_path / "broken") == whole
