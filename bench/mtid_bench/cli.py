"""`mtid-bench`. Only what needs PyTorch imports it, so the rest runs on the robot."""

import dataclasses
import tempfile
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtid.cli.options import AllowTrainedFlag, Out, Settings, settings_from
from mtid_bench.diagnosis import diagnose
from mtid_bench.journal import replay as replays
from mtid_bench.latency.measure import RUNS, measure_latency
from mtid_bench.latency.results import LatencyReport
from mtid_runtime.backends.tensorrt import ENCODER_ON_CPU
from mtid_runtime.bundle import Bundle
from mtid_runtime.cli.command import (
    BackendOption,
    BundleArgument,
    JsonFlag,
    PrecisionOption,
    new_app,
)
from mtid_runtime.cli.terminal import print_json, print_table, say
from mtid_runtime.errors import BackendError
from mtid_runtime.planner import Planner

if TYPE_CHECKING:
    from mtid_bench.parity import Parity

app = new_app("Check a bundle's answers and measure its speed.")


@app.command()
def parity(
    bundle: BundleArgument,
    ckpt: Annotated[Path, typer.Option(help="The checkpoint that it was exported from.")],
    data: Annotated[Path | None, typer.Option(help="Plan and score its test split.")] = None,
    precision: PrecisionOption = None,
    backend: BackendOption = "auto",
    seed: Annotated[int, typer.Option(help="Seed of the noise when scoring --data.")] = 0,
    allow_trained_videos: AllowTrainedFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare a bundle's scores and plans with PyTorch's, given the same noise."""
    from mtid_bench.parity import check_parity

    report = check_parity(
        Bundle.open(bundle),
        ckpt,
        data=data,
        backend=backend,
        precision=precision,
        seed=seed,
        allow_trained_videos=allow_trained_videos,
    )
    if as_json:
        print_json(report.to_json())
    else:
        print_parity(report)
    raise typer.Exit(0 if report.result.passed else 1)


@app.command()
def latency(
    bundles: Annotated[list[Path], typer.Argument(help="One bundle, or several to compare.")],
    ckpt: Annotated[Path | None, typer.Option(help="Also time eager PyTorch.")] = None,
    peers: Annotated[
        bool, typer.Option("--peers", help="Also torch.compile, ONNX Runtime and OpenVINO.")
    ] = False,
    precision: Annotated[list[str] | None, typer.Option(help="Repeatable.")] = None,
    backend: BackendOption = "auto",
    batch: Annotated[list[int] | None, typer.Option(help="Add this batch; repeatable.")] = None,
    samples: Annotated[list[int] | None, typer.Option(help="Add N samples; repeatable.")] = None,
    data: Annotated[Path | None, typer.Option(help="Report SR on its test split.")] = None,
    runs: Annotated[int, typer.Option(help="Timed runs of each row.")] = RUNS,
    threads: Annotated[int | None, typer.Option(help="Default: every usable core.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page.")] = None,
    allow_trained_videos: AllowTrainedFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Time a plan, beside other ways to run the same weights."""
    if report is not None:
        from mtid_bench.latency.page import check_page_output, write_page

        check_page_output(report)
    measured = measure_latency(
        [Bundle.open(path) for path in bundles],
        checkpoint=ckpt,
        peers=peers,
        backend=backend,
        precisions=precision or (),
        batches=batch or (),
        samples=samples or (),
        data=data,
        runs=runs,
        threads=threads,
        allow_trained_videos=allow_trained_videos,
    )
    if as_json:
        print_json(measured.to_json())
    else:
        print_latency(measured)
    if report is not None:
        write_page(measured, report)


@app.command()
def selftest(
    bundle: BundleArgument,
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay the bundle's stored queries, and print what a bug report needs."""
    report = diagnose(Bundle.open(bundle), backend, precision)
    if as_json:
        print_json(report)
    else:
        _print_diagnosis(report)
    if "error" in report:
        raise BackendError(report["error"])
    raise typer.Exit(0 if report["passed"] else 1)


@app.command()
def replay(
    journal: Annotated[Path, typer.Argument(help="The folder that --journal named.")],
    bundle: Annotated[Path, typer.Option(help="The bundle to ask.")],
    show: Annotated[int, typer.Option(min=0, help="Differences to list.")] = replays.SHOWN,
    backend: BackendOption = "auto",
    precision: PrecisionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Ask a bundle the questions in a journal, and show where its answers differ."""
    with Planner.load(bundle, backend, precision) as planner:
        report = replays.replay(journal, planner, show)
    if as_json:
        print_json(
            vars(report) | {"differences": list(map(dataclasses.asdict, report.differences))}
        )
    else:
        _print_replay(report)


@app.command()
def journal(
    bundle: BundleArgument,
    runs: Annotated[int, typer.Option(min=1, help="Timed routes of each kind.")] = 2000,
    seconds: Annotated[
        int, typer.Option(min=0, max=20_000, help="Of the shorter recorded run; 0 for none.")
    ] = 600,
    follow: Annotated[bool, typer.Option("--follow", help="The recorded runs follow.")] = False,
    kills: Annotated[int, typer.Option(min=0, help="Kill mtid-serve this many times.")] = 0,
    folder: Annotated[Path, typer.Option(help="On the disk to be measured.")] = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Measure what a journal costs, at one and ten times a size, and what it keeps at a kill."""
    from mtid_bench.journal.cost import growth, route_overhead
    from mtid_bench.journal.kills import kill_test

    opened = Bundle.open(bundle)
    with tempfile.TemporaryDirectory(prefix="mtid-journal-", dir=folder) as scratch:
        report: dict[str, Any] = {"route": route_overhead(opened, Path(scratch, "routes"), runs)}
        report["growth"] = growth(opened, Path(scratch), seconds, follow) if seconds else []
        report["kills"] = (
            kill_test(opened, Path(scratch, "kills"), kills, follow) if kills else None
        )
    if as_json:
        print_json(report)
    else:
        _print_journal_cost(report)
    if kills and (report["kills"]["lost"] or report["kills"]["counted_twice"]):
        raise typer.Exit(1)


@app.command()
def reading(
    seconds: Annotated[int, typer.Option(min=30, max=600, help="The shorter length.")] = 30,
    as_json: JsonFlag = False,
) -> None:
    """Time and peak memory of reading LeRobot datasets and bags, at 1 and 10 times a length."""
    from mtid_bench.reading import measure_reading, reading_table

    readings = measure_reading(seconds)
    if as_json:
        print_json([dataclasses.asdict(each) for each in readings])
    else:
        print_table(*reading_table(readings), left=(0, 1))


@app.command()
def gpu_check(
    out: Annotated[Path, typer.Option(help="The report to write.")] = Path("gpu-check.json"),
    as_json: JsonFlag = False,
) -> None:
    """Train, export, build, test and time a tiny model on this machine's GPU."""
    from mtid_bench.gpu_check.runner import EXIT_STATUS, check_gpu

    report = check_gpu(out)
    if as_json:
        print_json(report)
    else:
        _print_gpu_check(report, out)
    if report["outcome"] == "failed":
        raise BackendError(report["verdict"])
    raise typer.Exit(EXIT_STATUS[report["outcome"]])


@app.command()
def checkpoint(
    out: Out,
    horizon: Annotated[int, typer.Option(help="Steps in a plan.")] = 3,
    model: Annotated[str, typer.Option(help="Which planner.")] = "mtid",
    assignments: Settings = None,
) -> None:
    """Write a checkpoint of the paper's size with random weights, for timing only."""
    from mtid.checkpoint import check_checkpoint_output, save_checkpoint
    from mtid_bench.random_model import paper_size_checkpoint

    check_checkpoint_output(out)
    save_checkpoint(paper_size_checkpoint(model, horizon, settings_from(assignments)), out)
    say(f"Wrote {out}. Its weights are random, so its plans mean nothing.")


def print_parity(parity: "Parity") -> None:
    from mtid_export.verification import describe

    result = parity.result
    say(f"Parity {'passed' if result.passed else 'FAILED'} on {result.queries} queries.")
    say(f"  {describe(parity.precision, result)}")
    say(f"  Without the allowance for ties, {result.identical_plans:.1f}% of plans are identical.")
    if scores := parity.scores:
        say(
            f"  On {scores['windows']} test windows the bundle scores SR {scores['sr']:.1f}, "
            f"mAcc {scores['macc']:.1f} and set mIoU {scores['miou']:.1f}."
        )


def print_latency(report: LatencyReport) -> None:
    say(report.summary())
    for columns, rows in report.tables():
        print_table(columns, rows)
    for note in report.notes():
        say(note)


def _print_replay(report: replays.Replay) -> None:
    if report.differences:
        print_table(
            ["Run", "Session", "Time", "Differs in", "Recorded", "Replayed"],
            (
                [
                    one.run,
                    one.session,
                    f"{datetime.fromtimestamp(one.time):%Y-%m-%d %H:%M:%S}",
                    ", ".join(one.fields),
                    _answer_in_words(one.recorded, one.fields),
                    _answer_in_words(one.replayed, one.fields),
                ]
                for one in report.differences
            ),
            left=range(6),
        )
    say(f"{report.different} of {report.answers} answers differ. Runs: {report.runs}.")
    for name, count in report.by_field.items():
        say(f"  {name}: {count}")
    if report.different > len(report.differences):
        say(f"The first {len(report.differences)} are listed; --show lists more.")
    for reason, count in report.not_compared.items():
        say(f"Not compared: {count} answers, since {reason}.")


def _answer_in_words(answer: dict[str, Any], fields: list[str]) -> str:
    if "error" in answer:
        return str(answer["error"])
    steps = " > ".join(answer["steps"]) or ("finished" if answer["finished"] else "no step")
    facts = [
        f"{name} {value:.2f}" if isinstance(value, float) else f"{name} {value}"
        for name, value in answer.items()
        if name in fields and name not in ("steps", "finished")
    ]
    return "; ".join([steps, *facts])


def _print_journal_cost(report: dict[str, Any]) -> None:
    say(
        "A route takes {route_p50_ms:.2f} ms, and {with_journal_p50_ms:.2f} ms with a journal: "
        "{p50_ratio:.3f} times at the p50, and {mean_ratio:.3f} times in the mean with all its "
        "writes. A change takes {change_p50_ms:.2f} ms.".format(**report["route"])
    )
    if report["growth"]:
        cells = ("{stage}", "{run_seconds:,}", "{journal_mb:.1f}", "{time_s:.2f}", "{peak_mb:.0f}")
        print_table(
            ["Stage", "Run, s", "Journal, MB", "Time, s", "Peak memory, MB"],
            ([cell.format(**row) for cell in cells] for row in report["growth"]),
        )
    if report["kills"]:
        say(
            "{kills} kills among {acknowledged} acknowledged changes: {lost} lost, and "
            "{counted_twice} counted twice on a retry.".format(**report["kills"])
        )


def _print_diagnosis(report: dict[str, Any]) -> None:
    for name, fact in (report["machine"] | report["bundle"]).items():
        say(f"{name}: {fact}")
    for graph, state in report["engines"].items():
        say(f"{graph} engine: {state}")
    if "error" in report:
        return
    say(f"Back end: {report['backend']} in {report['precision']} on {report['device']}")
    if "cuda_graph" in report:
        say(f"CUDA graph: {report['cuda_graph']}")
    print_table(
        ["Graph", "Relative error", "Limit", "Result"],
        (
            [
                check["graph"],
                "not finite"
                if check["relative_error"] is None
                else f"{check['relative_error']:.1e}",
                f"{check['tolerance']:g}",
                "agrees" if check["passed"] else "diverges",
            ]
            for check in report["graphs"]
        ),
    )
    say(report["verdict"])
    if report["encoder_on_cpu"]:
        say(ENCODER_ON_CPU)
    if not report["engines_tested"]:
        say("The TensorRT engines were not run: this result holds for the CPU only.")


def _print_gpu_check(report: dict[str, Any], out: Path) -> None:
    for name, part in report["parts"].items():
        say(f"{name}: {part['status']}. {part['summary']}")
    say(f"Wrote {out}. Attach it to a bug report.")
    if report["outcome"] != "failed":
        say(report["verdict"])
