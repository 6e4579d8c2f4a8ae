"""`mtid eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mtid.cli.options import AllowTrainedFlag, Data, Device, Settings, settings_from
from mtid_runtime.cli.command import JsonFlag
from mtid_runtime.cli.terminal import print_json, print_table, say

if TYPE_CHECKING:
    from mtid.evaluation.evaluate import Evaluation


def eval_command(
    ckpt: Annotated[Path, typer.Option(help="The checkpoint to score.")],
    data: Data,
    seed: Annotated[int, typer.Option(help="Seed of the noise.")] = 0,
    samples: Annotated[int, typer.Option(help="Plans per window; above 1, adds KL and more.")] = 1,
    ddim_steps: Annotated[int, typer.Option(help="Denoising steps.")] = 10,
    compare: Annotated[
        list[Path] | None, typer.Option(help="Score this checkpoint too; repeatable.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Plot errors by position (.png, .svg).")] = None,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write a row for each window.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a page that shows the errors.")
    ] = None,
    closed_loop: Annotated[
        bool, typer.Option("--closed-loop", help="Also replay each video through the guide.")
    ] = False,
    tasks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Judge the closed loop by this tasks.csv.")
    ] = None,
    stream: Annotated[
        bool, typer.Option("--stream", help="Also follow each video, second by second.")
    ] = False,
    allow_trained_videos: AllowTrainedFlag = False,
    assignments: Settings = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Score a checkpoint on the test split, beside its guide and the baselines."""
    from mtid.evaluation.evaluate import evaluate
    from mtid.evaluation.predictions import check_predictions_output, write_predictions
    from mtid.evaluation.presentation import ERROR_PLOT, plot_errors

    if plot is not None:
        ERROR_PLOT.check_output(plot)
    if predictions is not None:
        check_predictions_output(predictions)
    if report is not None:  # only this needs Matplotlib and Jinja loaded
        from mtid.evaluation.report.page import check_report_output, write_report

        check_report_output(report)
    evaluation = evaluate(
        ckpt,
        data,
        seed=seed,
        samples=samples,
        ddim_steps=ddim_steps,
        compare=compare or (),
        settings=settings_from(assignments),
        device=device,
        closed_loop=closed_loop,
        tasks=tasks,
        stream=stream,
        allow_trained_videos=allow_trained_videos,
    )
    if plot is not None:
        plot_errors(evaluation, plot)
    if predictions is not None:
        write_predictions(evaluation.predictions, predictions)
    if report is not None:
        write_report(evaluation, report)
    if as_json:
        print_json(evaluation.to_json())
    else:
        _print(evaluation)


def _print(evaluation: "Evaluation") -> None:
    from mtid.evaluation import presentation as words
    from mtid.evaluation.replay_tables import replay_blocks

    model, results = evaluation.model, evaluation.results()
    say(words.summary(evaluation))
    print_table(*words.score_table(evaluation))
    say(words.SCORE_NOTE)
    if note := words.confidence_note(evaluation):
        say(note)
    say("Error rate by position: " + ", ".join(f"{e:.1f}" for e in model.error_by_position))
    if len(model.sub_chains) > 1:
        print_table(
            ["Sub-chain", "From", "SR", "mAcc", "mIoU"],
            (
                [chain["positions"], chain["source"]]
                + [f"{chain[key]:.1f}" for key in ("sr", "macc", "miou")]
                for chain in model.sub_chains
            ),
        )
    rows = [
        [r.name, *(f"{v:.2f}" for v in r.uncertainty.values())] for r in results if r.uncertainty
    ]
    if rows:
        print_table(["Planner", "KL", "NLL", "ModePrec", "ModeRec"], rows)
    if len(rows) == 1:
        say(
            "For the Noise and Deterministic baselines, train with --set diffusion.process=noise "
            "or deterministic, and pass those checkpoints as --compare."
        )
    for blocks in replay_blocks(evaluation).values():
        say()
        for block in blocks:
            if isinstance(block, str):
                say(block)
            else:
                print_table(*block)
