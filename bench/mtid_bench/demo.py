"""`mtid-demo`: the whole toolchain on synthetic recordings, with nothing to download."""

import dataclasses
import io
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from mtid.data.dataset import Dataset, load_dataset
from mtid.data.windows import observe
from mtid_bench.cli import print_latency, print_parity
from mtid_bench.latency.measure import measure_latency
from mtid_bench.synthetic import write_recordings
from mtid_runtime.cli.command import JsonFlag, new_app
from mtid_runtime.cli.terminal import notify, print_json, print_table, say
from mtid_runtime.core.atomic import check_output, publish, starts_with, write_bytes
from mtid_runtime.core.text import command_line
from mtid_runtime.planner import Planner
from mtid_runtime.routing.route import Route

app = new_app()
_NOTICE = "Made by mtid-demo. The recordings are synthetic: scores say nothing about real video."
_FAILING_TURN, _MAX_TURNS = 3, 20


@dataclasses.dataclass(frozen=True)
class Turn:
    route: Route
    outcome: str  # of the route's first step: done or failed; if it has none, finished or stopped


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="Where to put everything.")] = Path("demo"),
    as_json: JsonFlag = False,
) -> None:
    """Make synthetic recordings, train, export, plan, measure, and follow a route to its end."""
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
        turns = _follow_routes(planner, dataset)
    true = [catalog.steps[step] for step in test.steps[0]]
    parity = check_parity(bundle, checkpoint, data=data, backend="onnxruntime")
    latency = measure_latency([bundle], checkpoint=checkpoint, backend="onnxruntime")
    if as_json:
        plans = {"synthetic": True, "task": plan.task, "steps": plan.steps, "true_steps": true}
        measured = {"parity": parity.to_json(), "latency": latency.to_json()}
        print_json(plans | measured | {"closed_loop": [dataclasses.asdict(t) for t in turns]})
    else:
        rows = [["Task", plan.task, catalog.tasks[test.task[0]]]]
        rows += [[f"Step {i + 1}", plan.steps[i], true[i]] for i in range(len(true))]
        print_table(["Held-out query", "Planned", "True"], rows)
        print_parity(parity)
        say()
        print_latency(latency)
        say()
        _print_turns(turns)
        flags = ("--start", out / "start.npy", "--done", "")
        say(f"Next: {command_line('mtid-plan', bundle.root, *flags)}")
    raise typer.Exit(0 if parity.result.passed else 1)


def _follow_routes(planner: Planner, dataset: Dataset) -> list[Turn]:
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
    for number in range(1, _MAX_TURNS + 1):
        route = planner.route(now, done=done, avoid=failed)
        if not route.steps:
            return [*turns, Turn(route, "finished" if route.finished else "stopped")]
        step, fails = route.steps[0], number == _FAILING_TURN
        (failed if fails else done).append(step)
        now = now if fails else after.get(step, now)
        turns.append(Turn(route, "failed" if fails else "done"))
    return turns


def _print_turns(turns: list[Turn]) -> None:
    say(f"A closed loop, for the task {turns[-1].route.task}. Each line is a new route.")
    endings = {"failed": "failed, so it is avoided", "stopped": "stopped, to ask a person"}
    rows = []
    for turn in turns:
        steps, sure = turn.route.steps, f"{turn.route.next_confidence:.0%}"
        outcome = endings.get(turn.outcome, turn.outcome)
        rows.append([steps[0] if steps else "-", str(len(steps)), sure, outcome])
    print_table(["Next step", "Steps left", "Confidence", "Outcome"], rows)
    if blocked := turns[-1].route.blocked:
        say(f"Blocked by the failure: {', '.join(blocked)}.")


def _prepare(out: Path, data: Path) -> None:
    notice, is_notice = out / "README.txt", starts_with(_NOTICE.encode())
    check_output(
        out, lambda path: is_notice(notice) or (path.is_dir() and not any(path.iterdir())), "a demo"
    )
    write_bytes(notice, f"{_NOTICE}\n".encode())
    if not data.exists():
        with publish(data) as draft:
            write_recordings(draft)
