"""The replays of videos in words and tables, which the terminal and the report share."""

from collections.abc import Mapping
from typing import Protocol

from mtid.config import WindowSetting
from mtid.evaluation.closed_loop import THRESHOLDS, ClosedLoop, LoopScores
from mtid.evaluation.evaluate import Evaluation
from mtid.evaluation.presentation import Table
from mtid.evaluation.tally import GATE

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


class _Figures(Protocol):
    @property
    def intervals(self) -> Mapping[str, list[float]]: ...


def replay_blocks(evaluation: Evaluation) -> dict[str, list[Block]]:
    """For each replay that was asked for, by its key in the JSON."""
    blocks = {}
    if evaluation.closed_loop is not None:
        blocks["closed_loop"] = _loop_blocks(evaluation.closed_loop, evaluation.window)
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
