"""Programs that follow the manual: its examples run, and the names that it has shown remain."""

import ast
import inspect
import pkgutil
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from mtid.checkpoint import load_model
from mtid_runtime import Planner, Session, errors
from tests.manual import ROOT, programs

STORED = Path(__file__).parent / "stored/format-2"

# As released. Arguments may be added, but one that is here goes only with an upgrade step.
RELEASED_CALLS = {
    "mtid_runtime:Planner.load": "path, backend, precision, *, threads",
    "mtid_runtime:Planner.route": "self, start, goal, *, length, done, avoid, task, top",
    "mtid_runtime:Planner.plan": "self, start, goal, *, seed, task, samples, noise",
    "mtid_runtime:Planner.plan_batch": "self, starts, goals, *, seed, task, samples, noise",
    "mtid_runtime:Session": "planner, *, max_age, max_gap",
    "mtid_runtime:Session.route": "self, start, *, length, top",
    "mtid_runtime:share_thread_pool": "threads",
    "mtid.checkpoint:load_model": "path, device",
    "mtid.training.trainer:train": (
        "data, horizon, out, *, model, preset, settings, train_steps, seed, resume, device, init"
    ),
    "mtid.evaluation.evaluate:evaluate": (
        "checkpoint, data, *, seed, samples, ddim_steps, compare, settings, device, closed_loop, "
        "allow_trained_videos"
    ),
    "mtid_export.export:export_bundle": (
        "checkpoint, out, *, precisions, data, ddim_steps, min_agreement, encoder"
    ),
    "mtid_export.engines.build:build_engines": (
        "bundle, precision, *, max_batch, workspace_mib, force"
    ),
}
RELEASED_ERRORS = (
    "InputError NoRouteError CameraError BundleError CheckpointError DataError BackendError "
    "EngineError PlanningError TrainingError ExportError EncoderError OutputError MissingExtraError"
)


def missing(thing, names):
    return [name for name in names.split() if not hasattr(thing, name)]


@pytest.mark.parametrize("name", RELEASED_CALLS)
def test_a_released_call_takes_its_arguments(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    in_order, _, by_name = RELEASED_CALLS[name].partition(", *, ")
    assert list(parameters)[: len(in_order.split(", "))] == in_order.split(", ")
    assert set(re.findall(r"\w+", by_name)) <= set(parameters)


def test_the_released_names_remain():
    runtime = pkgutil.resolve_name("mtid_runtime")
    assert not missing(runtime, "Alternative Plan Route RouteAlternative MtidError MtidWarning")
    assert all(issubclass(getattr(errors, n), errors.MtidError) for n in RELEASED_ERRORS.split())
    assert not missing(load_model(STORED / "model.pt"), "plan sample problem config guide")
    with Planner.load(STORED / "model.bundle", "onnxruntime") as planner, Session(planner) as run:
        start = np.full(planner.manifest.observation_dim, planner.manifest.feature_rms)
        plan, route = planner.plan(start, start), planner.route(start)
        for thing, names in [
            (planner, "manifest backend precision backend_reason close"),
            (run, "add_frame mark_done avoid update reset from_camera"),
            (run.progress, "goal task done avoid"),
            (plan, "steps step_ids task scores task_logits familiar"),
            (plan.alternatives[0], "steps step_ids share"),
            (route, "steps step_ids task finished confidence next_confidence familiar"),
            (route.alternatives[0], "steps step_ids confidence"),
        ]:
            assert not missing(thing, names)


def test_every_import_in_the_manual_works():
    imports = [
        ast.unparse(node)
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for program in programs(page)
        for node in ast.parse(program).body
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert "from mtid_runtime.errors import CameraError" in imports
    exec("\n".join(line for line in imports if line != "import cv2"), {})  # the robot's own


@pytest.fixture
def demo(tmp_path, monkeypatch):
    """A current folder with the files that `make demo` writes, from a stored model."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "model.bundle", "demo/demo.bundle")
    shutil.copy(STORED / "model.pt", "demo/demo.pt")
    problem = load_model("demo/demo.pt").problem
    for name in ("start", "goal"):
        np.save(f"demo/{name}.npy", np.full(problem.observation_dim, problem.feature_rms))
    return problem


def test_the_examples_of_planning_run(demo):
    with_a_bundle, with_pytorch = programs(ROOT / "docs/planning.md")
    exec(with_a_bundle.replace("Make tea", demo.tasks[0]), names := {})
    assert len(names["plan"].steps) == demo.horizon and names["plans"][1].task == demo.tasks[0]
    exec(with_pytorch, names)
    assert names["out"].scores.shape == (5, demo.horizon, len(demo.steps))


def test_the_worker_thread_example_prints_plans(demo, capsys):
    example = runpy.run_path(str(ROOT / "examples/worker_thread.py"))
    example["main"]("demo/demo.bundle", "demo/start.npy", "demo/goal.npy")
    assert capsys.readouterr().out.splitlines()[0].count(" > ") == demo.horizon - 1
