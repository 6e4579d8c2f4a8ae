"""`mtid tasks`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from mtid.tasks.listing import ListedTask, list_tasks, write_tasks
from mtid_runtime.bundle import read_manifest
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.cli.command import JsonFlag
from mtid_runtime.cli.terminal import print_json, print_table, say
from mtid_runtime.core.text import command_line
from mtid_runtime.errors import InputError


def tasks_command(
    model: Annotated[Path, typer.Argument(help="A checkpoint or a bundle.")],
    out: Annotated[
        Path | None, typer.Option(metavar="tasks.csv", help="Write the graphs, to be edited.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show each task's graph: the steps that it requires, and what each needs first."""
    tasks = list_tasks(_knowledge(model))
    if out is not None:
        write_tasks(tasks, out)
    if as_json:
        print_json({"tasks": [dataclasses.asdict(task) for task in tasks]})
        return
    for task in tasks:
        source = "given" if task.given else "learnt"
        say(f"{task.task}: {source}. Training videos: {task.videos}.")
        if task.steps:
            print_table(["Step", "Times", "Videos", "Needs", "Support"], _rows(task), left=(0, 3))
    say("Videos: how many have the step. Support: of those with both, how many do the need first.")
    if any(step.may_need for task in tasks for step in task.steps):
        say(
            "Perhaps: the videos leave it open. The step does not wait for that one, but is "
            "blocked if it fails. In a tasks.csv, add a row for each that is a real need."
        )
    if out is not None:
        checkpoint = "X.pt" if model.is_dir() else model
        give = ("mtid", "guide", "--ckpt", checkpoint, "--data", "DIR", "--tasks", out)
        say(f"Wrote {out}. Edit it, then: {command_line(*give, '--out', checkpoint)}")


def _knowledge(path: Path) -> Knowledge:
    if path.is_dir():
        knowledge = read_manifest(path).guide
    else:
        from mtid.checkpoint import load_model

        guide = load_model(path).guide
        knowledge = None if guide is None else guide.knowledge
    if knowledge is None:
        checkpoint = "X.pt" if path.is_dir() else path
        add = command_line("mtid", "guide", "--ckpt", checkpoint, "--data", "DIR", "--out", "Y.pt")
        raise InputError(f"{path} has no guide, and so no task graph. Add one with: {add}")
    return knowledge


def _rows(task: ListedTask) -> Iterator[list[object]]:
    for step in task.steps:
        own: list[object] = [step.step, step.times or "optional", step.videos_with_step]
        needs = [
            [f"{doubt}{need.step}", f"{need.videos_in_order} of {need.videos_with_both}"]
            for doubt, listed in (("", step.needs), ("perhaps: ", step.may_need))
            for need in listed
        ]
        for index, need in enumerate(needs or [["", ""]]):
            yield [*(["", "", ""] if index else own), *need]
