"""The rewritten graphs against the untouched model, with no weight at zero."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mtid.models.registry import default_config
from mtid_bench.random_model import numbered_problem, random_checkpoint
from mtid_export import graph as graph_module
from mtid_export.precision import pointwise
from mtid_export.tracing import model_graphs
from mtid_runtime import Planner
from tests.factories import exported, queries, random_model

ABLATIONS = [
    {"diffusion.mask": "none", "interpolation.encoder_layers": 0, "interpolation.layers": 0},
    {"diffusion.mask": "iteration", "interpolation.encoder_layers": 3},
    {
        "interpolation.encoder_layers": 1,
        "interpolation.encoder_relu": False,
        "classifier.kind": "mlp",
    },
    {"interpolation.enabled": False},
    {"interpolation.attention": "self", "interpolation.layers": 2, "data.standardise": False},
    {"diffusion.process": "noise"},
    {"diffusion.process": "deterministic"},
    {"unet.width": 34, "unet.heads": 2},  # as wide as the input, so no residual convolution
]


def assert_parity(checkpoint, folder, batches=(1, 2, 7), ddim_steps=10):
    model = checkpoint.model
    with Planner.load(
        exported(folder, checkpoint, ddim_steps=ddim_steps).root, "onnxruntime"
    ) as planner:
        for batch in batches:
            starts, goals, noise = queries(model.problem, batch, seed=batch)
            expected = model.plan(starts, goals, noise, ddim_steps=ddim_steps)
            plans = planner.plan_batch(starts, goals, noise=noise)
            np.testing.assert_allclose(
                [p.scores for p in plans], expected.scores, atol=1e-3, rtol=0
            )
            if expected.task_logits is not None:
                np.testing.assert_allclose(
                    [p.task_logits for p in plans], expected.task_logits, atol=1e-3
                )


@pytest.mark.parametrize("horizon", [3, 6])
@pytest.mark.parametrize("model", ["mtid", "pdpp", "skip-plan"])
def test_fp32_scores_are_within_a_thousandth(model, horizon, tmp_path):
    checkpoint = random_model(model, horizon)
    assert all(weight.all() for weight in checkpoint.model.parameters())
    assert_parity(checkpoint, tmp_path)


@pytest.mark.parametrize("ablation", ABLATIONS, ids=lambda ablation: next(iter(ablation)))
def test_export_honours_each_ablation(ablation, tmp_path):
    assert_parity(random_model(horizon=4, settings=ablation), tmp_path, batches=[3])


@settings(max_examples=8)
@given(
    model=st.sampled_from(["mtid", "pdpp", "skip-plan"]),
    horizon=st.integers(3, 16),
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 12), st.integers(2, 9).map(lambda n: 3 * n)),
    width=st.sampled_from([8, 12, 20]),
    multipliers=st.tuples(*[st.integers(1, 3)] * 3),
    layers=st.integers(1, 2),
    ddim_steps=st.integers(1, 4),
)
def test_rewrites_hold_for_random_sizes(
    tmp_path_factory, model, horizon, sizes, width, multipliers, layers, ddim_steps
):
    chosen = {"unet.width": width, "unet.multipliers": multipliers, "skip_plan.width": width}
    chosen |= {f"{part}.layers": layers for part in ("classifier", "interpolation", "skip_plan")}
    folder = tmp_path_factory.mktemp("sizes")
    assert_parity(random_model(model, horizon, chosen, sizes=sizes), folder, [2], ddim_steps)


@pytest.mark.parametrize("model", ["mtid", "pdpp", "skip-plan"])
def test_products_written_as_convolutions_give_the_same(model, tmp_path, monkeypatch):
    monkeypatch.setattr(pointwise, "MIN_WEIGHTS", 1)
    assert_parity(random_model(model, 4, sizes=(3, 16, 48)), tmp_path)
    for path in tmp_path.glob("*/*.onnx"):
        onnx.checker.check_model(graph := onnx.load(path), full_check=True)
        assert (
            any(node.op_type == "Conv" for node in graph.graph.node) or "conditioning" in path.name
        )


def test_the_model_is_left_untouched(checkpoint):
    before = {name: weight.clone() for name, weight in checkpoint.model.state_dict().items()}
    layers = [type(layer) for layer in checkpoint.model.modules()]
    model_graphs(checkpoint.model)
    assert [type(layer) for layer in checkpoint.model.modules()] == layers
    torch.testing.assert_close(checkpoint.model.state_dict(), before, rtol=0, atol=0)


def test_a_step_reads_62_million_weights_at_the_papers_size():
    config = default_config(settings={"interpolation.layers": 0, "classifier.layers": 1})
    model = random_checkpoint(config, numbered_problem(3, 18, 105, 1536)).model
    assert round(model_graphs(model)["denoise"].weight_bytes() / 4e6) == 62


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_graphs_stay_within_tensorrts_limits(bundle, precision):
    assert list(bundle.manifest.graphs) == ["classifier", "interpolation", "denoise"]
    for path in bundle.graph_paths(precision).values():
        onnx.checker.check_model(model := onnx.load(path), full_check=True)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 17)]
        assert not {node.op_type for node in model.graph.node} & {"Mish", "GroupNormalization"}
        assert all(
            i.type.tensor_type.elem_type != onnx.TensorProto.INT64 for i in model.graph.input
        )
        assert all(o.type.tensor_type.shape.dim[0].dim_param == "batch" for o in model.graph.output)


def test_weights_beyond_one_file_are_stored_beside_it(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_module, "EMBEDDED_LIMIT", 1000)
    bundle = exported(tmp_path, checkpoint, ["fp32", "fp16"], min_agreement=50)
    assert "denoise.fp16.onnx.data" in bundle.manifest.files
    assert_parity(checkpoint, tmp_path, [2])
