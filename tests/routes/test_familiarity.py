"""With few videos, every second of a new take is familiar, and what is unlike them is not."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch

from mtid.config import DataConfig
from mtid.data.catalog import Step, Video
from mtid.data.dataset import load_dataset
from mtid.data.layouts import read_catalog
from mtid.data.windows import observe
from mtid.guide.examples import fit_embedding
from mtid.guide.familiarity import fit_familiarity
from mtid_bench.synthetic import synthetic_catalog
from mtid_runtime import MtidWarning, Planner
from tests.videos import scene

COLOURS = ("red", "green", "blue")


def features_of(frames):
    """Like the tests' small encoder: a fixed linear map of 4 × 4 pixels."""
    pixels = np.array(frames)[:, :, 40:280].reshape(-1, 4, 60, 4, 60, 3).mean(axis=(2, 4))
    weight = np.random.default_rng(0).standard_normal((48, 8)) / 4
    return ((pixels.reshape(-1, 48) / 255 - 0.45) / 0.225 @ weight).astype(np.float32)


def rendered(_):
    def take(seed):
        look = np.random.default_rng(seed).uniform(-1, 1, 5)
        rows = features_of([scene("stack", COLOURS[:count], look) for count in range(4)])
        read = partial(
            tuple, (rows.repeat(4, 0), [Step(n, 4 * n + 4, 4 * n + 7) for n in range(3)])
        )
        return Video(str(seed), 0, None, read)

    return dataclasses.replace(synthetic_catalog(1), videos=[take(seed) for seed in range(20)])


def synthetic(_):
    return synthetic_catalog(20, 32)


def salads(request):
    return read_catalog(request.getfixturevalue("shared") / "data/salads-dev", DataConfig())


def every_second(videos):
    rows = [video.read()[0] for video in videos]
    return np.concatenate([observe(own, np.arange(len(own) - 2)) for own in rows])


def share_familiar(embedding, fit, observations):
    _, directions, sizes = embedding(torch.tensor(observations, dtype=torch.float32))
    likeness = (directions.transpose(0, 1) @ fit.directions).amax(dim=2).T
    alike = (likeness >= torch.tensor(fit.min_likeness)).all(dim=1)
    return (alike & (sizes[:, 0] == sizes[:, 0].clamp(*fit.log_sizes))).float().mean()


@pytest.mark.parametrize("count", [3, 5, 10])
@pytest.mark.parametrize("source", [rendered, synthetic, salads])
def test_few_videos_are_enough(request, source, count):
    catalog = source(request)
    videos = [dataclasses.replace(video, split="train") for video in catalog.videos[:count]]
    dataset = load_dataset(dataclasses.replace(catalog, videos=videos), 3, DataConfig(), ["train"])
    embedding, stream = fit_embedding(dataset, 192), np.random.RandomState(0)
    fit = fit_familiarity(dataset, embedding, np.arange(count), 1536, stream)

    familiar = partial(share_familiar, embedding, fit)
    good = every_second(catalog.videos[10:20])
    noise = np.sqrt(np.square(good).mean()) * stream.standard_normal((500, good.shape[1]))
    assert familiar(good) >= 0.9
    assert familiar(noise) <= 0.02
    assert familiar(np.vstack([0 * good[0], 10 * good[0]])) == 0
    if source is rendered:
        black = features_of(np.zeros((3, 240, 320, 3))).reshape(1, -1)
        assert familiar(black) == 0


def test_a_wrong_scale_is_unfamiliar_even_without_a_guide(bundle):
    with Planner.load(bundle.root, "onnxruntime") as planner, pytest.warns(MtidWarning):
        plans = planner.plan_batch(np.ones((2, 24)), [np.ones(24), np.full(24, 0.1)])
    assert [plan.familiar for plan in plans] == [None, False]
