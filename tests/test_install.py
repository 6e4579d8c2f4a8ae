"""The project as users install it, run outside the checkout: `make check-install`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.factories import snapshot

pytestmark = pytest.mark.install
CHECKOUT = Path(__file__).parents[1]
INSTALL = ("install", "--quiet", "--no-compile")


def environment(folder, python):
    """Make a virtual environment, and return a function that runs its commands."""

    def run(command, *arguments, status=0):
        words = [folder / "env/bin" / command, *map(str, arguments)]
        result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result

    subprocess.run([python, "-m", "venv", folder / "env"], check=True)
    return run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def workstation(tmp_path_factory):
    """Shared by the two sources, so that the dependencies are installed once."""
    folder = tmp_path_factory.mktemp("workstation")
    yield environment(folder, sys.executable)
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_with_the_all_extra(source, workstation, wheel, recordings, tmp_path):
    # pip 23 takes a file URL for git only if it names a host.
    git = CHECKOUT.as_uri().replace("file://", "git+file://localhost", 1)
    url = wheel.as_uri() if source == "wheel" else git
    pins = ["-c", CHECKOUT / "constraints.txt"] if sys.version_info[:2] == (3, 11) else []
    run, model, bundle = workstation, tmp_path / "m.pt", tmp_path / "m.bundle"
    run("pip", "uninstall", "--yes", "mtid")
    run("pip", *INSTALL, *pins, f"mtid[all] @ {url}")
    run("mtid", "train", "--data", recordings, "--preset=tiny", "--train-steps=60", "--out", model)
    assert f"mtid-build {bundle}" in run("mtid-export", "--ckpt", model).stdout
    np.save(x := tmp_path / "x.npy", np.ones(24))
    plan = run("mtid-plan", bundle, "--start", x, "--goal", x, "--json")
    assert len(json.loads(plan.stdout)["steps"]) == 3
    run("mtid-bench", "parity", bundle, "--ckpt", model)


def test_a_plain_install_plans_under_python_310_and_numpy_1(wheel, bundle, checkpoint, tmp_path):
    python = os.environ.get("MTID_PYTHON310") or pytest.skip("set MTID_PYTHON310 to a Python 3.10")
    run = environment(tmp_path, python)
    run("pip", *INSTALL, wheel, "numpy<2")
    packages = run("pip", "list", "--format=freeze").stdout
    assert "numpy==1." in packages and "torch" not in packages and "onnx==" not in packages

    moved = shutil.copytree(bundle.root, tmp_path / "moved here")
    for path in (*moved.iterdir(), moved):
        path.chmod(0o555)
    before = snapshot(moved)
    start, goal = checkpoint.queries[0].numpy()
    np.save(tmp_path / "start.npy", start)
    np.save(tmp_path / "goal.npy", goal)
    expected = checkpoint.model.plan([start], [goal], seed=5).scores[0].argmax(dim=1).tolist()
    command = ("mtid-plan", moved, "--start=start.npy", "--goal=goal.npy", "--seed=5")
    assert json.loads(run(*command, "--json").stdout)["step_ids"] == expected
    for precision in bundle.manifest.precisions:
        report = run("mtid-bench", "selftest", moved, "--precision", precision)
        assert "Self-test passed" in report.stdout
    assert "p99" in run("mtid-bench", "latency", moved, "--runs=2").stdout
    example = CHECKOUT / "examples/worker_thread.py"
    assert ">" in run("python", example, moved, "start.npy", "goal.npy").stdout
    for refused, fix in [
        ((*command, "--backend=tensorrt"), 'pip install ".[jetson]"'),
        (("mtid-build", moved), "TensorRT is not installed"),
        (("mtid-export", "--ckpt=m.pt"), 'pip install ".[all]"'),
    ]:
        (message,) = run(*refused, status=1).stderr.splitlines()
        assert fix in message
    assert snapshot(moved) == before  # root ignores permissions, so look
