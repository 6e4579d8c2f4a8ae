import json
import re
import runpy
import shutil

import numpy as np
import pytest
import torch

from mtid.checkpoint import load_model
from mtid_export.export import export_bundle
from mtid_runtime import Planner
from mtid_runtime.core.atomic import sole_writer
from tests.mtid.data import miniatures

pytestmark = pytest.mark.filterwarnings("ignore:The scale")  # the cases' features have unit scale


def write_case(shared, case, folder):
    description = shared / "data/authors" / f"{case}.json"
    runpy.run_path(str(shared / "tools/authors_checkpoint.py"))["main"](description, folder)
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


@pytest.fixture
def crosstask(tmp_path):
    """Two tasks and five steps, or six where tasks do not share them."""
    return miniatures.crosstask(tmp_path / "crosstask")


@pytest.mark.parametrize(
    ("model", "prefix", "last"), [("mtid", "", "fc3"), ("pdpp", "module.", "fc4")]
)
def test_a_miniature_plans_with_its_own_weights(cli, crosstask, tmp_path, model, prefix, last):
    planner, classifier = miniatures.authors_weights(model, 2, 5, 24)
    # Without weights, the last layers answer with their biases.
    planner["model.final_conv.1.weight"].zero_()
    planner["model.final_conv.1.bias"][2:7] = torch.tensor([0.1, 0.2, 0.3, 0.9, 0.5])
    classifier[f"{last}.weight"].zero_()
    classifier[f"{last}.bias"][:] = torch.tensor([-1.0, 2.0])
    miniatures.save_as_authors(tmp_path, planner, classifier, prefix)
    result = run_import(cli, tmp_path, crosstask, 3)
    assert result.status == 0, result.err
    imported = load_model(tmp_path / "m.pt")
    out = imported.plan(torch.randn(1, 24), torch.randn(1, 24), noise=torch.randn(1, 3, 5))
    np.testing.assert_allclose(out.task_logits, [[-1, 2]])
    np.testing.assert_allclose(out.scores[0], [[0.1, 0.2, 0.3, 0.9, 0.5]] * 3, atol=1e-5)
    assert imported.problem.steps == ("boil", "pour", "stir", "chop", "serve")
    ours = {tensor.numpy().tobytes() for tensor in imported.state_dict().values()}
    changed = [n for n, t in (planner | classifier).items() if t.numpy().tobytes() not in ours]
    assert all(re.search(r"betas|encoder\.conv|alpha_generator", name) for name in changed)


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
    for name in ("task_logits", "scores"):
        np.testing.assert_allclose(getattr(out, name), expected[name], atol=1e-3, rtol=0)
    if "small" in case:
        bundle = export_bundle(tmp_path / "m.pt", precisions=["fp32"])
        with Planner.load(bundle.root, "onnxruntime") as planner:
            plans = planner.plan_batch(*inputs, noise=expected["noise"])
        for name in ("task_logits", "scores"):
            found = [getattr(plan, name) for plan in plans]
            np.testing.assert_allclose(found, expected[name], atol=1e-3, rtol=0)
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.mark.parametrize(
    ("file", "name", "value", "word"),
    [
        ("planner", "model.ups.1.0.residual_conv.bias", None, "missing"),
        ("planner", "model.time_mlp.1.weight", None, "missing"),
        ("planner", "model.extra.weight", torch.ones(1), "unexpected"),
        ("planner", "model.mid_block2.time_mlp.1.bias", torch.ones(3), "shape"),
        ("classifier", "fc3.weight", torch.ones(5, 4), "shape"),
        ("classifier", "transformer.layers.7.norm1.bias", torch.ones(8), "unexpected"),
    ],
)
def test_a_wrong_tensor_is_named(cli, crosstask, tmp_path, file, name, value, word):
    planner, classifier = miniatures.authors_weights("mtid", 2, 5, 24)
    weights = planner if file == "planner" else classifier
    weights.pop(name) if value is None else weights.update({name: value})
    miniatures.save_as_authors(tmp_path, planner, classifier)
    assert run_import(cli, tmp_path, crosstask, 4).refused(name, word, f"{file}.pth.tar")
    assert not (tmp_path / "m.pt").exists()


def test_the_wrong_dataset_or_order_is_explained(cli, crosstask, tmp_path):
    miniatures.save_as_authors(tmp_path, *miniatures.authors_weights("mtid", 2, 5, 24))
    niv = miniatures.niv(tmp_path / "niv")
    assert run_import(cli, tmp_path, niv, 4).refused("31 columns", "48 steps")
    swapped = run_import(cli, tmp_path, crosstask, 4, "classifier", "planner")
    assert swapped.refused("right way round")


def test_133_steps_are_recognised(cli, shared, tmp_path):
    miniatures.save_as_authors(tmp_path, *miniatures.authors_weights("pdpp", 18, 133, 24))
    assert run_import(cli, tmp_path, shared / "data/crosstask", 3).status == 0
    assert len(load_model(tmp_path / "m.pt").problem.steps) == 133


def test_an_import_keeps_the_checkpoint_that_it_replaces(cli, crosstask, tmp_path):
    miniatures.save_as_authors(tmp_path, *miniatures.authors_weights("pdpp", 2, 5, 24), "")
    assert "kept as" not in run_import(cli, tmp_path, crosstask, 4).err
    assert "kept as" in run_import(cli, tmp_path, crosstask, 3).err
    assert load_model(tmp_path / "m.pt.previous").problem.horizon == 4
    with sole_writer(tmp_path / "m.pt"):
        assert run_import(cli, tmp_path, crosstask, 3).refused("Another run is writing")
