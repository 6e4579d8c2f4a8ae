"""`mtid-plan`."""

from pathlib import Path
from typing import Annotated

import typer

from mtid_runtime.cli.command import (
    BackendOption,
    BundleArgument,
    JsonFlag,
    PrecisionOption,
    new_app,
)
from mtid_runtime.cli.terminal import notify, print_json, print_table, say
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.limits import check_samples, check_seed
from mtid_runtime.core.observations import read_observation
from mtid_runtime.core.plan import Plan
from mtid_runtime.errors import InputError
from mtid_runtime.planner import Planner
from mtid_runtime.report import as_json as report
from mtid_runtime.routing.route import Route
from mtid_runtime.vision.media import media_kind

app = new_app()
_FORMS = "features (.npy), a clip or a picture"


@app.command()
def plan(
    bundle: BundleArgument,
    start: Annotated[Path, typer.Option(help=f"Where things stand: {_FORMS}.")],
    goal: Annotated[Path | None, typer.Option(help=f"Where they should end: {_FORMS}.")] = None,
    goal_step: Annotated[
        str | None, typer.Option(help="The goal, as the last step's name.")
    ] = None,
    length: Annotated[int | None, typer.Option(help="A route of exactly N steps.")] = None,
    done: Annotated[
        list[str] | None, typer.Option(help="A step that is done; repeat in order. '' for none.")
    ] = None,
    avoid: Annotated[
        list[str] | None, typer.Option(help="A step that cannot be done; repeat.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="A step that counts as met, though not done; repeat.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="Use this task, not the predicted one.")] = None,
    fps: Annotated[
        float | None, typer.Option(help="The frame rate of a clip that states none, as in .mjpeg.")
    ] = None,
    samples: Annotated[int, typer.Option(help="Sample N plans; the most frequent wins.")] = 1,
    seed: Annotated[int, typer.Option(help="Seed of a plan's noise.")] = 0,
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    threads: Annotated[int | None, typer.Option(help="CPU threads; default, all cores.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Name the steps from a start to a goal, or to the end of the task.

    With --goal alone this is a plan of the model's T steps. With no --goal, or with --goal-step,
    --length, --done, --avoid or --skip, it is a route, which says what is left to do.
    """
    routed = goal is None or length is not None or bool(done or avoid or skip)
    if goal is not None and goal_step is not None:
        raise InputError("Give the goal once: as --goal or as --goal-step.")
    if check_samples(samples) > 1 and routed:
        raise InputError("--samples is for plans, and these options ask for a route. Leave it out.")
    check_seed(seed)
    for flag, path in (("--start", start), ("--goal", goal)):
        if path is not None and not path.is_file():
            hint = " A step's name goes in --goal-step." if path is goal and not path.suffix else ""
            raise InputError(f"{flag} {path} is not a file. Expected {_FORMS}.{hint}")
    task = None if task is None else _decoded(task)

    with Planner.load(bundle, backend, precision, threads=threads) as planner:
        here = _observe(planner, start, fps)
        there = None if goal is None else _observe(planner, goal, fps)
        result: Plan | Route
        if there is not None and not routed:
            result = planner.plan(here, there, seed=seed, task=task, samples=samples)
        else:
            result = planner.route(
                here,
                there if goal_step is None else _decoded(goal_step),
                length=length,
                done=[_decoded(name) for name in done if name] if done else None,
                avoid=[_decoded(name) for name in avoid or () if name],
                skip=[_decoded(name) for name in skip or () if name],
                task=task,
            )
    if as_json:
        print_json(report(result, planner))
    else:
        _print(result, sampled=samples > 1)


def _print(result: Plan | Route, sampled: bool) -> None:
    if result.task is not None:
        say(f"Task: {result.task}")
    for number, step in enumerate(result.steps, 1):
        say(f"{number}. {step}")
    if isinstance(result, Route):
        _print_standing(result)
    elif sampled:
        rows = ([" > ".join(other.steps), f"{other.share:.1%}"] for other in result.alternatives)
        print_table(["Sampled plan", "Share"], rows)
    if result.familiar is False:
        notify("Warning: an observation is unlike the training data. Check the answer.", "yellow")


def _print_standing(route: Route) -> None:
    lists = {"Ready now": route.ready, "Overdue": route.overdue, "Blocked": route.blocked}
    for title, steps in lists.items():
        if steps:
            say(f"{title}: {'; '.join(steps)}")
    if route.finished:
        say(f"Finished. Confidence: {route.confidence:.0%}.")
    elif route.steps:
        say(
            f"Confidence: {route.next_confidence:.0%} in the next step, "
            f"{route.confidence:.0%} in the whole route."
        )
    elif route.blocked:
        say(
            "Nothing more can be done. Do the avoided steps another way, or waive them with --skip."
        )
    else:
        say("No step is left to name, but this scene cannot show that the work is finished.")


def _decoded(name: str) -> str:
    """In an ASCII locale, a UTF-8 argument arrives undecoded."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def _observe(planner: Planner, path: Path, fps: float | None) -> Floats:
    kind = media_kind(path)
    if kind == "features":
        return read_observation(path, planner.manifest.observation_dim)
    return planner.vision.picture(path) if kind == "picture" else planner.vision.clip(path, fps)
