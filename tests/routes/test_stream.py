"""`mtid eval --stream`."""

import numpy as np
import pytest

from mtid.evaluation import stream
from mtid_runtime import Belief
from mtid_runtime.following.model import Segment
from tests.mtid.test_seeing_errors import Page


def test_the_streams_figures_on_a_worked_example():
    true = [Segment("a", 0.6, 3), Segment("b", 3.4, 6)]
    said = [(None, ""), (None, ""), ("a", ""), ("c", "a"), ("c", "ad"), ("b", "a")]
    said += [(None, "ab")] * 5
    beliefs = [Belief("t", current, list(done), 1, 1, True, True) for current, done in said]

    def figures(finished):
        tally = stream._judge(stream._Trace(beliefs, {0: "a", 3: "d"}, finished), true, 10)
        return {name: tally.mean(name) for _, name in tally.counts}

    assert figures([8, 9]) == pytest.approx(
        {"current": 40, "next_step": 50, "done_f1": 200 / 3, "changes": 24}
        | {"early_end": 0, "end_noticed": 100, "end_delay": 2}
    )
    assert [figures([3, 8])[key] for key in ("early_end", "end_noticed")] == [100, 0]
    assert [figures([4, 11])[key] for key in ("early_end", "end_noticed")] == [0, 0]


def test_the_stream_beside_its_baselines(cli, guide_file, kitchen, tmp_path):
    run = ("mtid", "eval", "--ckpt", guide_file, "--data", kitchen.catalog.root, "--stream")
    found = cli(*run, "--json", "--report", path := tmp_path / "r.html").json["stream"]
    assert (found["videos"], found["boundaries"]) == (9, 54)
    free, given = found["no_task"], found["task_given"]
    assert free["follower"]["current"] > 75 and free["hindsight"]["current"] > 85
    assert given["no_camera"]["done_f1"] > 70
    assert free["no_camera"]["current"] < given["no_camera"]["current"] < 75
    assert free["each_second"]["done_f1"] is None and given["follower"]["done_f1"] > 85
    assert found["on_task"]["right_task"] > 90
    assert sum(group["seconds"] for group in found["confidence"]["bins"]) == found["seconds"]
    page = Page(path)
    assert page.attributes.count(("class", "lanes")) == 9
    assert all(video.name in page.texts for video in kitchen.usable["test"])
    assert page.says(f"{given['follower']['next_step']:.1f} [")


def test_no_end_is_missed_by_asking_for_few_routes(guide, kitchen):
    video = next(kitchen.read_videos("test"))
    rest = [
        other.features[:3] for other in kitchen.read_videos("train") if other.task == video.task
    ]
    rows = np.concatenate([video.features, *rest])
    required, task = stream._required(guide.knowledge), guide.knowledge.tasks[video.task]
    few, every = (
        stream._trace(guide.follower(task), rows, asked, required)
        for asked in ((), range(len(rows) + 1))
    )
    assert few.finished == every.finished != [] and len(few.upcoming) < len(rows) / 2
