"""An evaluation as tables and as a plot. The terminal and the HTML report share their words."""

from pathlib import Path

from mtid.evaluation.evaluate import Evaluation, Result
from mtid.plots import PlotFile
from mtid_runtime.core.text import printable

Table = tuple[list[str], list[list[str]]]

SCORE_NOTE = "Percent, with 95% bootstrap intervals over videos. mIoU is the set IoU of each plan."
ERROR_PLOT = PlotFile("MTID error-by-position plot")


def summary(evaluation: Evaluation) -> str:
    return (
        f"{evaluation.windows} test windows from {evaluation.videos} videos ({evaluation.split})."
    )


def score_table(evaluation: Evaluation) -> Table:
    columns = ["Planner", "SR", "mAcc", "mIoU", "Task accuracy"]
    return columns, [_score_row(result) for result in evaluation.results()]


def confidence_note(evaluation: Evaluation) -> str | None:
    if evaluation.calibration is None or evaluation.guide is None:
        return None
    return (
        f"The guide's mean confidence is {evaluation.calibration.confidence:.1f}%, and "
        f"{evaluation.guide.sr:.1f}% of its routes are right. Of the quarter that it is surest "
        f"of, {evaluation.calibration.surest_quarter_sr:.1f}% are."
    )


def plot_errors(evaluation: Evaluation, path: Path) -> None:
    """Draw the error rate at each position of the plan (Skip-Plan's Figure S1)."""
    results = evaluation.results()
    positions = range(1, len(evaluation.model.error_by_position) + 1)
    with ERROR_PLOT.drawing(path, (6, 4)) as figure:
        axes = figure.subplots()
        lines = [axes.plot(positions, r.error_by_position, marker="o")[0] for r in results]
        axes.set(xlabel="Position in the plan", ylabel="Error rate (%)", ylim=(0, 100))
        axes.set_xticks(positions)
        axes.grid(alpha=0.3)
        axes.legend(lines, [printable(result.name) for result in results])


def _score_row(result: Result) -> list[str]:
    cells = [
        f"{getattr(result, key):.1f} [{low:.1f}, {high:.1f}]"
        for key, (low, high) in result.intervals.items()
    ]
    return [
        result.name,
        *cells,
        "" if result.task_accuracy is None else f"{result.task_accuracy:.1f}",
    ]
