"""Bundles of one-product graphs, written by hand, whose answers NumPy gives."""

import dataclasses

import numpy as np
import onnx

from mtid_runtime.backends.selftest import read_stored_answers
from mtid_runtime.bundle import SELFTEST, Bundle, write_manifest
from mtid_runtime.bundle.manifest import GraphFile, GraphSpec, StoredFile, Tensor
from mtid_runtime.core.checksums import sha256_of
from tests.factories import copy_of

WIDTH, TASKS, HORIZON, STEPS = 24, 3, 3, 7  # those of the `checkpoint` fixture
WEIGHTS = np.random.default_rng(0).standard_normal((WIDTH, HORIZON * STEPS), np.float32)
_GUIDE = """guide (float[batch, 24] observation) => (float[batch, 21] evidence) {
    evidence = MatMul(observation, weights)
}"""
_PLANNER = """planner (float[batch, 24] start, float[batch, 24] goal, float[batch, 3] given_task)
    => (float[batch, 3] task_logits, float[batch, 3, 7] scores)
    <int64[3] shape = {-1, 3, 7}, int64[3] first = {0, 1, 2}, int64[1] last = {2}> {
    task_logits = Gather<axis = 1>(goal, first)
    flat = MatMul(start, weights)
    unaware = Reshape(flat, shape)
    column = Unsqueeze(given_task, last)
    scores = Add(unaware, column)
}"""


def with_guide(bundle, folder, alone=False):
    """A copy of `bundle` with a guide whose evidence is observation @ WEIGHTS."""
    stored = read_stored_answers(bundle)
    stored["evidence"] = stored["start"] @ WEIGHTS
    changes = {"graphs": {}, "schedule": None, "encoder": None} if alone else {}
    return _with_graph(bundle, folder, _GUIDE, stored, changes)


def one_pass_with_tasks(bundle, folder):
    """Scores are start @ WEIGHTS, plus one at the given task's position; logits are goal[:3]."""
    stored = read_stored_answers(bundle)
    stored["scores"] = (stored["start"] @ WEIGHTS).reshape(-1, HORIZON, STEPS)
    stored["task_logits"] = stored["goal"][:, :TASKS]
    return _with_graph(bundle, folder, _PLANNER, stored, {"graphs": {}, "schedule": None})


def only_in(bundle, precision):
    """Strike the other precisions from a bundle's manifest."""
    manifest = bundle.manifest
    graphs = {
        name: dataclasses.replace(spec, files={precision: spec.files[precision]})
        for name, spec in manifest.graphs.items()
    }
    kept = {precision: manifest.verification[precision]}
    write_manifest(bundle.root, dataclasses.replace(manifest, graphs=graphs, verification=kept))


def _with_graph(bundle, folder, text, stored, changes):
    root, manifest = copy_of(bundle.root, folder), bundle.manifest
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    onnx.save(model, path := root / f"{model.graph.name}.fp32.onnx")
    np.savez(root / SELFTEST, **stored)
    inputs, outputs = (
        tuple(_declared(value) for value in values)
        for values in (model.graph.input, model.graph.output)
    )
    file = GraphFile(path.name, WEIGHTS.nbytes)
    spec = GraphSpec(inputs, outputs, dict.fromkeys(manifest.precisions, file))
    graphs = changes.get("graphs", manifest.graphs) | {model.graph.name: spec}
    written = {p.name: StoredFile(p.stat().st_size, sha256_of(p)) for p in (path, root / SELFTEST)}
    changes = changes | {"graphs": graphs, "files": manifest.files | written}
    write_manifest(root, dataclasses.replace(manifest, **changes))
    return Bundle.open(root)


def _declared(value):
    shape = tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim)
    return Tensor(value.name, "float32", shape)
