"""Each cut of `--fast`, against what it claims to be."""

import numpy as np
import pytest
import torch
from torch import nn

from mtid_export.draft import Draft
from mtid_export.fast.branches import branch_cuts, dropped_modules
from mtid_export.fast.linear import join_linear
from mtid_export.fast.ranks import RankCuts, narrowed
from mtid_export.fast.rehearsal import Rehearsal
from mtid_export.fast.variant import Variant, shapes_by_query
from mtid_export.queries import Queries
from mtid_export.tracing import model_graphs
from mtid_export.tracing.constants import fold_constants
from mtid_export.tracing.rows import as_rows
from mtid_export.tracing.trace import trace
from mtid_runtime.backends.base import Answer
from mtid_runtime.bundle.manifest import Source
from tests.factories import queries, random_model

STEPS = 2


class Surveyed:
    """A random MTID with its branch cuts, whose means are those of `asked`."""

    def __init__(self):
        self.model = model = random_model().model
        start, goal, noise = queries(model.problem, 24)
        noise = np.random.RandomState(0).standard_normal(noise.shape).astype(np.float32)
        self.asked = Queries(start, goal, noise[:, None])
        graphs = model_graphs(model)
        manifest = Draft(None, model, graphs, Source("", "", "")).manifest
        out = self.pytorch()
        expected = Answer(out.task_logits.numpy(), out.scores.numpy()[:, None])
        self.rehearsal = Rehearsal(model, manifest, self.asked, expected)
        self.whole, self.cuts = Variant(graphs, STEPS), []
        for name, feeds in self.rehearsal.feeds(self.whole, self.asked).items():
            shapes = shapes_by_query(graphs[name], feeds[0])
            self.cuts += branch_cuts(name, graphs[name], shapes, feeds)

    def pytorch(self):
        asked = self.asked
        return self.model.plan(asked.start, asked.goal, asked.noise[:, 0], ddim_steps=STEPS)

    def without(self, *layers):
        """For each layer, the smallest cut that takes it away."""
        variant = self.whole
        for layer in layers:
            cut = [v for cut in self.cuts if (v := cut.apply(variant)) and layer in v.dropped]
            variant = min(cut, key=lambda v: len(v.dropped))
        return variant

    def scores(self, variant):
        return self.rehearsal.run(variant).written["denoise"]["scores"]


@pytest.fixture(scope="module")
def surveyed():
    return Surveyed()


def stored(variant):
    return sum(w.size for graph in variant.graphs.values() for w in graph.weights.values())


@pytest.mark.parametrize(
    ("module", "last_layer"),
    [
        ("unet.blocks.1.second", "unet.blocks.1.second.conv"),
        ("unet.blocks.2.cross.contract", "unet.blocks.2.cross.contract"),
        ("interpolation.layers.0.linear2", "interpolation.layers.0.linear2"),
    ],
)
def test_a_dropped_branch_is_its_mean(surveyed, module, last_layer):
    branch, outputs = surveyed.model.denoiser.get_submodule(module), []
    with branch.register_forward_hook(lambda _, __, out: outputs.append(out)):
        untouched = surveyed.pytorch().scores
    mean = torch.cat(outputs).mean(dim=0)
    with branch.register_forward_hook(lambda _, __, out: mean.expand_as(out)):
        expected = surveyed.pytorch().scores
    assert (expected - untouched).abs().max() > 1e-3
    found = surveyed.scores(surveyed.without(f"denoiser.{last_layer}"))
    np.testing.assert_allclose(found, expected, atol=5e-5)


def test_a_dropped_block_leaves_no_weight_in_any_graph(surveyed):
    cut = surveyed.without("denoiser.unet.blocks.5.second.conv")
    assert dropped_modules(surveyed.whole, cut) == ["denoiser.unet.blocks.5"]
    width = 32
    (before,), (after,) = (v.graphs["interpolation"].outputs for v in (surveyed.whole, cut))
    assert before.shape[1] - after.shape[1] == width
    assert cut.graphs["denoise"].inputs[1].shape == ("queries", after.shape[1])
    convolutions, feed_forward = 2 * width**2, 2 * 2 * width**2
    attention, times = 24 * width, 20 * width
    freed = stored(surveyed.whole) - stored(cut)
    assert freed >= convolutions + feed_forward + attention + times


def test_what_is_left_of_dropped_levels_becomes_one_matrix(surveyed):
    cut = surveyed.without(*(f"denoiser.unet.blocks.{n}.second.conv" for n in range(2, 12)))
    feed = surveyed.rehearsal.feeds(cut, surveyed.asked)["denoise"][0]
    before = cut.graphs["denoise"]
    after = join_linear(before, shapes_by_query(before, feed), lambda _: 4)
    products = [sum(node.op_type == "Gemm" for node in g.nodes) for g in (before, after)]
    assert products[0] - products[1] >= 7
    joined = surveyed.scores(cut.replacing("denoise", after))
    np.testing.assert_allclose(joined, surveyed.scores(cut), atol=2e-5)


def test_harm_grows_with_what_is_dropped(surveyed):
    blocks = [f"denoiser.unet.blocks.{n}.second.conv" for n in (6, 11, 1, 0)]
    variants = [surveyed.whole, surveyed.without(blocks[0]), surveyed.without(*blocks)]
    exact, one, four = map(surveyed.rehearsal.run, variants)
    assert exact.harm < 1e-3 < one.harm < four.harm
    assert exact.missed == 0 < four.missed
    assert surveyed.rehearsal.run(variants[2], one).harm == four.harm


@pytest.mark.parametrize("sizes", [(400, 600), (600, 400)])
def test_a_layer_is_narrowed_to_what_its_inputs_span(sizes):
    """The weights have full rank. The inputs vary in 30 directions, around a far mean."""
    torch.manual_seed(0)
    layers, stream = nn.Sequential(nn.Linear(*sizes)), np.random.default_rng(0)
    rows = 5 + stream.standard_normal((600, 30)) @ stream.standard_normal((30, sizes[0])) / 5
    fit, new = np.split(rows.astype(np.float32), 2)
    example = {"start": fit[:3]}
    graph = trace("planner", layers, layers, example, ["scores"], {})
    graph = as_rows(*fold_constants(graph, example))
    shapes = shapes_by_query(graph, example)
    (ladder,) = RankCuts().ladders("planner", graph, shapes, [{"start": fit}])
    expected, errors = layers(torch.from_numpy(new)).detach().numpy(), {}
    for cut in ladder:
        variant = cut.apply(Variant({"planner": graph}, 1))
        ((layer, rank),) = narrowed(variant)
        assert layer == "0" and stored(variant) < rank * 1001 + 700
        found = variant.graphs["planner"].evaluate(["scores"], [{"start": new}])[0]["scores"]
        errors[rank] = np.abs(found - expected).max()
    assert errors[64] < 1e-3 and errors[32] < 1e-3 and errors[16] > 0.1
