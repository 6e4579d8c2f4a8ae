"""The times of a run's steps, from the events of a journal."""

import pytest

from mtid.labels.runs import RunSteps
from mtid_runtime.robot.events import Event


def run(*script):
    """A number is that many rows; "~ab:c" believes a and b done and c under way, from a new row."""
    steps = RunSteps()

    def add(kind, **data):
        steps.add(Event(0, 0, 0.0, kind, data))

    for item in script:
        if isinstance(item, int):
            for _ in range(item):
                add("row")
        elif item[0] == "~":
            done, _, current = item[1:].partition(":")
            add("row")
            add("belief", task="t", done=list(done), current=current or None)
        elif item.startswith("route "):
            add("answer", route={"task": "t", "steps": [item[-1]]})
        elif item.startswith("history "):
            add("update", done=list(item.split()[1]))
        else:
            add(item.split()[0], step=item[-1])
    return steps


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ([5, "done a", 4, "done b"], ["a 0-5", "b 5-9"]),
        ([3, "route a", 5, "route a", "done a", 2, "begin b", 4, "done b"], ["a 3-8", "b 10-14"]),
        ([5, "route a", "done a"], ["a 0-5"]),
        (["begin a", 5, "avoid a", 4, "done b", "done c"], ["b 5-9", "c 9-9"]),
        ([5, "done a", 4, "done b", "history ac", 3, "done d"], ["a 0-5", "d 9-12"]),
        ([2, "~:a", 4, "~a:b", 4, "~ab:", 3], ["a? 2-7", "b? 7-12"]),
        # A flicker is bridged, and a step that was taken back is dropped.
        (["~:a", 4, "~a:c", 1, "~:a", 4, "~a:b", 4], ["a? 0-12", "b? 12-17"]),
        (["~:a", 4, "~a:b", 4, "~ab:a", 4, "~aba:"], ["a? 0-5", "b? 5-10", "a? 10-15"]),
        # A told step is never the model's, whether it was seen, missed or told of late.
        ([2, "~:a", 4, "done a", "~a:b", 4], ["a 2-7", "b? 7-12"]),
        (["~:a", 4, "~a:", 4, "done b", "~ab:"], ["a? 0-5", "b 5-10"]),
        (["~:a", 4, "~a:b", 4, "done a"], ["a 0-5", "b? 5-10"]),
        (["~:a", 4, "~a:b", 4, "~ab:a", 4, "done a"], ["a? 0-5", "b? 5-10", "a 10-15"]),
    ],
)
def test_spans(script, expected):
    spans = run(*script).spans()
    assert [f"{s.step}{'?' if s.believed else ''} {s.start}-{s.end}" for s in spans] == expected


def test_a_step_that_was_never_under_way_is_named():
    assert run("history a", "~a:b", 4, "~abc:", 2, "done d", "~abcd:e", 3).inferred() == ["c"]
