"""The real back-end code against the simulator, and with `-m gpu` against real TensorRT."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mtid_export.engines.build import build_engines
from mtid_runtime import MtidWarning, Planner
from mtid_runtime.backends.tensorrt.backend import why_unavailable
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.errors import BackendError, InputError, PlanningError
from tests.factories import copy_of, exported, queries, random_model
from tests.simulator import RTX, VERSIONS
from tests.videos import plain


@pytest.fixture(params=[*VERSIONS, RTX, pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request, simulate):
    if request.param != "real":
        simulate(request.param)
    elif reason := why_unavailable():
        pytest.skip(reason)


def built(bundle, folder, precision="fp16", max_batch=4):
    root = copy_of(bundle.root, folder)
    assert build_engines(Bundle.open(root), precision, max_batch=max_batch).selftest.passed
    return root


@pytest.fixture
def device(simulate):
    return simulate()


@pytest.fixture
def root(device, bundle, tmp_path):
    return built(bundle, tmp_path)


@pytest.fixture
def query(checkpoint):
    return [array[0] for array in queries(checkpoint.model.problem, 1)[:2]]


def test_plans_equal_the_cpu_back_ends(any_gpu, bundle, checkpoint, tmp_path):
    root = built(bundle, tmp_path, "fp32")
    starts, goals, _ = queries(checkpoint.model.problem, 9)
    with Planner.load(root, "tensorrt", "fp32") as gpu, Planner.load(root, "onnxruntime") as cpu:
        for count, options in [
            (1, {}),
            (9, {"seed": 3}),
            (3, {"samples": 2}),
            (2, {"samples": 9}),
            (2, {"task": "task 2"}),
        ]:
            ours, theirs = (
                p.plan_batch(starts[:count], goals[:count], **options) for p in (gpu, cpu)
            )
            for found, expected in zip(ours, theirs, strict=True):
                assert (found.task, found.alternatives) == (expected.task, expected.alternatives)
                np.testing.assert_allclose(found.scores, expected.scores, atol=1e-3)


def test_fp16_is_the_default_and_keeps_the_plans(any_gpu, bundle, checkpoint, tmp_path):
    root = built(bundle, tmp_path)
    starts, goals, noise = queries(checkpoint.model.problem, 20)
    with Planner.load(root) as planner:
        assert (planner.backend, planner.precision) == ("tensorrt", "fp16")
        scores = np.stack([p.scores for p in planner.plan_batch(starts, goals, noise=noise)])
    assert plans_agree(checkpoint.model.plan(starts, goals, noise).scores.numpy(), scores).all()


def test_eight_threads_get_the_answers_of_one(any_gpu, bundle, checkpoint, tmp_path):
    starts, goals, _ = queries(checkpoint.model.problem, 32)
    planner = Planner.load(built(bundle, tmp_path), "tensorrt")
    alone = [planner.plan(start, goal) for start, goal in zip(starts, goals, strict=True)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(planner.plan, starts, goals))
        pool.submit(planner.close).result()
    assert len({plan.scores.tobytes() for plan in alone}) == 32  # none was overwritten
    assert all(np.array_equal(a.scores, b.scores) for a, b in zip(alone, together, strict=True))
    with pytest.raises(PlanningError, match="closed"):
        planner.plan(starts[0], goals[0])


@pytest.mark.parametrize("model", ["pdpp", "skip-plan"])
def test_other_models_plan(any_gpu, model, tmp_path):
    checkpoint = random_model(model, 4)
    root = exported(tmp_path, checkpoint).root
    assert build_engines(Bundle.open(root), "fp32", max_batch=2).selftest.passed
    starts, goals, _ = queries(checkpoint.model.problem, 5)
    with Planner.load(root, "tensorrt") as planner:
        scores = [plan.scores for plan in planner.plan_batch(starts, goals)]
    np.testing.assert_allclose(scores, checkpoint.model.plan(starts, goals).scores, atol=1e-3)


def test_the_encoder_runs_as_an_engine(any_gpu, camera_bundle, tmp_path):
    root = built(camera_bundle, tmp_path)
    with Planner.load(root, "tensorrt") as gpu, Planner.load(root, "onnxruntime") as cpu:
        np.testing.assert_allclose(
            gpu.vision.picture(plain(90)), cpu.vision.picture(plain(90)), atol=5e-3
        )


def test_a_thousand_plans_allocate_nothing_and_cross_the_bus_once_each(
    device, checkpoint, tmp_path, query
):
    root = exported(tmp_path, checkpoint, ddim_steps=2).root
    build_engines(Bundle.open(root), "fp32", max_batch=4)
    with Planner.load(root, "tensorrt") as planner:
        before = device.counts.copy()
        for index in range(1000):
            planner.plan(*query, samples=1 + index % 3)
        once = dict.fromkeys(["cuGraphLaunch", "upload", "download", "synchronize"], 1000)
        assert device.counts - before == once | {"execute": 4000}


def test_many_samples_run_classifier_and_interpolation_once(device, root, query):
    with Planner.load(root, "tensorrt") as planner:
        before = device.counts["execute"]
        planner.plan(*query, samples=12)
        assert device.counts["execute"] - before == 2 + 3 * 10


@pytest.mark.parametrize(
    "fault",
    [
        "no bindings",
        "cuStreamBeginCapture",
        "cuStreamEndCapture",
        "cuGraphInstantiate",
        "faithful capture",
        "enqueue",
    ],
)
def test_without_a_capture_it_enqueues_and_says_so(
    device, root, query, fault, monkeypatch, cli, tmp_path
):
    with Planner.load(root, "tensorrt") as planner:
        expected = planner.plan(*query).step_ids
    if fault == "no bindings":
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    elif fault == "enqueue":
        device.fail(
            "execute_async_v3", after=4 * 12 + 2 * 10 + 5
        )  # past the warm-up, inside a capture
    else:
        device.fail(fault, after=2)
    for name, observation in zip("sg", query, strict=True):
        np.save(tmp_path / name, observation)
    before = device.counts.copy()
    result = cli(
        "mtid-plan", root, "--start", tmp_path / "s.npy", "--goal", tmp_path / "g.npy", "--json"
    )
    assert (result.json["backend"], result.json["step_ids"]) == ("tensorrt", expected)
    assert "no CUDA graph" in result.err
    assert (device.counts - before)["cuGraphLaunch"] == 3 * (fault == "faithful capture")


@pytest.mark.parametrize(
    ("call", "after", "reason"),
    [
        *(
            (call, n, "out of memory")
            for call in ("mem_alloc", "pagelocked_empty")
            for n in range(3)
        ),
        ("deserialize_cuda_engine", 1, "simulated deserialisation failure.*mtid-build .* --force"),
        ("create_execution_context", 3, "out of memory"),
        ("set_input_shape", 4, "outside the profile"),
        ("set_tensor_address", 9, "cannot bind"),
        ("execute_async_v3", 5, "simulated enqueue failure"),
        ("synchronize", 0, "launch failure"),
    ],
)
def test_a_failed_load_gives_the_reason_and_leaks_nothing(device, root, call, after, reason):
    device.fail(call, after)
    with pytest.raises(BackendError, match=reason):
        Planner.load(root, "tensorrt")
    assert device.leaks() == {}


@pytest.mark.parametrize("call", ["cuGraphLaunch", "synchronize", "execute_async_v3"])
def test_a_failed_plan_leaves_the_planner_usable(device, root, query, call, monkeypatch):
    if call == "execute_async_v3":
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with Planner.load(root, "tensorrt") as planner:
        expected = planner.plan(*query).scores
        device.fail(call, after=5 * (call == "execute_async_v3"))
        with pytest.raises(BackendError):
            planner.plan(*reversed(query))
        assert np.array_equal(planner.plan(*query).scores, expected)


def test_a_forgotten_planner_is_released(device, root):
    planner = Planner.load(root, "tensorrt")
    assert device.leaks()
    del planner
    gc.collect()
    assert device.leaks() == {}


def test_the_interpreter_exits_cleanly_without_close(root):
    program = f"""
import atexit, operator, threading
from tests.simulator import install
device = install(operator.setitem, "10.3.0")
atexit.register(lambda: print(device.violations, device.leaks()))
from mtid_runtime import Planner
planner = Planner.load({str(root)!r}, "tensorrt")
thread = threading.Thread(target=planner.plan, args=([1.0] * 24, [1.0] * 24))
thread.start()
"""
    # weakref's exit hook must come after ours, so that it runs first
    result = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "[] {}\n", "")


def test_a_named_back_end_never_falls_back_and_auto_says_why(device, bundle):
    with pytest.raises(BackendError, match=r"missing.*mtid-build"):
        Planner.load(bundle.root, "tensorrt")
    with pytest.warns(MtidWarning, match="mtid-build"), Planner.load(bundle.root) as planner:
        assert planner.backend == "onnxruntime"
        assert "missing" in planner.backend_reason
    with pytest.raises(InputError, match="fp16 or fp32"):
        Planner.load(bundle.root, "tensorrt", "int8")


def test_without_a_gpu_there_is_one_clear_error(device, bundle, cli):
    device.present = False
    assert cli("mtid-bench", "selftest", bundle.root, "--backend", "tensorrt").refused(
        "no usable GPU"
    )
