import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mtid.config import DataConfig
from mtid.data.dataset import load_dataset
from mtid.data.windows import Windows
from mtid.evaluation.baselines import retrieved_plans
from mtid.evaluation.metrics import bootstrap_intervals, error_by_position, score
from mtid.evaluation.uncertainty import References
from mtid.training.trainer import train
from tests.factories import QUICK_TRAINING, copy_of


def test_a_worked_example():
    predicted, true = np.array([[0, 1, 2], [1, 1, 3]]), np.array([[0, 1, 2], [3, 1, 4]])
    assert vars(score(predicted, true)) == pytest.approx(
        {"sr": 50, "macc": 400 / 6, "miou": 250 / 3}
    )
    assert error_by_position(predicted, true) == [50, 0, 50]


@given(
    arrays(
        int, st.tuples(st.just(2), st.integers(1, 9), st.integers(3, 7)), elements=st.integers(0, 3)
    )
)
def test_metrics_follow_their_definitions(both):
    pairs = list(zip(*both.tolist(), strict=True))
    expected = {
        "sr": [p == t for p, t in pairs],
        "macc": [a == b for p, t in pairs for a, b in zip(p, t, strict=True)],
        "miou": [len(set(p) & set(t)) / len(set(p) | set(t)) for p, t in pairs],
    }
    assert vars(score(*both)) == pytest.approx({k: 100 * np.mean(v) for k, v in expected.items()})


def test_intervals_resample_videos_not_windows():
    true, predicted = np.zeros((200, 3), int), np.repeat([[0, 0, 0], [1, 1, 1]], 100, axis=0)
    assert bootstrap_intervals(predicted, true, np.arange(200) // 100)["sr"] == [0, 100]
    assert bootstrap_intervals(predicted, true, np.arange(200))["sr"] == pytest.approx(
        [43, 57], abs=1
    )


def test_uncertainty_on_a_worked_example():
    true = np.array([[0, 0, 1], [0, 0, 1], [0, 1, 1], [1, 1, 1]])
    found = References(true, steps=2).measure(true[0], np.array([[0, 0, 1]] * 3 + [[1, 0, 1]]))

    def softmax(share):
        first = 1 / (1 + math.exp(10 * (1 - share) - 10 * share))
        return np.array([first, 1 - first])

    p, q = (np.array([softmax(s) for s in shares]) for shares in ([1, 2 / 3, 0], [3 / 4, 1, 0]))
    assert found == pytest.approx(
        ((p * np.log(p / q)).sum() / 3, -(p * np.log(q)).sum() / 3, 75, 200 / 3)
    )


def test_retrieval_finds_the_nearest_window_across_blocks():
    start, goal = 1000 + np.random.default_rng(0).standard_normal((2, 1300, 6), np.float32)
    index = np.arange(1300)
    known = Windows(start, goal, index[:, None], index, index, index)
    assert retrieved_plans(known, known.take(index[::-1]))[:, 0].tolist() == index[::-1].tolist()


@pytest.mark.parametrize(
    ("name", "expected"), [("salads", [31.4, 53.9, 57.8]), ("gtea", [51.7, 63.3, 70.6])]
)
def test_retrieval_on_real_features(shared, name, expected):
    dataset = load_dataset(shared / "data" / name, 3, DataConfig("pdpp"))
    train_windows, test = dataset.windows.values()
    scores = score(retrieved_plans(train_windows, test), test.steps)
    assert list(vars(scores).values()) == pytest.approx(expected, abs=0.05)


@pytest.mark.usefixtures("without_a_guide")
def test_the_command_with_samples_baselines_and_a_plot(cli, trained, recordings, tmp_path):
    flags = []
    for process in ("noise", "deterministic"):
        settings = QUICK_TRAINING | {"diffusion.process": process, "data.window": "pdpp"}
        train(
            recordings,
            3,
            tmp_path / f"${process}$",
            preset="tiny",
            settings=settings,
            train_steps=2,
        )
        flags += ["--compare", tmp_path / f"${process}$"]
    command = ("mtid", "eval", "--ckpt", trained, "--data", recordings, "--samples", 5, *flags)
    command += ("--ddim-steps", 2)
    report = cli(*command, "--plot", tmp_path / "errors.png", "--json").json
    for _ in range(2):  # its own plot may be replaced
        assert "ModePrec" in cli(*command, "--plot", tmp_path / "errors.svg").out
    assert report["windows"] == 36
    assert report["intervals"]["sr"][0] <= report["sr"] <= report["intervals"]["sr"][1]
    random, retrieval, *others = report["baselines"].values()
    assert random["sr"] < 10 < retrieval["sr"]
    assert all(other["uncertainty"]["kl"] > report["uncertainty"]["kl"] for other in others)
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_steps_are_matched_by_name(cli, trained, recordings, tmp_path):
    data = copy_of(recordings, tmp_path)
    lines = (data / "steps.csv").read_text().splitlines()
    (data / "steps.csv").write_text("\n".join(line for line in lines if "plant" not in line))
    assert cli("mtid", "eval", "--ckpt", trained, "--data", data, "--json").json["macc"] > 80
    (data / "steps.csv").write_text("\n".join(lines).replace("stir", "shake"))
    assert cli("mtid", "eval", "--ckpt", trained, "--data", data).refused("'shake'")
