"""Sessions that follow: from a camera or from rows, in Python and over HTTP, and in a journal."""

import csv
import dataclasses
import shutil
import sqlite3
import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from mtid.data.journals import convert_journal
from mtid.labels.reader import Options
from mtid_bench.journal.replay import replay
from mtid_runtime import Follower, Planner, Session
from mtid_runtime.bundle import write_manifest
from mtid_runtime.errors import BundleError, CameraError, InputError
from mtid_runtime.robot.journal.format import FILE
from mtid_runtime.robot.journal.snapshots import pack
from tests.manual import ROOT
from tests.robot.blocks import STEPS, TASK, stretches
from tests.robot.serving import film, refused, serving
from tests.videos import LEAD_IN, STEP_SECONDS, noisy, plain

IN_SECOND_STEP = LEAD_IN + 2 * STEP_SECONDS - 1


@pytest.fixture(scope="module")
def rows(planner):
    seen = []
    with planner.vision.rolling_buffer(background=True, max_age=None) as buffer:
        buffer.on_second = lambda row, _: seen.append(row)
        for frame, seconds in (pair for stretch in stretches() for pair in stretch):
            buffer.add(frame, seconds)
        buffer.flush()
    return np.array(seen)


@pytest.fixture(scope="module")
def sightless(blocks_bundle, tmp_path_factory):
    """The same model, as if it had been trained on the user's own features."""
    root = shutil.copytree(blocks_bundle.root, tmp_path_factory.mktemp("own") / "own.bundle")
    graphs = {"guide": blocks_bundle.manifest.graphs["guide"]}
    write_manifest(root, dataclasses.replace(blocks_bundle.manifest, encoder=None, graphs=graphs))
    with Planner.load(root, "onnxruntime", threads=1) as loaded:
        yield loaded


def give(session, rows, first=0):
    for second, row in enumerate(rows, first):
        session.add_row(row, second)


def test_the_camera_feeds_the_follower_on_its_own_thread(planner, rows, monkeypatch):
    alone, threads, add = planner.follower(TASK), set(), Follower.add
    for row in rows:
        alone.add(row)
    monkeypatch.setattr(Follower, "add", lambda *a: threads.add(threading.get_ident()) or add(*a))
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    with Session(planner, follow=True) as session:
        session.reset(task=TASK)
        for frame, seconds in (pair for stretch in stretches() for pair in stretch):
            session.add_frame(frame, seconds)
        assert session.route() == alone.route() and session.belief == alone.belief
        assert session.belief.done[:2] == STEPS[:2] and session.progress.done == ()
        assert threads and threading.get_ident() not in threads
        monkeypatch.setattr(time, "monotonic", lambda: 2.1)
        with pytest.raises(CameraError, match="stale"):
            session.route()
        session.reset(follow=False)
        assert session.belief is None


def test_told_facts_reach_the_follower(sightless, rows):
    with Session(sightless, follow=True, max_age=None) as session:
        with pytest.raises(CameraError, match="rows"):
            session.route()
        session.reset(task=TASK)
        give(session, rows[:LEAD_IN])
        session.mark_done(STEPS[0])
        session.begin(STEPS[1])
        assert (session.belief.done, session.belief.current) == (STEPS[:1], STEPS[1])
        followed, seen = session.route(), session.route(rows[1:4])
        assert followed.steps == seen.steps == STEPS[1:]
        assert seen.next_confidence <= followed.next_confidence
        session.avoid(STEPS[1])
        assert session.belief.current != STEPS[1] and session.route().blocked == STEPS[1:]
        session.update(avoid=[])
        for withdraw in (partial(session.begin, None), partial(session.update, skip=STEPS[2:])):
            session.begin(STEPS[2])
            assert session.belief.current == STEPS[2]
            withdraw()
            assert session.belief.current != STEPS[2] and session.belief.done == STEPS[:1]
        session.update(done=STEPS[:2])
        assert session.belief.done == STEPS[:2]
        session.reset(task=TASK, done=None)
        session.mark_done(STEPS[0])
        assert STEPS[0] in session.belief.done


@pytest.mark.filterwarnings("ignore::mtid_runtime.MtidWarning")
def test_a_run_that_begins_with_the_lens_covered_has_no_confidence(planner, tmp_path):
    """Its follower has not seen a second yet, and would answer from the history alone."""
    with Session(planner, follow=True, max_age=None, journal=tmp_path) as session:
        for number in range(9):
            session.add_frame(noisy(plain(0)), number / 2)
        for done in ([], STEPS):
            session.reset(task=TASK, done=done)
            route = session.route()
            assert (route.familiar, route.finished, route.next_confidence) == (False, False, 0)
    report = replay(tmp_path, planner)
    assert (report.answers, report.different) == (2, 0)


def test_a_scene_of_ones_own_does_not_finish_a_job_that_the_follower_doubts(sightless, rows):
    with Session(sightless, follow=True, max_age=None) as session:
        session.reset(task=TASK, done=STEPS)
        assert session.route(rows[-3:]).finished
        give(session, np.zeros_like(rows[:1]))
        assert not session.route(rows[-3:]).finished


def test_replies_have_the_belief(planner, sightless, rows):
    with serving(planner) as client:
        begun = client.put("/session", json={"task": TASK, "follow": True}).json()
        assert begun["follow"] and not begun["live"] and begun["belief"]["done"] == []
        assert refused(client.post("/session/route"), 409)
        for stretch in stretches()[:3]:
            film(client, stretch)
        route = client.post("/session/route").json()
        assert route["steps"] == STEPS[1:] and route["belief"]["current"] == STEPS[1]
        told = client.post("/session/done", json={"step": STEPS[1]}).json()
        assert (told["done"], told["belief"]["done"]) == (STEPS[1:2], STEPS[:2])
    with serving(sightless) as client:
        client.put("/session", json={"task": TASK, "follow": True})
        for second, row in enumerate(rows[:IN_SECOND_STEP].tolist()):
            client.post("/session/row", json={"row": row, "timestamp": second})
        assert client.post("/session/route").json()["steps"] == STEPS[1:]
        for step in (STEPS[2], None):
            told = client.post("/session/begin", json={"step": step}).json()
            assert told["live"] and told["belief"]["current"] == step


def test_a_follower_comes_back_and_its_run_replays_and_converts(
    sightless, rows, tmp_path, monkeypatch
):
    journal, alone = tmp_path / "journal", sightless.follower(TASK)
    for row in rows[:IN_SECOND_STEP]:
        alone.add(row)
    alone.mark_done(STEPS[1])
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    with Session(sightless, journal=journal, max_age=None) as session:
        session.reset(task=TASK, follow=True)
        give(session, rows[:IN_SECOND_STEP])
        session.route()
        session.mark_done(STEPS[1])
        assert session.belief == alone.belief
    monkeypatch.setattr(time, "time", lambda: 1002.0)
    with Session(sightless, journal=journal, max_age=None) as session:
        assert session.belief == alone.wait(2)
        give(session, rows[IN_SECOND_STEP + 2 :], IN_SECOND_STEP + 2)
        session.route()
    report = replay(journal, sightless)
    assert (report.answers, report.different) == (2, 0)
    convert_journal(journal, tmp_path / "data", Options())
    table = csv.DictReader((tmp_path / "data/steps.csv").read_text("utf-8-sig").splitlines())
    labels = [(row["step"], row["labelled_by"]) for row in table]
    assert labels == list(zip(STEPS, ["model", "", "model"], strict=True))


@pytest.mark.parametrize(
    ("script", "values", "replayed"),
    [
        ("SELECT 1", [], False),
        ("DELETE FROM events WHERE kind = 'row' AND second < 5", [], False),  # as at the limit
        ("DROP TABLE snapshots", [], True),
        ("UPDATE snapshots SET state = substr(state, 1, 500)", [], True),
        ("UPDATE snapshots SET state = ?", [pack({"of": "another release"})], True),
    ],
    ids=["whole", "trimmed", "none", "damaged", "foreign"],
)
def test_a_restart_goes_on_from_a_snapshot_or_else_from_every_row(
    sightless, rows, tmp_path, monkeypatch, script, values, replayed
):
    monkeypatch.setattr("mtid_runtime.robot.session.SNAPSHOT_EVERY", 3)
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    alone, added, add = sightless.follower(TASK), [], Follower.add
    with Session(sightless, follow=True, journal=tmp_path) as session:
        session.update(task=TASK, goal=STEPS[2], skip=["lay red"])
        for second, row in enumerate(rows[:IN_SECOND_STEP]):
            session.add_row(row, second)
            alone.add(row)
            if second == LEAD_IN + STEP_SECONDS - 1:
                session.mark_done(STEPS[0], id="first")
                alone.mark_done(STEPS[0])
        before = vars(session.progress)
    with closing(sqlite3.connect(tmp_path / FILE)) as database, database:
        database.execute(script, values)

    monkeypatch.setattr(Follower, "add", lambda *a: added.append(a) or add(*a))
    with Session(sightless, journal=tmp_path) as session:
        assert len(added) == IN_SECOND_STEP if replayed else len(added) <= 3
        session.mark_done(STEPS[0], id="first")
        assert vars(session.progress) == before and session.belief == alone.wait(1)
        for second, row in enumerate(rows[IN_SECOND_STEP:], IN_SECOND_STEP):
            session.add_row(row, second)
            assert session.belief == alone.add(row)
        assert session.route() == alone.route(STEPS[2], skip=["lay red"])


def test_an_older_bundle_cannot_follow_and_one_that_looks_ahead_takes_no_rows():
    stored = ROOT / "tests/stored/format-2/model.bundle"
    with Planner.load(stored, "onnxruntime") as planner, Session(planner) as session:
        with pytest.raises(BundleError, match="mtid guide"):
            session.reset(follow=True)
        with pytest.raises(InputError, match="--window before"):
            session.add_row([0.0], 0)
