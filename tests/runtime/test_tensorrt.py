"""The real back-end code against the simulator, and with `-m gpu` against real TensorRT."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mtid_export.engines.build import build_engines
from mtid_export.engines.compiler import Compiler
from mtid_export.engines.turing import spell_out_fp32_products
from mtid_runtime import MtidWarning, Planner
from mtid_runtime.backends.tensorrt import why_unavailable
from mtid_runtime.backends.tensorrt.cuda import Buffers, Stream, open_gpu
from mtid_runtime.backends.tensorrt.cuda_graph import CudaGraph
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import plans_agree
from mtid_runtime.errors import BackendError, InputError, PlanningError
from tests.factories import copy_of, exported, queries, random_model
from tests.runtime.linear_bundles import with_guide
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
            (3, {}),
            (1, {"samples": 3}),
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


@pytest.mark.parametrize(
    "any_gpu", [RTX, pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_products_spelt_out_for_turing_give_the_same_plans(
    any_gpu, precision, bundle, tmp_path, monkeypatch
):
    """On whatever card is here: only the network is the one that an RTX 20-series card gets."""
    configure = Compiler._configure

    def as_for_turing(compiler, config, network):
        spell_out_fp32_products(compiler.trt.api, network)
        configure(compiler, config, network)

    monkeypatch.setattr(Compiler, "_configure", as_for_turing)
    report = build_engines(with_guide(bundle, tmp_path), precision, max_batch=2)
    assert report.selftest.passed and not any(engine.fallback for engine in report.engines)


def test_a_thousand_plans_allocate_nothing_and_wait_once_each(device, checkpoint, tmp_path, query):
    root = exported(tmp_path, checkpoint, ddim_steps=2).root
    build_engines(Bundle.open(root), "fp32", max_batch=4)
    with Planner.load(root, "tensorrt") as planner:
        before = device.counts.copy()
        for index in range(1000):
            planner.plan(*query, samples=1 + index % 3)
        each = {"cuGraphLaunch": 2, "upload": 5, "execute": 4, "download": 2, "synchronize": 1}
        assert device.counts - before == {call: 1000 * count for call, count in each.items()}


@pytest.mark.parametrize("version", [*VERSIONS, RTX])
def test_each_request_runs_at_the_next_size_on_kernels_tuned_near_it(
    simulate, version, bundle, checkpoint, tmp_path
):
    device = simulate(version)
    starts, goals, _ = queries(checkpoint.model.problem, 5)
    with Planner.load(built(bundle, tmp_path, max_batch=20), "tensorrt") as planner:
        # Queries and samples; then rows and tuning, of the classifier and of the denoiser.
        for count, samples, once, loop in [
            (1, 1, (1, 1), (1, 1)),
            (1, 2, (1, 1), (2, 8)),
            (1, 8, (1, 1), (8, 8)),
            (1, 17, (1, 1), (20, 20)),
            (3, 1, (4, 20), (4, 8)),
            (5, 2, (8, 20), (16, 20)),
        ]:
            device.runs.clear()
            planner.plan_batch(starts[:count], goals[:count], samples=samples)
            if version == RTX:  # it compiles for each size, whatever the profile
                once, loop = (once[0], 1), (loop[0], 1)
            expected = [("task_logits", *once), ("condition", *once), *[("x_next", *loop)] * 10]
            assert device.runs == expected
    assert device.volume["scratch of contexts"] == 0


def test_one_query_uploads_one_row(device, root, query, checkpoint):
    problem = checkpoint.model.problem
    with Planner.load(root, "tensorrt") as planner:
        before = device.volume["uploaded bytes"]
        planner.plan(*query, samples=4)
    per_query = 2 * problem.observation_dim + len(problem.tasks)
    per_sample = problem.horizon * len(problem.steps) + 1
    assert device.volume["uploaded bytes"] - before == 4 * (per_query + 4 * per_sample)


@pytest.mark.gpu
def test_real_buffers_are_copied_and_captured_from_any_thread_without_tensorrt():
    try:
        gpu = open_gpu()
    except BackendError as error:
        pytest.skip(str(error))
    with gpu.current():
        stream = Stream(gpu)
        buffers = Buffers(stream, dict.fromkeys("xy", ((4, 3), "float32")))

        def enqueue():
            buffers.upload("x", 2)
            gpu.driver.memcpy_dtod_async(*map(buffers.addresses.get, "yx"), 24, stream.raw)
            buffers.download("y", 2)

        graph = CudaGraph(stream.handle, enqueue)

    def echo(value):
        buffers.host["x"][:] = value
        with gpu.current():
            graph.launch()
            stream.synchronize()
        return buffers.host["y"][:, 0].tolist()

    for value in (1, 2):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(echo, value).result() == [value, value, 0, 0]
    with gpu.current():
        graph.close()
        stream.close()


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
        # Past the warm-up and the probes of three sizes, inside a capture.
        device.fail("execute_async_v3", after=7 * 12 + 5)
    else:
        device.fail(fault, after=3)
    for name, observation in zip("sg", query, strict=True):
        np.save(tmp_path / name, observation)
    before = device.counts.copy()
    result = cli(
        "mtid-plan", root, "--start", tmp_path / "s.npy", "--goal", tmp_path / "g.npy", "--json"
    )
    assert (result.json["backend"], result.json["step_ids"]) == ("tensorrt", expected)
    assert "no CUDA graph" in result.err
    assert (device.counts - before)["cuGraphLaunch"] == {
        "no bindings": 0,
        "enqueue": 0,
        "faithful capture": 4,
    }.get(fault, 2)


@pytest.mark.parametrize(
    ("call", "after", "reason"),
    [
        ("mem_alloc", 0, "out of memory"),
        ("mem_alloc", 1, "out of memory"),
        ("pagelocked_empty", 0, "out of memory"),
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
