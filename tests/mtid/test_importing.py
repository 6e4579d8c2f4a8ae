import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from mtid.checkpoint import load_model
from mtid_export.export import export_bundle
from mtid_runtime import Planner

pytestmark = pytest.mark.filterwarnings("ignore:The scale")  # the cases' features have unit scale


def write_case(shared, case, folder):
    description = shared / "data/authors" / f"{case}.json"
    subprocess.run(
        [sys.executable, shared / "tools/authors_checkpoint.py", description, folder], check=True
    )
    return json.loads(description.read_text())["horizon"]


def run_import(cli, folder, data, horizon, planner="planner", classifier="classifier"):
    files = (
        "--planner",
        folder / f"{planner}.pth.tar",
        "--classifier",
        folder / f"{classifier}.pth.tar",
    )
    return cli(
        "mtid", "import", *files, "--data", data, "--horizon", horizon, "--out", folder / "m.pt"
    )


@pytest.fixture(scope="module")
def small(shared, tmp_path_factory):
    write_case(shared, "mtid_small_t4", folder := tmp_path_factory.mktemp("authors"))
    return folder


@pytest.mark.parametrize("case", ["mtid_small_t4", "pdpp_paper_t3", "mtid_paper_t3"])
def test_imported_models_give_the_authors_answers(cli, shared, tmp_path, case):
    result = run_import(
        cli, tmp_path, shared / "data/crosstask", write_case(shared, case, tmp_path)
    )
    assert result.status == 0, result.err
    assert ("below its published figure" in result.err) == case.startswith("mtid")
    expected = dict(np.load(shared / "data/authors" / f"{case}.npz"))
    inputs = expected["start"], expected["goal"]
    out = load_model(tmp_path / "m.pt").plan(*inputs, noise=expected["noise"])
    with Planner.load(
        export_bundle(tmp_path / "m.pt", precisions=["fp32"]).root, "onnxruntime"
    ) as planner:
        plans = planner.plan_batch(*inputs, noise=expected["noise"])
    for name in ("task_logits", "scores"):
        np.testing.assert_allclose(getattr(out, name), expected[name], atol=1e-3, rtol=0)
        np.testing.assert_allclose(
            [getattr(p, name) for p in plans], expected[name], atol=1e-3, rtol=0
        )
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.mark.parametrize(
    ("file", "name", "value", "word"),
    [
        ("planner", "model.ups.1.0.residual_conv.bias", None, "missing"),
        ("planner", "model.time_mlp.1.weight", None, "missing"),
        ("planner", "model.extra.weight", torch.ones(1), "unexpected"),
        ("planner", "model.mid_block2.time_mlp.1.bias", torch.ones(3), "shape"),
        ("classifier", "fc3.weight", torch.ones(5, 32), "shape"),
        ("classifier", "transformer.layers.7.norm1.bias", torch.ones(64), "unexpected"),
    ],
)
def test_a_wrong_tensor_is_named(cli, shared, small, tmp_path, file, name, value, word):
    shutil.copytree(small, tmp_path, dirs_exist_ok=True)
    content = torch.load(path := tmp_path / f"{file}.pth.tar")
    weights = content["ema" if file == "planner" else "model"]
    weights.pop(name) if value is None else weights.update({name: value})
    torch.save(content, path)
    assert run_import(cli, tmp_path, shared / "data/crosstask", 4).refused(name, word, path)
    assert not (tmp_path / "m.pt").exists()


def test_the_wrong_dataset_or_order_is_explained(cli, shared, small):
    assert run_import(cli, small, shared / "data/niv", 4).refused("219 columns", "48 steps")
    assert run_import(cli, small, shared / "data/crosstask", 4, "classifier", "planner").refused(
        "right way round"
    )
