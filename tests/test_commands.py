"""Rules that hold for every command."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from mtid_bench.random_model import random_checkpoint
from mtid_runtime.core.extras import EXTRA_OF_MODULE
from tests.factories import copy_of, exported, flip_byte, snapshot
from tests.videos import plain, write_video


@pytest.fixture
def expand(bundle, trained, recordings, encoder, tmp_path):
    """Split a command line, replacing the words in capitals with paths."""
    np.save(tmp_path / "x.npy", np.ones(24))
    (tmp_path / "videos").mkdir()
    write_video(tmp_path / "videos/v.mp4", [plain(0)] * 3)
    paths = {
        "BUNDLE": bundle.root,
        "CKPT": trained,
        "DATA": recordings,
        "X": tmp_path / "x.npy",
        "NEW": tmp_path / "new",
        "VIDEOS": tmp_path / "videos",
        "ENCODER": encoder,
    }
    return lambda line, **others: [(paths | others).get(word, word) for word in line.split()]


@pytest.mark.parametrize(
    "line",
    [
        "mtid eval --ckpt BAD --data DATA",
        "mtid import --planner BAD --classifier BAD --data DATA --horizon 3 --out NEW",
        "mtid-export --ckpt BAD",
        "mtid-bench parity BUNDLE --ckpt BAD",
        "mtid-bench latency BUNDLE --ckpt BAD",
    ],
)
def test_a_damaged_or_missing_checkpoint_is_refused(cli, expand, trained, tmp_path, line):
    flip_byte(bad := copy_of(trained, tmp_path))
    assert cli(*expand(line, BAD=bad)).refused(bad, "altered")
    assert cli(*expand(line, BAD=tmp_path / "gone")).refused(tmp_path / "gone")


@pytest.mark.parametrize(
    "line",
    [
        "mtid-plan BAD --start X --goal X",
        "mtid-build BAD",
        "mtid-bench selftest BAD",
        "mtid-bench latency BAD",
        "mtid-bench parity BAD --ckpt CKPT",
    ],
)
def test_a_damaged_or_missing_bundle_is_refused(cli, expand, bundle, trained, tmp_path, line):
    flip_byte((bad := copy_of(bundle.root, tmp_path)) / "denoise.fp32.onnx")
    assert cli(*expand(line, BAD=bad)).refused(bad / "denoise.fp32.onnx")
    assert cli(*expand(line, BAD=trained)).refused(trained, "not a bundle")


@pytest.mark.parametrize("kind", ["file", "folder"])
@pytest.mark.parametrize(
    "line",
    [
        "mtid data DATA --out MINE",
        "mtid train --data DATA --out MINE",
        "mtid eval --ckpt CKPT --data DATA --plot MINE",
        "mtid import --planner CKPT --classifier CKPT --data DATA --horizon 3 --out MINE",
        "mtid features VIDEOS --encoder ENCODER --out MINE",
        "mtid-export --ckpt CKPT --out MINE",
        "mtid-bench latency BUNDLE --report MINE",
        "mtid-bench checkpoint --out MINE",
        "mtid-bench gpu-check --out MINE",
        "mtid-demo --out MINE",
    ],
)
def test_what_we_did_not_write_is_left_alone(cli, expand, tmp_path, line, kind):
    mine = tmp_path / "mine.png"
    precious = mine / "features/a.npy" if kind == "folder" else mine
    precious.parent.mkdir(parents=True, exist_ok=True)
    precious.write_text("precious")
    before = snapshot(tmp_path)
    assert cli(*expand(line, MINE=mine)).refused(mine, "left alone")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("mtid data DATA --horizon 17", "3 to 16"),
        ("mtid data NEW", "not a folder"),
        ("mtid data VIDEOS", "holds no dataset"),
        ("mtid train --data VIDEOS --out NEW", "`mtid features` makes a dataset"),
        ("mtid train --data DATA --out NEW --horizon 2", "3 to 16"),
        ("mtid train --data DATA --out NEW --horizon 7", "no usable video"),
        ("mtid train --data DATA --out NEW --train-steps 0", "train_steps"),
        ("mtid train --data DATA --out NEW --set width=3", "unet.width"),
        ("mtid train --data DATA --out NEW --device gpu", "no device"),
        ("mtid eval --ckpt CKPT --data DATA --samples 10001", "10,000"),
        ("mtid eval --ckpt CKPT --data DATA --set unet.width=8", "fixed by training"),
        ("mtid features DATA --out NEW", "holds no videos"),
        ("mtid-export --ckpt CKPT --out NEW --precision int2", "int2"),
        ("mtid-export --ckpt CKPT --out NEW --ddim-steps 0", "--ddim-steps"),
        ("mtid-export --ckpt CKPT --out NEW --ddim-steps 999", "ddim_steps"),
        ("mtid-export --ckpt CKPT --out NEW --min-agreement 101", "0 to 100"),
        ("mtid-plan BUNDLE --start X --goal X --samples 10001", "10,000"),
        ("mtid-plan BUNDLE --start X --goal X --task dance", "Unknown task"),
        ("mtid-plan BUNDLE --start X --goal NEW", "--goal"),
        ("mtid-plan BUNDLE --start CKPT --goal X", "not a NumPy"),
        ("mtid-build BUNDLE --max-batch 0", "max_batch"),
        ("mtid-bench latency BUNDLE --peers", "--ckpt"),
        ("mtid-bench latency BUNDLE --samples 10001", "10,000"),
        ("mtid-bench latency BUNDLE --precision fp64", "fp64"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(cli, expand, tmp_path, line, words):
    assert cli(*expand(line)).refused(words)
    assert not (tmp_path / "new").exists()


def test_names_stay_text(cli, expand, checkpoint, tmp_path):
    steps = tuple(f"[bold]切る{index}[/x] :smile: \x1b[2J" for index in range(7))
    problem = dataclasses.replace(checkpoint.model.problem, steps=steps)
    root = exported(tmp_path, random_checkpoint(checkpoint.model.config, problem)).root
    command = expand("mtid-plan ROOT --start X --goal X --samples 4", ROOT=root)
    out = cli(*command).out
    assert out.count("[/x] :smile: \\x1b[2J") >= 6 and "\x1b" not in out
    assert set(cli(*command, "--json").json["steps"]) <= set(steps)


def test_a_path_that_is_not_unicode(cli, expand, bundle, tmp_path):
    root = copy_of(bundle.root, tmp_path).rename(tmp_path / "caf\udce9.bundle")
    assert (
        len(cli(*expand("mtid-plan ROOT --start X --goal X --json", ROOT=root)).json["steps"]) == 3
    )


def test_a_warning_reaches_the_terminal(cli, expand, tmp_path):
    np.save(tmp_path / "faint.npy", np.full(24, 0.001))
    result = cli(
        *expand("mtid-plan BUNDLE --start X --goal FAINT --json", FAINT=tmp_path / "faint.npy")
    )
    assert "Warning: The scale of the goal" in result.err
    assert result.json["precision"] == "fp32"


@pytest.mark.parametrize(
    ("entry", "line", "status"),
    [
        ("mtid", "train --data DATA --out NEW", 1),
        ("export", "--ckpt CKPT", 1),
        ("mtid", "data DATA", 0),
        ("mtid", "settings", 0),
        ("bench", "selftest BUNDLE", 0),
        ("bench", "latency BUNDLE --runs 1 --threads 1", 0),
        ("plan", "BUNDLE --start X --goal X", 0),
        ("build", "--version", 0),
    ],
)
def test_without_the_extra_a_command_runs_or_names_the_install_line(expand, entry, line, status):
    result = run_without(EXTRA_OF_MODULE, entry, expand(line))
    assert (result.returncode, 'pip install ".[all]"' in result.stderr) == (status, status == 1)
    assert "Traceback" not in result.stderr


def test_a_dataset_is_checked_without_pytorch(recordings):
    assert run_without(["torch", "onnx"], "mtid", ["data", recordings]).returncode == 0


def run_without(libraries, entry, arguments):
    hidden = dict.fromkeys(libraries)
    program = f"import sys; sys.modules.update({hidden}); import mtid.launch as m; m.{entry}()"
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True)
