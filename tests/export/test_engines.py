import json

import onnx
import pytest

from mtid.checkpoint import save_checkpoint
from mtid_export.engines.build import build_engines
from mtid_export.engines.compiler import Compiler
from mtid_export.precision import pointwise
from mtid_runtime import Planner
from mtid_runtime.backends.tensorrt.engine_store import Recipe
from mtid_runtime.backends.tensorrt.library import TensorRT
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import GraphSpec, Tensor
from mtid_runtime.errors import EngineError
from tests.factories import copy_of, exported, flip_byte, random_model, snapshot
from tests.runtime.linear_bundles import with_guide
from tests.simulator import RTX, VERSIONS


@pytest.fixture
def root(bundle, tmp_path):
    return copy_of(bundle.root, tmp_path)


@pytest.fixture
def rtx():
    return TensorRT(pytest.importorskip("tensorrt_rtx_bindings"), "TensorRT-RTX")


def engine_of(root, graph):
    (path,) = root.glob(f"engines/{graph}.fp16.*.engine")
    return path


def test_export_compiles_every_graph_with_tensorrt_rtx(rtx, cli, trained, tmp_path):
    out = tmp_path / "rtx.bundle"
    report = cli("mtid-export", "--ckpt", trained, "--out", out, "--json").json["build"]
    assert [engine["graph"] for engine in report["engines"]] == [
        "classifier",
        "interpolation",
        "denoise",
        "guide",
    ]
    assert all(engine_of(out, e["graph"]).stat().st_size > 10_000 for e in report["engines"])
    assert all(e["reused"] for e in cli("mtid-build", out, "--json").json["engines"])


def test_tensorrt_rtx_compiles_fp32_as_large_models_have_it(rtx, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(pointwise, "MIN_WEIGHTS", 1)
    assert len(build_engines(exported(tmp_path, checkpoint), "fp32").engines) == 3


@pytest.mark.parametrize("model", ["pdpp", "skip-plan"])
def test_tensorrt_rtx_compiles_the_other_models(rtx, model, tmp_path):
    checkpoint = random_model(model, 4, sizes=(1, 7, 24))
    bundle = exported(tmp_path, checkpoint, ["fp16"], min_agreement=50)
    assert [e.graph for e in build_engines(bundle).engines] == list(bundle.manifest.graphs)


def test_tensorrt_rtx_compiles_for_the_20_series(rtx, cli, bundle, tmp_path):
    guided = with_guide(bundle, tmp_path)
    report = cli("mtid-build", guided.root, "--rtx-20", "--json").json
    assert report["platform"]["gpu"] == "any RTX 20-series GPU"
    assert [engine["fallback"] for engine in report["engines"]] == [None] * 4


def test_the_20_series_needs_its_fp32_products_spelt_out(rtx, root, monkeypatch):
    monkeypatch.setattr("mtid_export.engines.compiler.spell_out_fp32_products", lambda *_: None)
    with pytest.raises(EngineError, match=r"Turing \(SM75\): FP32 GEMM is not supported"):
        build_engines(Bundle.open(root), rtx_20=True)


def test_a_20_series_card_gets_engines_of_its_own(simulate, cli, root):
    def refused_as_foreign():
        with pytest.raises(EngineError, match=r"foreign.*20-series.*mtid-build"):
            Planner.load(root, "tensorrt")

    simulate(RTX, capability=(8, 9))
    assert cli("mtid-build", root, "--max-batch=2", "--json").json["selftest"]["passed"]
    device = simulate(RTX, capability=(7, 5))
    refused_as_foreign()
    assert cli("mtid-build", root, "--max-batch=2", "--json").json["selftest"]["passed"]
    assert device.counts["checked edits"] > 0

    simulate(RTX, capability=(8, 9))
    refused_as_foreign()
    assert "not been run" in cli("mtid-build", root, "--max-batch=2", "--rtx-20", "--force").out
    simulate(RTX, capability=(7, 5))
    Planner.load(root, "tensorrt").close()
    simulate()
    assert cli("mtid-build", root, "--rtx-20").refused("Only TensorRT-RTX")


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (None, None),
        ("baked", "batch size baked in"),
        ("hidden", "batch size baked in"),
        ("operator", "could not parse"),
    ],
)
def test_tensorrt_rtx_refuses_broken_graphs(rtx, flaw, message, tmp_path):
    path, rows = tmp_path / "control.onnx", 1 if flaw in ("baked", "hidden") else -1
    text = f"""<ir_version: 8, opset_import: ["": 17]>
    control (float[batch, 8] x) => (float[batch, 8] y) <int64[2] shape = {{{rows}, 8}}> {{
        reshaped = Reshape(x, shape)
        active = {"NoSuchOperator" if flaw == "operator" else "Relu"}(reshaped)
        y = {"Add(x, active)" if flaw == "hidden" else "Identity(active)"}
    }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    x, y = ((Tensor(name, "float32", ("batch", 8)),) for name in "xy")
    arguments = (path, GraphSpec(x, y, {}), 4, (1,), b"")
    if flaw is None:
        assert Compiler(rtx, Recipe("fp32"), 2**28).compile(*arguments)[0]
    else:
        with pytest.raises(EngineError, match=message):
            Compiler(rtx, Recipe("fp32", 0), 2**28).compile(*arguments)


def test_without_tensorrt_export_prints_the_command(no_tensorrt, cli, tmp_path):
    save_checkpoint(random_model("skip-plan"), tmp_path / "x y.pt")
    result = cli("mtid-export", "--ckpt", tmp_path / "x y.pt", "--min-agreement=50")
    assert result.status == 0
    assert "No engine was built" in result.out
    assert f"mtid-build '{tmp_path}/x y.bundle'" in result.out
    assert cli("mtid-build", tmp_path / "x y.bundle").refused("not installed", ".[rtx]")


@pytest.mark.parametrize(
    ("version", "flags"),
    list(
        zip(
            VERSIONS,
            [
                ["EXPLICIT_BATCH", "FP16", "OBEY_PRECISION_CONSTRAINTS"],
                ["STRONGLY_TYPED"],
                ["STRONGLY_TYPED"],
            ],
            strict=True,
        )
    ),
)
def test_each_release_gets_its_flags_and_keeps_fp32_statistics(simulate, cli, root, version, flags):
    simulate(version)
    report = cli("mtid-build", root, "--max-batch", 8, "--json").json
    assert report["selftest"]["passed"]
    assert report["platform"] == {
        "flavour": "TensorRT",
        "version": version,
        "gpu": "Simulated Orin (SM 8.7)",
    }
    header, _, model = engine_of(root, "denoise").read_bytes().partition(b"\n")
    settings = json.loads(header)
    assert (settings["flags"], settings["fp32_statistics"], settings["workspace"]) == (
        flags,
        True,
        2**30,
    )
    rows = [[shape[0] for shape in profile["x"]] for profile in settings["profiles"]]
    assert rows == [[1, 1, 1], [1, 8, 8]]
    assert any(n.op_type == "LayerNormalization" for n in onnx.load_from_string(model).graph.node)


def test_only_what_changed_is_rebuilt_and_timings_are_kept(simulate, root):
    simulate()

    def reused(**options):
        return [engine.reused for engine in build_engines(Bundle.open(root), **options).engines]

    assert reused() == [False] * 3
    flip_byte(engine_of(root, "interpolation"))
    assert reused() == [True, False, True]
    (cache,) = root.glob("engines/timing.*")
    assert cache.read_bytes().count(b"timed") == 4
    cache.write_bytes(b"damaged")
    assert reused(max_batch=2) == reused(max_batch=2, force=True) == [False] * 3
    assert len(list(root.glob("engines/*.engine"))) == 3


@pytest.mark.parametrize(
    "state", ["stale", "foreign gpu", "foreign version", "damaged", "damaged record"]
)
def test_an_unfit_engine_is_refused_with_the_command_that_rebuilds_it(simulate, root, state):
    simulate()
    build_engines(Bundle.open(root))
    record = root / "engines/denoise.fp16.json"
    if state == "stale":
        record.write_text(json.dumps(json.loads(record.read_text()) | {"graph_sha256": "0" * 64}))
    elif state.startswith("foreign"):
        simulate(gpu="Another") if state == "foreign gpu" else simulate("11.0.0")
    else:
        path = record if state == "damaged record" else engine_of(root, "denoise")
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(
        EngineError, match=rf"engines/\w+\.fp16.* is {state.split()[0]}.*mtid-build"
    ):
        Planner.load(root, "tensorrt")
    assert build_engines(Bundle.open(root)).selftest.passed


def test_a_failed_build_gives_the_reason_and_keeps_the_engines(simulate, cli, root):
    device = simulate()
    build_engines(Bundle.open(root))
    before = snapshot(root)
    device.cannot_build = lambda _: True
    result = cli("mtid-build", root, "--force")
    assert result.refused("simulated", "classifier.fp32.onnx")
    assert result.err.count("classifier.fp16.onnx") == 2
    assert snapshot(root) == before


@pytest.mark.parametrize(
    ("output", "graph"),
    [("task_logits", "classifier"), ("condition", "interpolation"), ("x_next", "denoise")],
)
def test_the_self_test_names_the_first_graph_that_diverges(simulate, cli, root, output, graph):
    simulate().corruption[output] = 1.2
    assert cli("mtid-build", root).refused(f"{graph} is the first graph")
    result = cli("mtid-bench", "selftest", root, "--json")
    report = json.loads(result.out)
    assert (result.status, report["first_divergence"], report["cuda_graph"]) == (
        1,
        graph,
        "captured",
    )
    assert report["machine"]["tensorrt"] == "TensorRT 10.3.0"
    assert report["engines_tested"] and "FAILED" in report["engines"][graph]
    assert [g for g, state in report["engines"].items() if "FAILED" in state] == [graph]
