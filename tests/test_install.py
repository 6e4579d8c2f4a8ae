"""The project as users install it, run outside the checkout: `make check-install`."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image

from mtid_runtime import Planner
from tests.factories import labels, snapshot, write_dataset
from tests.videos import plain, write_video

pytestmark = pytest.mark.install
CHECKOUT = Path(__file__).parents[1]
INSTALL = ("install", "--quiet", "--no-compile")


def environment(folder, python):
    """Make a virtual environment, and return a function that runs its commands."""

    def run(command, *arguments, status=0):
        words = [folder / "env/bin" / command, *map(str, arguments)]
        alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(words, cwd=folder, env=alone, capture_output=True, text=True)
        assert status in (None, result.returncode), result.stderr
        return result

    subprocess.run([python, "-m", "venv", folder / "env"], check=True)
    return run


def requirements(wheel, extra="", python="3.10"):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        lines = re.findall(r"^Requires-Dist: (.*)", archive.read(name).decode(), re.MULTILINE)
    where = {"extra": extra, "python_version": python}
    return [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(where)]


def floors(wheel, extra=""):
    """The lowest version that is allowed of each requirement, which must all have one."""
    return {
        needed.name: max(Version(s.version) for s in needed.specifier if s.operator == ">=")
        for needed in requirements(wheel, extra)
    }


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
    for command in ("mtid-build", "mtid-serve", "mtid-ros", "mtid-demo"):
        assert run(command, "--version").stdout.startswith("mtid ")


@pytest.fixture(params=["newest", "floors"])
def robot(request, wheel, tmp_path):
    """A Python 3.10 with NumPy 1, and a function that installs an extra there."""
    python = os.environ.get("MTID_PYTHON310") or pytest.skip("set MTID_PYTHON310 to a Python 3.10")
    run, at_floors = environment(tmp_path, python), request.param == "floors"

    def install(extra=""):
        lowest = floors(wheel, extra) if at_floors else {}
        pins = [f"{name}=={version}" for name, version in lowest.items()]
        run("pip", *INSTALL, f"{wheel}[{extra}]" if extra else wheel, "numpy<2", *pins)
        return run("pip", "list", "--format=freeze").stdout

    yield run, install, at_floors
    shutil.rmtree(tmp_path / "env")


def test_the_plain_and_video_installs_plan(robot, bundle, checkpoint, camera_bundle, tmp_path):
    run, install, at_floors = robot
    packages = install()
    assert "numpy==1." in packages
    assert not re.search(r"^(torch|onnx|av)==", packages, re.MULTILINE)
    check_plain(run, bundle, checkpoint, tmp_path, at_floors)
    install("video")
    check_video(run, camera_bundle, tmp_path)


@pytest.mark.parametrize(
    ("extra", "old", "new"), [("jetson", "3.10", "3.12"), ("ros", "3.12", "3.14")]
)
def test_an_extra_keeps_numpy_1_only_where_the_system_was_built_for_it(wheel, extra, old, new):
    def allows_numpy_2(python):
        needed = requirements(wheel, extra, python)
        return all("2.2" in each.specifier for each in needed if each.name == "numpy")

    assert (allows_numpy_2(old), allows_numpy_2(new)) == (False, True)


def check_video(run, bundle, folder):
    """A clip and a picture give the features and the plan that they give with our versions."""
    frame = plain(0) + np.uint8([200, 40, 90])
    write_video(folder / "now.mp4", [frame] * 40)
    Image.fromarray(frame[..., ::-1]).save(folder / "done.jpg")
    with Planner.load(bundle.root, "onnxruntime") as planner:
        start = planner.vision.clip(folder / "now.mp4")
        expected = planner.plan(start, planner.vision.picture(folder / "done.jpg"))
    plan = run("mtid-plan", bundle.root, "--start=now.mp4", "--goal=done.jpg", "--json").stdout
    assert json.loads(plan)["steps"] == expected.steps
    program = (
        "import sys, mtid_runtime\n"
        "print(mtid_runtime.Planner.load(sys.argv[1]).vision.clip('now.mp4').tolist())"
    )
    found = json.loads(run("python", "-c", program, bundle.root).stdout)
    np.testing.assert_allclose(found, start, atol=0.01 * np.abs(start).max())


def check_plain(run, bundle, checkpoint, tmp_path, at_floors):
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
        report = run("mtid-bench", "selftest", moved, "--precision", precision, status=None)
        too_old = precision.startswith("int") and re.search(r"ONNX Runtime 1\.\d+", report.stderr)
        assert "Self-test passed" in report.stdout or (at_floors and too_old), report.stderr
    assert "p99" in run("mtid-bench", "latency", moved, "--runs=2").stdout
    example = CHECKOUT / "examples/worker_thread.py"
    assert ">" in run("python", example, moved, "start.npy", "goal.npy").stdout
    steps = labels({"a": "vwxyz", "b": "zyxwv"}, b="test").encode("utf-16")
    summary = run("mtid", "data", write_dataset(tmp_path, steps), "--json").stdout
    assert json.loads(summary)["step_names"] == list("vwxyz")
    for refused, fix in [
        ((*command, "--backend=tensorrt"), 'pip install ".[jetson]"'),
        (("mtid-build", moved), "TensorRT is not installed"),
        (("mtid-export", "--ckpt=m.pt"), 'pip install ".[all]"'),
    ]:
        (message,) = run(*refused, status=1).stderr.splitlines()
        assert fix in message
    assert snapshot(moved) == before  # root ignores permissions, so look
