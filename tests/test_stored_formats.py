"""Files written by released versions keep opening, and keep giving the same plans and routes.

Never regenerate a model under `stored/`. A new format version gets a folder of its own. An expected
route changes only where the task graph's rules change it.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from mtid.checkpoint import load_checkpoint
from mtid_export.engines.build import build_engines
from mtid_export.export import export_bundle
from mtid_runtime import Planner
from mtid_runtime.bundle import Bundle
from mtid_runtime.errors import BundleError, MtidError
from tests.factories import copy_of

FORMAT_2 = Path(__file__).parent / "stored" / "format-2"


@pytest.fixture(
    params=sorted((Path(__file__).parent / "stored").glob("format-*")), ids=lambda p: p.name
)
def stored(request):
    return request.param, json.loads((request.param / "expected.json").read_text("utf-8"))


def assert_routes_the_same(route, expected):
    for query, answer in expected["routes"]:
        found = route(expected["start"], **query)
        for key, value in answer.items():
            assert getattr(found, key) == pytest.approx(value, abs=1e-4), (query, key)


def assert_plans_the_same(root, expected, backend="onnxruntime"):
    with Planner.load(root, backend) as planner:
        plan = planner.plan(expected["start"], expected["goal"], seed=expected["seed"])
        if "routes" in expected:
            assert_routes_the_same(planner.route, expected)
        else:
            with pytest.raises(MtidError, match="mtid guide"):
                planner.route(expected["start"])
    assert (plan.task, plan.steps) == (expected["task"], expected["steps"])
    np.testing.assert_allclose(plan.scores, expected["scores"], atol=1e-4)


def test_the_checkpoint_opens_whole_plans_and_exports(stored, tmp_path):
    folder, expected = stored
    checkpoint = load_checkpoint(folder / "model.pt")
    out = checkpoint.model.plan([expected["start"]], [expected["goal"]], seed=expected["seed"])
    np.testing.assert_allclose(out.scores[0], expected["scores"], atol=1e-4)
    assert len(checkpoint.queries) == 64
    if "routes" in expected:
        assert_routes_the_same(checkpoint.model.guide.route, expected)
        assert len(checkpoint.model.trained_on) == expected["training_videos"]
    assert_plans_the_same(
        export_bundle(folder / "model.pt", tmp_path / "b", precisions=["fp32"]).root, expected
    )


def test_the_bundle_plans_on_both_back_ends(stored, simulate, tmp_path):
    folder, expected = stored
    assert_plans_the_same(folder / "model.bundle", expected)
    simulate()
    root = copy_of(folder / "model.bundle", tmp_path)
    assert build_engines(Bundle.open(root), "fp32", max_batch=2).selftest.passed
    assert_plans_the_same(root, expected, "tensorrt")


def test_a_format_2_guide_answers_every_kind_of_query_as_recorded():
    """Each kind had weights of its own, which the migration names."""
    recorded = json.loads((FORMAT_2 / "every_mode.json").read_text("utf-8"))
    guide = load_checkpoint(FORMAT_2 / "model.pt").model.guide
    with Planner.load(FORMAT_2 / "model.bundle", "onnxruntime") as planner:
        for route in (guide.route, planner.route):
            for query, alternatives, next_confidence in recorded:
                found = route(**query)
                routes, confidences = zip(*alternatives, strict=True)
                assert tuple(one.step_ids for one in found.alternatives) == routes, query
                chances = [*(one.confidence for one in found.alternatives), found.next_confidence]
                assert chances == pytest.approx([*confidences, next_confidence], abs=1e-4), query


@pytest.mark.parametrize(
    ("arrival", "message"),
    [([1.0], "too few values for arrival"), ("many", "guide.weights.arrival must be")],
)
def test_damaged_weights_of_format_2_are_refused(arrival, message, tmp_path):
    path = copy_of(FORMAT_2 / "model.bundle", tmp_path) / "manifest.json"
    manifest = json.loads(path.read_text("utf-8"))
    manifest["guide"]["weights"]["arrival"] = arrival
    path.write_text(json.dumps(manifest), "utf-8")
    with pytest.raises(BundleError, match=message):
        Bundle.open(path.parent)
