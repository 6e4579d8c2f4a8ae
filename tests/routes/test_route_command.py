"""`mtid-plan` when it is asked for a route."""

import dataclasses

import numpy as np
import pytest


@pytest.fixture
def ask(cli, guide_bundle, tea, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("goal.npy", tea.goals[3])

    def call(*flags, start=tea.starts[1]):
        np.save("start.npy", start)
        return cli("mtid-plan", guide_bundle.root, "--start", "start.npy", *flags)

    return call


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ([], {}),
        (["--goal-step", "pour water"], {"goal": "pour water"}),
        (["--done", ""], {"done": []}),
        (["--done", "fill kettle", "--done", "fetch cup"], {"done": ["fill kettle", "fetch cup"]}),
        (["--avoid", "stir", "--avoid", "fetch cup"], {"avoid": ["stir", "fetch cup"]}),
        (["--goal", "goal.npy", "--skip", "fetch cup"], {"skip": ["fetch cup"]}),
        (["--task", "Make coffee"], {"task": "Make coffee"}),
        (["--goal", "goal.npy", "--length", 2], {"length": 2}),
        (["--goal", "goal.npy", "--done", ""], {"done": []}),
        (["--goal", "goal.npy", "--avoid", "stir"], {"avoid": ["stir"]}),
    ],
)
def test_flags_are_the_arguments_of_route(ask, router, tea, flags, arguments):
    goal = {"goal": tea.goals[3]} if "--goal" in flags else {}
    expected = dataclasses.asdict(router.route(tea.starts[1], **goal, **arguments))
    report = ask(*flags, "--backend", "onnxruntime", "--json").json
    assert report == expected | {"backend": "onnxruntime", "precision": "fp32"}


def test_a_goal_alone_still_gives_a_plan(ask, tea):
    report = ask("--goal", "goal.npy", "--json").json
    assert (report["steps"], report["familiar"]) == (tea.steps[1:4], True)
    assert "share" in report["alternatives"][0] and "finished" not in report


def test_what_a_person_reads(ask, tea):
    going = ask("--done", "fill kettle")
    assert "Task: Make tea" in going.out and "5. stir" in going.out and "% in the next" in going.out
    assert "unlike" not in going.err
    over = ask(*(f"--done={step}" for step in tea.steps), start=tea.starts[-1])
    assert "Finished. Confidence: " in over.out and "1. " not in over.out
    stuck = ask("--done", "fill kettle", "--done", "add tea bag", "--avoid", "pour water").out
    assert "Blocked: pour water; stir" in stuck and "Overdue: " in stuck and "Ready now: " in stuck
    ended = ask(*(f"--done={step}" for step in tea.steps[:5]), "--avoid=stir", start=tea.starts[5])
    assert "Nothing more can be done" in ended.out and "Finished" not in ended.out
    assert "unlike the training data" in ask(start=np.random.default_rng(0).normal(size=96)).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--goal", "goal.npy", "--goal-step", "stir"], "Give the goal once"),
        (["--goal", "stir"], "goes in --goal-step"),
        (["--samples", 5], "--samples is for plans"),
        (["--done", "fill ketle"], "'fill kettle'"),
        (["--length", 65], "1 to 64"),
        (["--skip", "stirr"], "in skip"),
    ],
)
def test_mistakes_are_named(ask, flags, words):
    assert ask(*flags).refused(words)


def test_a_bundle_without_a_guide(cli, bundle, tmp_path):
    np.save(tmp_path / "start.npy", np.ones(24))
    assert cli("mtid-plan", bundle.root, "--start", tmp_path / "start.npy").refused("mtid guide")
