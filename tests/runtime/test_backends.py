"""What both back ends promise."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mtid_export.engines.build import build_engines
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.backends.selftest import run_selftest
from mtid_runtime.bundle.encoder import probe_inputs
from mtid_runtime.errors import InputError, PlanningError
from tests.runtime.linear_bundles import WEIGHTS, one_pass_with_tasks, with_guide
from tests.simulator import VERSIONS

ROWS = np.random.default_rng(1).standard_normal((70, 24), np.float32)


@pytest.fixture(params=["onnxruntime", "tensorrt"])
def opened(request, simulate):
    def open_it(bundle):
        if request.param == "tensorrt":
            simulate()
            build_engines(bundle, max_batch=4)
        return open_backend(bundle, request.param)

    return open_it


def test_a_guide_alone_takes_any_number_of_rows(opened, bundle, tmp_path):
    guide = with_guide(bundle, tmp_path, alone=True)
    with opened(guide) as backend:
        for count in (1, 70, 0, 3):
            found = backend.apply("guide", ROWS[:count].astype(np.float64))
            np.testing.assert_allclose(found, ROWS[:count] @ WEIGHTS, atol=1e-4)
        test = run_selftest(guide, backend)
        assert (test.passed, [check.graph for check in test.graphs]) == (True, ["guide"])
        with pytest.raises(InputError, match="shape"):
            backend.apply("guide", ROWS[:, :1])
        with pytest.raises(InputError, match="no encoder"):
            backend.encode(ROWS)
        with pytest.raises(InputError, match="guide alone"):
            backend.run(ROWS[:1], ROWS[:1], np.zeros((1, 1, 3, 7), np.float32))


def test_a_one_pass_planner_may_have_tasks(opened, bundle, tmp_path):
    planner = one_pass_with_tasks(bundle, tmp_path)
    tasks = np.arange(70) % 4 - 1
    with opened(planner) as backend:
        logits, scores = backend.run(ROWS, -ROWS, np.zeros((70, 2, 3, 7), np.float32), tasks)
        assert run_selftest(planner, backend).passed
    expected = (ROWS @ WEIGHTS).reshape(70, 3, 7) + (np.arange(3) == tasks[:, None])[..., None]
    np.testing.assert_allclose(scores[:, 1], expected, atol=1e-4)
    assert np.array_equal(logits, -ROWS[:, :3])


def test_encoding_holds_up_only_close(opened, camera_bundle, tmp_path, monkeypatch):
    backend = opened(with_guide(camera_bundle, tmp_path))
    pixels = probe_inputs(camera_bundle.manifest.encoder.preprocessing)
    expected, began, finish = backend.encode(pixels), threading.Event(), threading.Event()

    def slowly(graph, inputs, apply=backend._apply):
        if graph == "encoder":
            began.set()
            assert finish.wait(200)
        return apply(graph, inputs)

    monkeypatch.setattr(backend, "_apply", slowly)
    with ThreadPoolExecutor(2) as pool:
        encoding = pool.submit(backend.encode, pixels)
        assert began.wait(200)
        backend.run(ROWS[:1], ROWS[:1], np.zeros((1, 1, 3, 7), np.float32))
        backend.apply("guide", ROWS)
        closing = pool.submit(backend.close)
        assert not finish.wait(0.2) and not closing.done() and not encoding.done()
        finish.set()
        assert np.array_equal(encoding.result(), expected)
    with pytest.raises(PlanningError, match="closed"):
        backend.apply("guide", ROWS)


def test_one_frame_costs_one_row_on_the_gpu(simulate, camera_bundle, tmp_path):
    device, bundle = simulate(), with_guide(camera_bundle, tmp_path)
    build_engines(bundle, max_batch=2)
    frame = probe_inputs(bundle.manifest.encoder.preprocessing)[:1]
    with open_backend(bundle, "tensorrt") as backend:
        assert device.alive["streams"] == 3
        before = device.volume.copy()
        backend.encode(frame)
    assert device.volume - before == {"uploaded bytes": frame.nbytes, "computed rows": 1}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_guide_is_built_and_tested_in_fp32(simulate, bundle, tmp_path, version):
    device, guide = simulate(version), with_guide(bundle, tmp_path, alone=True)
    assert build_engines(guide, "fp16").selftest.passed
    (engine,) = guide.root.glob("engines/guide.fp16.*.engine")
    assert not {"FP16", "TF32"} & set(json.loads(engine.read_bytes().partition(b"\n")[0])["flags"])
    device.corruption["evidence"] = 1.01  # well within FP16's tolerance
    assert build_engines(guide, "fp16").selftest.first_divergence == "guide"
