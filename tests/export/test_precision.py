import numpy as np
import onnx
import onnx.reference
import pytest

from mtid_export.export import export_bundle
from mtid_export.graph import Graph
from mtid_export.precision.half_arithmetic import with_rounding
from mtid_export.precision.lowering import Kept, attempts, lower
from mtid_export.tracing import model_graphs
from mtid_runtime import Planner
from mtid_runtime.backends.choice import open_backend
from mtid_runtime.backends.onnx_runtime import cpu_paths
from mtid_runtime.backends.onnx_sessions import open_session
from mtid_runtime.backends.selftest import run_selftest
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import Tensor
from mtid_runtime.errors import BackendError, ExportError
from tests.factories import exported, queries, random_model


@pytest.mark.parametrize("standardise", [False, True])
@pytest.mark.parametrize("scale", [0.015, 2])
def test_fp16_stays_finite_and_keeps_the_plans(tmp_path, scale, standardise):
    checkpoint = random_model(settings={"data.standardise": standardise}, scale=scale)
    result = exported(tmp_path, checkpoint, ["fp16"]).manifest.verification["fp16"]
    assert result.plan_agreement >= 99 and result.plans >= 256
    assert 1e-4 < result.max_abs_error < 1


def test_fp16_has_half_weights_and_full_statistics(bundle):
    graph = onnx.shape_inference.infer_shapes(onnx.load(bundle.graph_path("denoise", "fp16"))).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}

    def outputs(kind):
        return [types[node.output[0]] for node in graph.node if node.op_type == kind]

    assert set(outputs("LayerNormalization")) == {onnx.TensorProto.FLOAT}
    assert outputs("Gemm").count(onnx.TensorProto.FLOAT) == 3  # the two ends of the U-Net


def test_attention_logits_stay_in_fp32_in_any_graph():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        encoder (float[batch, 2, 2] x) => (float[batch, 2, 2] y)
        <float[2, 2] w = {1, 0, 0, 1}, float scale = {8}> {
            q = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(q) logits = MatMul(q, k)
            scaled = Div(logits, scale) shares = Softmax(scaled) v = MatMul(shares, q)
            y = Identity(v)
        }""")
    half = lower(Graph.from_model(model), "fp16")
    in_half = {name for name, t in half.types().items() if t.elem_type == onnx.TensorProto.FLOAT16}
    assert in_half & {"q", "logits", "scaled", "shares", "v"} == {"q", "v"}
    (found,) = with_rounding(half).evaluate(["y"], [{"x": np.full((1, 2, 2), 300, np.float32)}])
    assert (found["y"] == 300).all()  # the logits are 180,000


@pytest.mark.filterwarnings("ignore:overflow")
def test_our_half_arithmetic_rounds_and_overflows_like_the_reference(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        test (float[batch, 1] x) => (float[batch, 1] y)
        <float[1, 1] one = {1}, float a = {0.0003}, float b = {300}, float c = {7}> {
            p = MatMul(x, one) q = Add(p, a) r = Mul(q, b) s = Div(r, c) y = Identity(s)
        }""")
    half = lower(Graph.from_model(model), "fp16")
    half.save(tmp_path / "half.onnx")
    with_rounding(half).save(tmp_path / "rounded.onnx")
    feed = {"x": np.array([[0.1], [1.2345], [250]], np.float32)}
    (expected,) = onnx.reference.ReferenceEvaluator(str(tmp_path / "half.onnx")).run(None, feed)
    assert np.isinf(expected[2])
    np.testing.assert_array_equal(
        open_session(tmp_path / "rounded.onnx").run(None, feed)[0], expected
    )


@pytest.mark.parametrize(
    ("factor", "message"), [(5e4, "not finite"), (1e7, "does not fit in FP16")]
)
def test_overflow_fails_the_export_and_leaves_no_bundle(tmp_path, factor, message):
    checkpoint = random_model()
    checkpoint.model.denoiser.unet.blocks[3].first.conv.weight.data *= factor
    with pytest.raises(ExportError, match=message):
        exported(tmp_path, checkpoint, ["fp32", "fp16"])
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


@pytest.fixture(scope="module")
def quantised(trained, made_once):
    def fill(folder):
        export_bundle(trained, folder / "b", precisions=["fp32", "int8", "int4"], ddim_steps=3)

    return Bundle.open(made_once("quantised", fill) / "b")


def nodes_of(bundle, graph, precision, kind):
    nodes = onnx.load(bundle.graph_path(graph, precision)).graph.node
    return [node for node in nodes if node.op_type == kind]


def test_integers_keep_a_trained_models_plans_with_a_fraction_of_the_bytes(quantised):
    manifest = quantised.manifest
    assert min(result.plan_agreement for result in manifest.verification.values()) >= 97
    assert manifest.weight_bytes("int8") < 0.5 * manifest.weight_bytes("fp32")
    assert manifest.weight_bytes("int4") < 0.85 * manifest.weight_bytes("int8")
    with open_backend(quantised, "onnxruntime", "int4") as backend:
        assert run_selftest(quantised, backend).passed


def test_products_of_many_rows_take_the_kernel_that_suits_them(bundle):
    assert not nodes_of(bundle, "denoise", "int8", "MatMulIntegerToFloat")
    assert len(nodes_of(bundle, "denoise", "int8", "MatMulNBits")) > 50
    products = nodes_of(bundle, "interpolation", "int8", "MatMulIntegerToFloat")
    assert {len(node.input) for node in products} == {6}  # with the zero point that 1.23 needs


@pytest.mark.parametrize("inputs", [17, 192, 512])
def test_int4_scales_follow_the_inputs_that_matter(inputs, tmp_path):
    stream = np.random.default_rng(0)
    weight, x = (stream.standard_normal(s, np.float32) for s in [(inputs, 64), (2, 200, inputs)])
    weight[::16], x[:, :, ::16] = 1.4 * np.abs(weight).max(), 0  # large, and met by zeros alone
    node = onnx.helper.make_node("Gemm", ["x", "w", "b"], ["y"], "product")
    ends = [(Tensor(name, "float32", ("batch", n)),) for name, n in [("x", inputs), ("y", 64)]]
    graph = Graph(*ends, [node], {"w": weight, "b": np.zeros(64, np.float32)})

    def error(calibration):
        lower(graph, "int4", feeds=[{"x": calibration}]).save(tmp_path / "int4.onnx")
        session = open_session(tmp_path / "int4.onnx")
        return np.std(session.run(None, {"x": x[1]})[0] - x[1] @ weight) / np.std(x[1] @ weight)

    assert error(x[0]) < 0.2
    assert error(x[0]) < 0.95 * error(np.ones_like(x[0]))


def test_int4_widens_to_int8_before_fp32():
    assert attempts("int4", ["a", "b"]) == [
        Kept(),
        Kept(int8=("a",)),
        Kept(int8=("a", "b")),
        Kept(fp32=("a",), int8=("b",)),
        Kept(fp32=("a", "b")),
    ]


def test_an_older_onnxruntime_runs_fp32_and_is_told_what_int8_needs(bundle, monkeypatch):
    assert cpu_paths(bundle, "fp32")["denoise"].name == "denoise.fp32.cpu.onnx"
    monkeypatch.setattr("onnxruntime.__version__", "1.22.1")
    assert cpu_paths(bundle, "fp32") == bundle.graph_paths("fp32")
    with pytest.raises(BackendError, match=r"need ONNX Runtime 1.23 or later, and this is 1.22.1"):
        Planner.load(bundle.root, "onnxruntime", "int8")


def test_mish_takes_no_logarithm_of_a_sigmoid_that_could_round_below_zero():
    def logarithms(checkpoint):
        graph = lower(model_graphs(checkpoint.model)["denoise"], "fp32")
        return sum(node.op_type == "Log" for node in graph.nodes)

    checkpoint = random_model()
    block = checkpoint.model.denoiser.unet.blocks[3]
    assert logarithms(checkpoint) == 37
    block.first.norm.bias.data[0] = 16
    block.cross.expand.weight.data[0] *= 10
    assert logarithms(checkpoint) == 35


def test_int8_keeps_sensitive_layers_in_fp32_when_it_must(bundle, tmp_path):
    checkpoint = random_model()
    unet = checkpoint.model.denoiser.unet
    # One huge channel that the head ignores, beside which the others round to zero.
    unet.lengthen[1].bias.data[0], unet.head.conv.weight.data[:, 0] = 1000, 0
    result = exported(tmp_path, checkpoint, ["int8"]).manifest.verification["int8"]
    assert "level0" in result.kept_in_fp32 and result.plan_agreement >= 97
    assert bundle.manifest.verification["int8"].kept_in_fp32 == ()


@pytest.mark.parametrize(
    ("which", "precision"), [("bundle", "fp32"), ("bundle", "int8"), ("quantised", "int4")]
)
def test_a_query_does_not_depend_on_its_batch(request, which, precision):
    bundle = request.getfixturevalue(which)
    starts, goals, _ = queries(bundle.manifest, 70 if precision == "fp32" else 10)
    starts[::2] *= 3
    with Planner.load(bundle.root, "onnxruntime", precision) as planner:
        for start, goal, batched in zip(
            starts, goals, planner.plan_batch(starts, goals), strict=True
        ):
            np.testing.assert_allclose(
                planner.plan(start, goal).scores, batched.scores, atol=1e-5, rtol=0
            )
