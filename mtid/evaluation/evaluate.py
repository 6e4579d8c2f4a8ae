"""Evaluate checkpoints on a test split, beside the baselines."""

import dataclasses
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mtid.checkpoint import load_model
from mtid.config import WindowSetting
from mtid.data.windows import Windows, sub_chain_positions
from mtid.devices import choose_device
from mtid.evaluation.baselines import random_plans, retrieved_plans
from mtid.evaluation.closed_loop import ClosedLoop, replay
from mtid.evaluation.matching import check_comparable, check_unseen, load_for_model
from mtid.evaluation.metrics import (
    Calibration,
    bootstrap_intervals,
    calibration,
    error_by_position,
    score,
)
from mtid.evaluation.predictions import Plans, Predictions, Routes
from mtid.evaluation.stream import Followed, Stream, follow_videos
from mtid.evaluation.uncertainty import References, Uncertainty
from mtid.guide.model import Guide
from mtid.models.base import DDIM_STEPS, ROWS_PER_PASS, PlannerModel
from mtid.tasks.reading import read_tasks
from mtid_runtime.core.arrays import Ints
from mtid_runtime.core.limits import check_samples, check_seed
from mtid_runtime.core.plan import rank_plans
from mtid_runtime.core.progress import progress
from mtid_runtime.core.text import command_line
from mtid_runtime.errors import InputError, MtidWarning
from mtid_runtime.sampling.noise import seeded_noise


@dataclass(frozen=True)
class Result:
    """One planner's figures, in percent but for KL and NLL."""

    name: str
    sr: float
    macc: float
    miou: float
    intervals: dict[str, list[float]]
    error_by_position: list[float]
    sub_chains: list[dict[str, Any]]
    task_accuracy: float | None = None
    uncertainty: dict[str, float] | None = None


@dataclass(frozen=True)
class Evaluation:
    """`guide` is `model` itself for a guide that was trained alone."""

    model: Result
    baselines: dict[str, Result]
    windows: int
    videos: int
    split: str
    guide: Result | None
    calibration: Calibration | None
    closed_loop: ClosedLoop | None
    stream: Stream | None
    window: WindowSetting
    trained_window: WindowSetting
    trained_videos: int | None  # among the test videos; None if the checkpoint has no record
    predictions: Predictions = field(repr=False, compare=False)
    followed: list[Followed] = field(repr=False, compare=False)  # the timelines behind `stream`

    def results(self) -> list[Result]:
        """The model, its guide and the baselines, each once."""
        beside = [] if self.guide is None or self.guide is self.model else [self.guide]
        return [self.model, *beside, *self.baselines.values()]

    def to_json(self) -> dict[str, Any]:
        detail = ("predictions", "followed")
        figures = {name: value for name, value in vars(self).items() if name not in detail}
        report: dict[str, Any] = json.loads(json.dumps(figures, default=dataclasses.asdict))
        return {**report.pop("model"), **report}


def evaluate(
    checkpoint: str | Path,
    data: str | Path,
    *,
    seed: int = 0,
    samples: int = 1,
    ddim_steps: int = DDIM_STEPS,
    compare: Sequence[str | Path] = (),
    settings: Mapping[str, object] | None = None,
    device: str = "auto",
    closed_loop: bool = False,
    tasks: str | Path | None = None,
    stream: bool = False,
    allow_trained_videos: bool = False,
) -> Evaluation:
    """Plan every test window with the noise that the runtime would use for `seed`.

    `compare` names more checkpoints to score on the same windows, such as the Noise and
    Deterministic baselines. `settings` may change the checkpoint's `data.*` settings.
    `closed_loop` also replays the test videos through the guide. So does `tasks`, a file whose
    graphs then judge the answers. `stream` follows each video second by second. Test videos that
    any of the checkpoints was trained on are refused, unless `allow_trained_videos` is set.
    """
    check_seed(seed)
    check_samples(samples)
    if fixed := [key for key in settings or {} if not key.startswith("data.")]:
        raise InputError(f"{fixed[0]} is fixed by training; only data.* settings can change here.")
    target = choose_device(device)
    model = load_model(checkpoint, target)
    problem, config = model.problem, model.config.updated(settings or {}).data
    closed_loop |= tasks is not None
    follows = model.guide is not None and model.guide.stored_follower is not None
    if (closed_loop and model.guide is None) or (stream and not follows):
        add = command_line("mtid", "guide", "--ckpt", checkpoint, "--data", data, "--out", "NEW.pt")
        needs = "a guide that can follow a stream" if stream else "a guide"
        raise InputError(f"Replaying videos needs {needs}, and {checkpoint} has none. Run: {add}")
    names = problem.tasks, problem.steps, problem.task_mask
    graphs = {} if tasks is None else read_tasks(Path(tasks), *names)
    if config.window != model.config.data.window:
        warnings.warn(
            f"{checkpoint} was trained with the {model.config.data.window} window and is evaluated "
            f"with {config.window}. It will see other seconds than it learned from, so expect "
            "lower scores.",
            MtidWarning,
            stacklevel=2,
        )
    paths = [compare] if isinstance(compare, str | Path) else compare
    others = {str(path): load_model(path, target) for path in paths}
    for name, other in others.items():
        check_comparable(other, name, problem, config.window, checkpoint)
    dataset = load_for_model(data, problem, config, ["train", "test"])
    train, test = dataset.windows["train"], dataset.require("test")
    trained_videos = check_unseen(model, dataset, checkpoint, allow_trained_videos)
    for name, other in others.items():
        check_unseen(other, dataset, name, allow_trained_videos)

    guesses = random_plans(len(test), problem.horizon, len(problem.steps), seed)
    baselines = {"random": summarise("Random", guesses, test)}
    if len(train):
        baselines["retrieval"] = summarise("Retrieval", retrieved_plans(train, test), test)

    def planned(name: str, planner: PlannerModel, routes: Routes | None) -> tuple[Result, Plans]:
        if planner.guide is None or planner.graphs():
            return _sample(name, planner, test, seed, samples, ddim_steps)
        # With no network of its own, its plans are the guide's. Their task is the best route's,
        # which weighs the order of steps too, and so need not be the one with the highest logit.
        plans = (routes or _route(planner.guide, test)).plans
        return _summarise_alike(name, plans, test, samples, len(problem.steps)), plans

    for name, other in others.items():
        baselines[name], _ = planned(name, other, None)
    routes = None if model.guide is None else _route(model.guide, test)
    result, plans = planned(str(checkpoint), model, routes)
    guide = routes and (
        result if plans is routes.plans else _summarise_plans("Guide", routes.plans, test)
    )
    knowledge = None if model.guide is None else model.guide.knowledge
    predictions = Predictions(dataset, problem, plans, routes, knowledge, graphs)
    streamed, followed = None, list[Followed]()
    if stream and model.guide:
        streamed, followed = follow_videos(model.guide, dataset)
    return Evaluation(
        model=result,
        baselines=baselines,
        windows=len(test),
        videos=len(set(test.video)),
        split=dataset.split_source,
        guide=guide,
        calibration=routes and calibration(routes.confidence, predictions.right(routes.plans)),
        closed_loop=replay(model.guide, dataset, graphs) if closed_loop and model.guide else None,
        stream=streamed,
        window=config.window,
        trained_window=model.config.data.window,
        trained_videos=trained_videos,
        predictions=predictions,
        followed=followed,
    )


def summarise(name: str, plans: Ints, test: Windows) -> Result:
    chains = sub_chain_positions(plans.shape[1])
    return Result(
        name,
        **vars(score(plans, test.steps)),
        intervals=bootstrap_intervals(plans, test.steps, test.video),
        error_by_position=error_by_position(plans, test.steps),
        sub_chains=[_sub_chain("plan", plans[:, chain], test, chain) for chain in chains],
    )


def _sub_chain(source: str, plans: Ints, test: Windows, chain: list[int]) -> dict[str, Any]:
    scores = score(plans, test.steps[:, chain])
    return {"positions": [position + 1 for position in chain], "source": source, **vars(scores)}


def _summarise_plans(name: str, plans: Plans, test: Windows) -> Result:
    accuracy = None if plans.tasks is None else 100 * float(np.mean(plans.tasks == test.task))
    return dataclasses.replace(summarise(name, plans.steps, test), task_accuracy=accuracy)


def _summarise_alike(name: str, plans: Plans, test: Windows, samples: int, steps: int) -> Result:
    """For a planner all of whose samples are the same."""
    result = _summarise_plans(name, plans, test)
    if samples == 1:
        return result
    references = References(test.steps, steps)
    sampled = (np.broadcast_to(plan, (samples, len(plan))) for plan in plans.steps)
    return _with_uncertainty(result, list(map(references.measure, test.steps, sampled)))


def _with_uncertainty(result: Result, measures: list[Uncertainty]) -> Result:
    means = Uncertainty(*np.mean(measures, axis=0).tolist())
    return dataclasses.replace(result, uncertainty=means._asdict())


def _parts(test: Windows, size: int, description: str) -> Iterator[Windows]:
    with progress(description, len(test)) as advance:
        for first in range(0, len(test), size):
            part = test.take(slice(first, first + size))
            yield part
            advance(len(part))


def _route(guide: Guide, test: Windows) -> Routes:
    """The guide's best route of T steps for each window, with no history and no task given."""
    task_ids = {name: index for index, name in enumerate(guide.knowledge.tasks)}
    found = [
        (plan.step_ids, task_ids[plan.task or ""], plan.alternatives[0].share, plan.familiar)
        for part in _parts(test, ROWS_PER_PASS, "Routing with the guide")
        for plan in guide.plan(part.start, part.goal, test.steps.shape[1])
    ]
    steps, tasks, confidence, familiar = map(np.array, zip(*found, strict=True))
    return Routes(Plans(steps, tasks), confidence, familiar)


def _sample(
    name: str, model: PlannerModel, test: Windows, seed: int, samples: int, ddim_steps: int
) -> tuple[Result, Plans]:
    steps = len(model.problem.steps)
    noise = seeded_noise(seed, samples, model.problem.horizon, steps)
    references = References(test.steps, steps)
    winners, tasks, measures, decoded = [], [], [], []
    for part in _parts(test, max(1, ROWS_PER_PASS // samples), f"Planning with {name}"):
        out = model.sample(part.start, part.goal, noise, samples=samples, ddim_steps=ddim_steps)
        if out.task_logits is not None:
            tasks += out.task_logits.argmax(dim=1).tolist()
        for true, sampled in zip(part.steps, out.steps.cpu().numpy(), strict=True):
            winners.append(rank_plans(sampled)[0].step_ids)
            if samples > 1:
                measures.append(references.measure(true, sampled))
        if (chains := model.sub_chain_steps(part.start, part.goal)) is not None:
            decoded.append(chains.cpu().numpy())
    plans = Plans(np.array(winners), np.array(tasks) if tasks else None)
    result = _summarise_plans(name, plans, test)
    if decoded:  # the model's own sub-chains, before it merges them
        own = np.concatenate(decoded)
        for index, chain in enumerate(sub_chain_positions(model.problem.horizon)):
            result.sub_chains.append(_sub_chain("decoder", own[:, index], test, chain))
    return _with_uncertainty(result, measures) if measures else result, plans
