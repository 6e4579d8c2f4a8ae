"""Fill `report.html` with an evaluation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from mtid import pages
from mtid.evaluation import presentation, replay_tables
from mtid.evaluation.evaluate import Evaluation
from mtid.evaluation.metrics import ConfidenceBin, ReliabilityBin
from mtid.evaluation.predictions import Predictions
from mtid.evaluation.report import breakdown, graph
from mtid.evaluation.report.breakdown import TaskErrors, VideoErrors
from mtid.evaluation.report.order import LEAST_SHARE, Order, task_order
from mtid.evaluation.stream import Followed
from mtid.plots import clock
from mtid.tasks.listing import ListedTask, list_task
from mtid_runtime.errors import InputError

_COMMAND = "mtid eval"


@dataclass(frozen=True)
class TaskSection:
    """`numbers` labels the steps of its order from 1, then the others that its timelines show."""

    errors: TaskErrors
    order: Order
    videos: list[VideoErrors]
    numbers: dict[int, int]
    graphs: dict[str, ListedTask]  # by caption


@dataclass(frozen=True)
class FollowingSection:
    """`numbers` labels the `own` steps of these videos from 1, then others that were believed."""

    task: str
    videos: list[Followed]
    numbers: dict[str, int]
    own: int


def check_report_output(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report {path}: the name must end in .html.")
    pages.check_page_output(path, _COMMAND)


def write_report(evaluation: Evaluation, path: Path) -> None:
    check_report_output(path)
    predictions = evaluation.predictions
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=pages.text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["clock"] = clock
    environment.globals |= {"graph": graph, "table": pages.table}
    body = environment.get_template("report.html").render(
        evaluation=evaluation,
        words=presentation,
        replays=replay_tables.replay_blocks(evaluation),
        threshold_table=replay_tables.threshold_table,
        data=predictions.dataset.catalog.root,
        problem=predictions.problem,
        lanes=list(breakdown.lanes(predictions)),
        sections=_task_sections(predictions),
        steps=breakdown.by_step(predictions),
        confusions=breakdown.confusions(predictions),
        confidence_plot=_confidence_plot,
        following=_following_sections(evaluation),
        least_share=LEAST_SHARE,
    )
    style = (files(__package__) / "report.css").read_text("utf-8")
    pages.write_page(path, _COMMAND, "MTID evaluation", [Markup(body)], style)


def _task_sections(predictions: Predictions) -> list[TaskSection]:
    videos = defaultdict(list)
    for video in breakdown.by_video(predictions):
        videos[video.task].append(video)
    sequences, sections = _training_sequences(predictions), []
    for errors in breakdown.by_task(predictions):
        order = task_order(sequences[errors.task])
        own = sorted(videos[errors.task], key=lambda video: video.sr)
        shown = [s for video in own for m in video.moments for s in (m.step, *m.planned)]
        steps = dict.fromkeys(order.rows[1:-1] + shown)
        numbers = {step: number for number, step in enumerate(steps, 1)}
        sections.append(TaskSection(errors, order, own, numbers, _graphs(predictions, errors.task)))
    return sections


def _graphs(predictions: Predictions, task: int) -> dict[str, ListedTask]:
    if (knowledge := predictions.knowledge) is None:
        return {}
    own = list_task(knowledge, task, knowledge.graphs[task])
    judge = list_task(knowledge, task, predictions.judges.get(task, knowledge.graphs[task]))
    graphs = {f"The guide's task graph, as it was {'given' if own.given else 'learnt'}": own}
    return graphs if judge.steps == own.steps else graphs | {"The task graph of --tasks": judge}


def _training_sequences(predictions: Predictions) -> Sequence[Sequence[Sequence[int]]]:
    """Each task's videos as step ids: those that the guide learned, else the training split."""
    if predictions.knowledge is not None:
        return predictions.knowledge.sequences
    sequences: list[list[list[int]]] = [[] for _ in predictions.problem.tasks]
    for video in predictions.dataset.read_videos("train"):
        sequences[video.task].append([step.id for step in video.steps])
    return sequences


def _following_sections(evaluation: Evaluation) -> list[FollowingSection]:
    by_task = defaultdict(list)
    for video in sorted(evaluation.followed, key=lambda video: video.current or 0):
        by_task[video.task].append(video)
    sections = []
    for task, videos in by_task.items():
        true = [span for video in videos for span in video.true]
        own = [span.step for span in sorted(true, key=lambda span: span.start)]
        others = [span.step for video in videos for span in (*video.no_task, *video.task_given)]
        numbers = {step: number for number, step in enumerate(dict.fromkeys(own + others), 1)}
        sections.append(FollowingSection(task, videos, numbers, len(set(own))))
    return sections


def _confidence_plot(bins: Sequence[ConfidenceBin | ReliabilityBin], label: str) -> Markup:
    _, _, counts, x, y = zip(*map(astuple, bins), strict=True)
    with pages.plot_style():
        figure = Figure(figsize=(3.8, 3.6), layout="constrained")
        axes = figure.subplots()
        axes.plot([0, 100], [0, 100], "--", color=pages.GREY, linewidth=1)
        axes.scatter(x, y, [10 + 240 * n / max(counts) for n in counts], pages.BLUE, clip_on=False)
        axes.set(xlabel="Confidence (%)", ylabel=f"{label} (%)", xlim=(0, 100), ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        return pages.svg(figure)
