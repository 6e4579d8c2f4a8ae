"""The replays of videos in words and tables, which the terminal and the report share."""

from collections.abc import Mapping
from typing import Protocol

from mtid.config import WindowSetting
from mtid.evaluation.closed_loop import THRESHOLDS, ClosedLoop, LoopScores
from mtid.evaluation.evaluate import Evaluation
from mtid.evaluation.presentation import Table
from mtid.evaluation.stream import WRONG_TASK_SECONDS, Comparison, Stream
from mtid.evaluation.tally import GATE
from mtid_runtime.core.observations import OBSERVATION_SECONDS

Block = str | Table

_LOOP_FIGURES = {
    "Next step recorded": "next_step",
    "Next step allowed": "next_allowed",
    "Completes the task": "completes",
    "Whole route recorded": "route_right",
    "Edit score": "edit_score",
    "Finished at the end": "finished_at_end",
    "Finished early": "finished_early",
}
_GATE_FIGURES = {"Acted on": "acted_on", "Of those, recorded": "recorded", "Allowed": "allowed"}
_STREAM_FIGURES = {
    "Current step": "current",
    "Next step": "next_step",
    "F1 of steps done": "done_f1",
    "Changes a minute": "changes",
    "Ends early": "early_end",
    "Notices the end": "end_noticed",
    "Seconds after it": "end_delay",
}


class _Figures(Protocol):
    @property
    def intervals(self) -> Mapping[str, list[float]]: ...


def replay_blocks(evaluation: Evaluation) -> dict[str, list[Block]]:
    """For each replay that was asked for, by its key in the JSON."""
    blocks = {}
    if evaluation.closed_loop is not None:
        blocks["closed_loop"] = _loop_blocks(evaluation.closed_loop, evaluation.window)
    if evaluation.stream is not None:
        blocks["stream"] = _stream_blocks(evaluation.stream)
    return blocks


def _loop_blocks(loop: ClosedLoop, window: WindowSetting) -> list[Block]:
    opening = (
        f"Closed loop: {loop.boundaries} step boundaries in {loop.videos} videos, with the true "
        "steps so far, no goal and no task."
    )
    if window != "before":
        opening += (
            f" The {window} window sees the next step begin, which a robot cannot; train with "
            "--window before to measure what it would get."
        )
    overall = [
        [title, _cell(loop.guide, key), _cell(loop.done_alone, key)]
        for title, key in _LOOP_FIGURES.items()
    ]
    main, gate = dict(list(_LOOP_FIGURES.items())[:3]), THRESHOLDS.index(GATE)
    by_task = [
        [name, str(part.videos), *(_cell(part.guide, key) for key in main.values())]
        for name, part in loop.tasks.items()
    ]
    gates = [
        [name, *(_cell(part.guide.thresholds[gate], key) for key in _GATE_FIGURES.values())]
        for name, part in loop.tasks.items()
    ]
    blocks: list[Block] = [
        opening,
        (["Route from", "Guide", "done alone"], overall),
        'Percent, with 95% intervals over videos. "done alone" has the history and no observation. '
        f"The judge is {_judge(loop)}, which allows {loop.recorded_allowed:.1f}% of the recorded "
        f"steps. The guide's mean confidence is {loop.guide.next_confidence:.1f} for the next step "
        f"and {loop.guide.route_confidence:.1f} for the whole route; {loop.familiar:.1f}% of the "
        "observations are familiar.",
        "A robot acts on an answer if the scene is familiar and next_confidence reaches its "
        "threshold:",
        threshold_table(loop.guide),
    ]
    if len(loop.tasks) > 1:
        blocks += [
            "The guide on each task. An interval from a few videos is too narrow.",
            (["Task", "Videos", *main], by_task),
            ([f"Task, at a threshold of {GATE}", *_GATE_FIGURES], gates),
        ]
    return blocks


def threshold_table(scores: LoopScores) -> Table:
    return ["Threshold", *_GATE_FIGURES], [
        [f"{one.threshold:.1f}", *(_cell(one, key) for key in _GATE_FIGURES.values())]
        for one in scores.thresholds
    ]


def _stream_blocks(stream: Stream) -> list[Block]:
    fit = f"With the right task, on_task is True for {_cell(stream.on_task, 'right_task')}"
    fit += " percent of the seconds."
    if stream.on_task.wrong_task is not None:
        fit += (
            f" With a wrong one, it turns False within {WRONG_TASK_SECONDS} seconds in "
            f"{_cell(stream.on_task, 'wrong_task')} percent of the tries."
        )
    sureness = [
        [name, *(f"{value:.1f}" for value in (one.confidence, one.right, one.error))]
        for name, one in (("current", stream.confidence), ("task", stream.task_confidence))
    ]
    return [
        f"Stream: {stream.seconds:,} seconds and {stream.boundaries} steps in {stream.videos} "
        f"videos, with nothing told of what is done. {stream.videos_past_end} of the videos go on "
        f"for {OBSERVATION_SECONDS} seconds after their last step; in others the end hardly shows.",
        _comparison_table("No task given", stream.no_task),
        _comparison_table("Task given", stream.task_given),
        'Percent, but for changes and seconds, with 95% intervals over videos. "Each second" has '
        'no memory, and "No camera" has only the order and the usual durations. With hindsight, '
        "as mtid follow has it, the current step is right for "
        f"{_cell(stream.no_task.hindsight, 'current')} percent of the labelled seconds, or "
        f"{_cell(stream.task_given.hindsight, 'current')} with the task given.",
        fit,
        (["Belief, with no task", "Mean confidence", "Right", "Calibration error"], sureness),
    ]


def _comparison_table(title: str, found: Comparison) -> Table:
    columns = {"Follower": found.follower, "Each second": found.each_second}
    columns["No camera"] = found.no_camera
    return [title, *columns], [
        [name, *(_cell(scores, key) for scores in columns.values())]
        for name, key in _STREAM_FIGURES.items()
    ]


def _judge(loop: ClosedLoop) -> str:
    if not loop.judged_by_file:
        return "the guide's own task graph"
    others = len(loop.tasks) - len(loop.judged_by_file)
    rest = f" (the guide's own for {others} of the {len(loop.tasks)} tasks)" if others else ""
    return f"the task graph of --tasks{rest}"


def _cell(figures: _Figures, key: str) -> str:
    if (value := getattr(figures, key)) is None:
        return ""
    bounds = figures.intervals.get(key)
    return f"{value:.1f}" + (f" [{bounds[0]:.1f}, {bounds[1]:.1f}]" if bounds else "")
