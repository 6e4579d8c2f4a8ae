"""`mtid-demo`: the whole toolchain on synthetic recordings, with nothing to download."""

import dataclasses
import io
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from mtid.data.dataset import Dataset, load_dataset
from mtid.data.windows import observe
from mtid.evaluation.tally import passes_gate
from mtid_bench.cli import print_latency, print_parity
from mtid_bench.latency.measure import measure_latency
from mtid_bench.synthetic import write_recordings
from mtid_runtime.cli.command import JsonFlag, new_app
from mtid_runtime.cli.terminal import notify, print_json, print_table, say
from mtid_runtime.core.atomic import check_output, publish, starts_with, write_bytes
from mtid_runtime.core.limits import MAX_LENGTH
from mtid_runtime.core.text import command_line
from mtid_runtime.following.follower import Belief
from mtid_runtime.planner import Planner
from mtid_runtime.routing.route import Route

app = new_app()
_NOTICE = "Made by mtid-demo. The recordings are synthetic: scores say nothing about real video."
_FAILING_TURN = 2


@dataclasses.dataclass(frozen=True)
class Turn:
    route: Route
    outcome: str  # of its first step, done or failed; or else finished, blocked or stopped


@dataclasses.dataclass(frozen=True)
class Moment:
    second: int  # how many the follower has seen
    belief: Belief
    route: Route
    true_step: str | None


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Where to put everything.")] = Path("demo"),
    as_json: JsonFlag = False,
) -> None:
    """Make synthetic recordings, train, export, plan, measure, and follow two jobs."""
    from mtid.checkpoint import load_model
    from mtid.training.trainer import train
    from mtid_bench.parity import check_parity
    from mtid_export.export import export_bundle

    data, checkpoint = out / "recordings", out / "demo.pt"
    _prepare(out, data)
    (notify if as_json else say)(_NOTICE)
    train(data, 3, checkpoint, preset="tiny", resume=(out / "demo.pt.resume").exists())
    bundle = export_bundle(checkpoint, force=True)

    dataset = load_dataset(data, 3, load_model(checkpoint).config.data, ["test"])
    test, catalog = dataset.require("test"), dataset.catalog
    ends = {"start": test.start[0], "goal": test.goal[0]}
    for name, observation in ends.items():
        np.save(content := io.BytesIO(), observation)
        write_bytes(out / f"{name}.npy", content.getvalue())
    with Planner.load(bundle.root, "onnxruntime") as planner:
        plan = planner.plan(ends["start"], ends["goal"])
        turns, moments = _carry_out_job(planner, dataset), _watch_job(planner, dataset)
    true = [catalog.steps[step] for step in test.steps[0]]
    parity = check_parity(bundle, checkpoint, data=data, backend="onnxruntime")
    latency = measure_latency([bundle], checkpoint=checkpoint, backend="onnxruntime")
    if as_json:
        plans = {"synthetic": True, "task": plan.task, "steps": plan.steps, "true_steps": true}
        measured = {"parity": parity.to_json(), "latency": latency.to_json()}
        jobs = {
            "closed_loop": [dataclasses.asdict(turn) for turn in turns],
            "followed": [dataclasses.asdict(moment) for moment in moments],
        }
        print_json(plans | measured | jobs)
    else:
        rows = [["Task", plan.task, catalog.tasks[test.task[0]]]]
        rows += [[f"Step {i + 1}", plan.steps[i], true[i]] for i in range(len(true))]
        print_table(["Held-out query", "Planned", "True"], rows)
        print_parity(parity)
        say()
        print_latency(latency)
        say()
        _print_turns(turns)
        say()
        _print_moments(moments)
        flags = ("--start", out / "start.npy", "--done", "")
        say(f"Next: {command_line('mtid-plan', bundle.root, *flags)}")
    raise typer.Exit(0 if parity.result.passed else 1)


def _carry_out_job(planner: Planner, dataset: Dataset) -> list[Turn]:
    """Act as a robot: look, ask for a route and try its first step. One try fails.

    A held-out recording stands in for the camera. It moves on past each step that succeeds.
    """
    from mtid.guide.examples import boundary_rows

    video = next(dataset.read_videos("test"))
    now, *later = observe(video.features, boundary_rows(video, dataset.window)[0])
    after = {dataset.catalog.steps[s.id]: view for s, view in zip(video.steps, later, strict=True)}
    done: list[str] = []
    failed: list[str] = []
    turns: list[Turn] = []
    while (route := planner.route(now, done=done, avoid=failed)).steps:
        if not route.familiar or len(turns) == MAX_LENGTH:
            return [*turns, Turn(route, "stopped")]
        step, fails = route.steps[0], len(turns) + 1 == _FAILING_TURN
        (failed if fails else done).append(step)
        now = now if fails else after.get(step, now)
        turns.append(Turn(route, "failed" if fails else "done"))
    ending = "finished" if route.finished else "blocked" if route.blocked else "stopped"
    return [*turns, Turn(route, ending)]


def _watch_job(planner: Planner, dataset: Dataset) -> list[Moment]:
    """Feed a follower a held-out recording, and keep each second at which it sees a step begin.

    The last moment is the one at which it says "finished", or else the end of the stream. A
    recording stops with its last step, so the idle openings of its task's others are added.
    """
    video, *others = dataset.read_videos("test")
    idle = [one.features[: int(one.steps[0].start)] for one in others if one.task == video.task]
    follower, moments, before = planner.follower(), [], None
    rows = np.concatenate([video.features, *idle])
    for second, row in enumerate(rows, 1):
        belief, route = follower.add(row), follower.route()
        over = (route.finished and passes_gate(route)) or second == len(rows)
        if over or belief.current not in (before, None):
            true = (step.id for step in video.steps if step.start < second <= step.end + 1)
            name = next((dataset.catalog.steps[step] for step in true), None)
            moments.append(Moment(second, belief, route, name))
            before = belief.current
        if over:
            break
    return moments


def _print_turns(turns: list[Turn]) -> None:
    say(f"A closed loop, for the task {turns[-1].route.task}. Each line is a new route.")
    endings = {
        "failed": "failed, so it is avoided",
        "blocked": "blocked, so it asks a person",
        "stopped": "stopped, to ask a person",
    }
    rows = []
    for turn in turns:
        steps, sure = turn.route.steps, f"{turn.route.next_confidence:.0%}"
        outcome = endings.get(turn.outcome, turn.outcome)
        rows.append([steps[0] if steps else "-", str(len(steps)), sure, outcome])
    print_table(["Next step", "Steps left", "Confidence", "Outcome"], rows)
    if blocked := turns[-1].route.blocked:
        say(f"Blocked by the failure: {', '.join(blocked)}.")


def _print_moments(moments: list[Moment]) -> None:
    say("Nobody tells the follower the task, or what is done. It sees one row a second.")
    rows = []
    for moment in moments:
        belief = moment.belief
        upcoming = next((step for step in moment.route.steps if step != belief.current), "-")
        steps = [belief.current or "-", moment.true_step or "-"]
        rows.append([moment.second, *steps, f"{belief.confidence:.0%}", upcoming, belief.task])
    print_table(
        ["Second", "Under way", "True", "Confidence", "Next", "Task"], rows, (0, 1, 2, 4, 5)
    )
    last = moments[-1]
    if last.route.finished and passes_gate(last.route):
        sure = f"{last.route.next_confidence:.0%}"
        say(f"After {last.second} seconds it says that the job is finished, and is {sure} sure.")
    else:
        say("The stream ended before it was sure that the job had.")
    say(f"Seen done: {', '.join(last.belief.done) or 'nothing'}.")


def _prepare(out: Path, data: Path) -> None:
    notice, is_notice = out / "README.txt", starts_with(_NOTICE.encode())
    check_output(
        out, lambda path: is_notice(notice) or (path.is_dir() and not any(path.iterdir())), "a demo"
    )
    write_bytes(notice, f"{_NOTICE}\n".encode())
    if not data.exists():
        with publish(data) as draft:
            write_recordings(draft)
