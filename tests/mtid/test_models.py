import math
import pickle
import re

import pytest
import torch

from mtid.config import parse_settings
from mtid.models.build import build_model, model_outline
from mtid.models.diffusion import UNetConfig
from mtid.models.diffusion.process import cosine_alphas_cumprod, ddim_sample, ddim_times
from mtid.models.registry import KINDS, default_config, preset_config, read_config
from mtid_bench.random_model import numbered_problem
from mtid_runtime.errors import InputError, PlanningError
from tests.factories import queries, random_model


def test_the_paper_preset_at_the_released_depths_has_the_released_size():
    config = default_config().updated({"interpolation.layers": 5, "classifier.layers": 2})
    model = model_outline(config, numbered_problem(3, 18, 105, 1536))
    parts = (model.classifier, model.denoiser.unet)
    assert [round(sum(p.numel() for p in part.parameters()) / 1e6) for part in parts] == [28, 119]


def test_the_paper_preset_has_each_datasets_schedule():
    coin, niv = (preset_config("mtid", None, name, 100) for name in ("coin", "niv"))
    assert (coin.diffusion.steps, coin.unet.width, coin.train.halve_at) == (
        300,
        512,
        (12_500, 20_000, 27_500),
    )
    assert (niv.diffusion.steps, niv.train.learning_rate, niv.train.steps) == (50, 3e-4, 5000)
    assert [preset_config("mtid", "tiny", "recordings", n).unet.width for n in (17, 105)] == [
        32,
        128,
    ]


def test_settings_are_typed_and_mistakes_are_named():
    config = default_config().updated(
        parse_settings(["unet.multipliers=1,1,2.0", "loss.rho=1", "interpolation.enabled=False"])
    )
    assert (config.unet.multipliers, config.loss.rho, config.interpolation.enabled) == (
        (1, 1, 2),
        1.0,
        False,
    )
    for text, message in [
        ("unet.widht=3", "unet.width"),
        ("unet.width=big", "whole number"),
        ("unet.width", "KEY=VALUE"),
        ("unet.heads=7", "divide"),
        ("diffusion.mask=all", "one of"),
        ("unet.heads=true", "unet.heads must be a number, not true"),
        ("train.steps=0", "train.steps must be at least 1, not 0"),
        ("unet.width=100000", "at most 16,384"),
        ("classifier.layers=1000000", "at most 64"),
        ("classifier.layers=1_000_000", "at most 64"),
        ("diffusion.steps=1e10", "at most 10,000"),
        ("train.learning_rate=inf", "finite"),
    ]:
        with pytest.raises(InputError, match=message):
            default_config().updated(parse_settings([text]))


def test_each_size_has_a_limit_that_spares_stored_models():
    config = default_config()
    sizes = [k for k in config.settings() if re.search(r"(width|layers|forward.*|\.steps)$", k)]
    assert len(sizes) > 10
    for key in sizes:
        limit = config.facts(key)["limit"]
        assert config.updated({key: limit}).settings()[key] == limit
        with pytest.raises(InputError, match=f"{key} must be at most {limit:,}"):
            config.updated({key: 2 * limit})
    stored = read_config({"model": "mtid", "classifier": {"layers": 65}})
    assert stored.updated({"loss.w0": 1}).classifier.layers == 65


def test_sizes_that_are_too_large_together_are_refused():
    config = default_config("mtid", {"unet.width": 16_384})
    with pytest.raises(InputError, match=r"would have [\d,]+ weights.*limit is 4,000,000,000"):
        build_model(config, numbered_problem(3, 3, 7, 24))


def test_narrow_models_get_fewer_groups():
    assert [UNetConfig().groups_for(channels) for channels in (4, 32, 100, 256, 1024)] == [
        1,
        4,
        10,
        32,
        32,
    ]


def test_the_schedule_and_ddim_times():
    alphas = cosine_alphas_cumprod(250)
    curve = [math.cos((t / 250 + 0.008) / 1.008 * math.pi / 2) ** 2 for t in (0, 100)]
    assert alphas[99].item() == pytest.approx(curve[1] / curve[0])
    assert (alphas[-1] / alphas[-2]).item() == pytest.approx(0.001)
    assert ddim_times(250, 10) == list(range(225, -1, -25))
    assert (ddim_times(59, 1), ddim_times(59, 4)) == ([45], [45, 30, 15, 0])


def test_ddim_keeps_the_noise_of_a_perfect_denoiser():
    alphas, clean, noise, seen = (
        cosine_alphas_cumprod(50),
        torch.tensor(3.0),
        torch.tensor(-2.0),
        {},
    )

    def noised(time):
        return alphas[time].sqrt() * clean + (1 - alphas[time]).sqrt() * noise

    def denoise(x, time):
        seen[time.item()] = x
        return clean

    assert ddim_sample(denoise, noised(45), [45, 20, 0], alphas) == clean
    torch.testing.assert_close(seen, {time: noised(time) for time in (45, 20, 0)})


@pytest.mark.parametrize("name", ["mtid", "pdpp", "skip-plan"])
def test_a_query_does_not_depend_on_its_batch(name):
    model = random_model(name, 5).model
    inputs = queries(model.problem, 7)
    alone = model.plan(*(array[3:4] for array in inputs)).scores
    torch.testing.assert_close(model.plan(*inputs).scores[3:4], alone, atol=1e-4, rtol=0)


def test_only_the_tasks_own_noise_counts(checkpoint):
    model = checkpoint.model
    start, goal, noise = queries(model.problem, 1)

    def scores(step):
        changed = noise.copy()
        changed[..., step] += 1
        return model.plan(start, goal, changed, task="task 1").scores

    assert model.problem.task_mask[1] == (1, 4)
    assert torch.equal(scores(0), scores(2))
    assert not torch.equal(scores(0), scores(4))


def test_second_convolutions_start_at_zero(checkpoint):
    unet = build_model(checkpoint.model.config, checkpoint.model.problem).denoiser.unet
    assert not any(unit.conv.weight.any() for unit in [unet.head, *(b.second for b in unet.blocks)])


def test_bad_input_and_non_finite_scores_raise_our_errors():
    model = random_model().model
    with pytest.raises(InputError, match="24 values"):
        model.plan(torch.zeros(2, 23), torch.zeros(2, 24))
    with pytest.raises(InputError, match="NaN"):
        model.plan(torch.full((1, 24), torch.nan), torch.zeros(1, 24))
    model.denoiser.unet.output.bias.data.fill_(torch.inf)
    with pytest.raises(PlanningError):
        model.plan(*queries(model.problem, 1))


def test_every_setting_has_a_meaning_and_a_config_can_be_pickled(cli):
    for model in KINDS:
        lines = cli("mtid", "settings", "--model", model).out.splitlines()
        assert lines and all(re.fullmatch(r"\w+\.\w+=\S+  +\w.{5,}\.", line) for line in lines)
    listed = cli("mtid", "settings", "--dataset", "recordings")
    assert "The small preset" in listed.err
    assert re.search(r"(?m)^unet.width=128 +Base .* \(at most 16,384\)\.$", listed.out)
    assert re.search(r"(?m)^data.window=before +Which .* \(pdpp, kepp, before\)\.$", listed.out)
    assert cli("mtid", "settings", "--json").json["unet.width"] == 256
    for dataset in ("crosstask", "coin", "niv"):
        assert cli("mtid", "settings", "--dataset", dataset, "--json").json["data.window"] == "pdpp"
    config = default_config("pdpp", {"unet.width": 8})
    assert pickle.loads(pickle.dumps(config)) == config
