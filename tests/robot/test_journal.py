"""The journal: what it keeps, what it brings back, and what becomes of it afterwards."""

import csv
import dataclasses
import json
import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pytest

from mtid.data.journals import convert_journal
from mtid.labels.reader import Options
from mtid_bench.journal.kills import kill_test
from mtid_bench.journal.replay import replay
from mtid_runtime import Journal, Planner, Session
from mtid_runtime.bundle import write_manifest
from mtid_runtime.errors import DataError, InputError, JournalError, NoRunError, OutputError
from mtid_runtime.robot.journal import reader
from mtid_runtime.robot.journal.format import FILE
from tests.manual import ROOT
from tests.robot.blocks import STEPS, TASK, running, stretches
from tests.robot.serving import NUMBERS, refused, serving
from tests.videos import LEAD_IN, STEP_SECONDS

pytestmark = pytest.mark.filterwarnings("ignore::mtid_runtime.MtidWarning")

ROW = NUMBERS[:8]
STORED = ROOT / "tests/stored"


def kinds(folder, run):
    return [event.kind for event in reader.events(folder, run)]


def carry_out_the_task(session):
    session.reset(task=TASK)
    for number, stretch in enumerate(stretches()):
        for frame, seconds in stretch:
            session.add_frame(frame, seconds)
        session.camera.flush()  # a real camera leaves the encoder this time
        if number:
            session.mark_done(STEPS[number - 1])
        session.route()


@pytest.fixture(scope="module")
def recorded(planner, tmp_path_factory):
    folder = tmp_path_factory.mktemp("journals") / "my robot's #1?"
    with Session(planner, max_age=None, journal=folder) as session:
        carry_out_the_task(session)
    return folder


@pytest.fixture(scope="module")
def other(blocks_bundle, tmp_path_factory):
    """A bundle of another checkpoint, in whose training the tower was built from the top."""
    root = shutil.copytree(blocks_bundle.root, tmp_path_factory.mktemp("other") / "other.bundle")
    manifest = blocks_bundle.manifest
    swapped = {STEPS[0]: STEPS[2], STEPS[2]: STEPS[0]}
    steps = tuple(swapped.get(step, step) for step in manifest.guide.steps)
    source = dataclasses.replace(manifest.source, checkpoint="other.pt", sha256="0" * 64)
    guide = dataclasses.replace(manifest.guide, steps=steps)
    write_manifest(root, dataclasses.replace(manifest, source=source, guide=guide))
    with Planner.load(root, "onnxruntime", threads=1) as loaded:
        loaded.root = root
        yield loaded


def test_a_run_comes_back_with_its_ids(planner, tmp_path):
    with Session(planner, journal=tmp_path) as session:
        assert not session.resumed
        session.reset(goal=NUMBERS, done=STEPS[:1], id="job")
        session.update(task=TASK)
        session.mark_done(STEPS[1], id=1)
        session.skip(STEPS[2])
        before = session.route(NUMBERS)
    with Session(planner, journal=tmp_path) as session:
        session.reset(goal=NUMBERS, done=STEPS[:1], id="job")
        session.mark_done(STEPS[1], id=1)
        assert session.resumed and session.progress.done == tuple(STEPS[:2])
        assert session.route(NUMBERS) == before
        session.end()
    with Session(planner, journal=tmp_path) as session:
        assert not session.resumed and session.progress.done == ()
    assert kinds(tmp_path, 2) == ["start", "update", "done", "skip", "answer", "answer"]


def test_the_seconds_of_a_restart_are_a_gap(planner, tmp_path, monkeypatch):
    for now in (1000.0, 1090.0):
        monkeypatch.setattr("time.time", lambda now=now: now)
        monkeypatch.setattr("time.monotonic", lambda: 0.0)
        with Session(planner, journal=tmp_path) as session:
            session.add_row(ROW, 1000)  # the second time, it is a retry
            session.add_row(ROW, now + 1)
    seen = [(event.kind, event.second) for event in reader.events(tmp_path, 1)]
    assert seen[1:] == [("row", 0), ("row", 1), ("gap", 2), ("row", 92)]


def test_twenty_kills_lose_no_acknowledged_change(blocks_bundle, planner, tmp_path):
    report = kill_test(blocks_bundle, tmp_path, 20, follow=True)
    assert (report["lost"], report["counted_twice"]) == (0, 0) and report["acknowledged"] >= 20
    replayed = replay(tmp_path, planner)
    assert replayed.answers and (replayed.different, replayed.not_compared) == (0, {})


def test_another_bundles_run_is_not_resumed(planner, other, tmp_path):
    with Session(planner, journal=tmp_path, name="arm") as session:
        session.mark_done(STEPS[0])
    with (
        Session(other, journal=tmp_path, name="arm") as session,
        pytest.raises(NoRunError, match="another bundle"),
    ):
        session.route(NUMBERS)
    with Session(planner, journal=tmp_path, name="arm") as session:  # the upgrade is taken back
        assert session.progress.done == (STEPS[0],)
    with Journal(tmp_path) as journal, serving(other, journal=journal) as client:
        reply = client.get("/session?session=arm")
        assert refused(reply, 409, "another bundle", "blocks.pt", "other.pt", "PUT /session")
        assert client.put("/session?session=arm").json()["done"] == []
    assert [run.ended is None for run in reader.runs(tmp_path)] == [False, True]


def test_the_oldest_finished_runs_go_first_and_no_open_change_ever(planner, tmp_path):
    goal, names = np.float32(NUMBERS), ("open", "busy")
    with Journal(tmp_path, max_mb=1) as journal:
        lasting, busy = (Session(planner, journal=journal, name=name) for name in names)
        with lasting, busy:
            lasting.mark_done(STEPS[0])
            lasting.add_row(ROW, 0)
            for run in range(5):
                busy.reset(goal=goal)
                for second in range(2000):
                    busy.add_row(ROW, second)
                journal.flush()
                assert journal.size <= 1e6, run
            left = [run.id for run in reader.runs(tmp_path)]
            assert left == [1, *range(left[1], 8)] and left[1] > 3
            assert kinds(tmp_path, 1) == ["start", "done", "row"]
            for second in range(2000, 9000):
                busy.add_row(ROW, second)
        assert journal.size <= 1e6 and [run.id for run in reader.runs(tmp_path)] == [1, 7]
        assert kinds(tmp_path, 1) == ["start", "done"]
        with Session(planner, journal=journal, name="busy") as busy:
            assert busy.resumed and (busy.progress.goal == goal).all()
            with pytest.raises(JournalError, match="limit of 1 MB"):
                for _ in range(20):
                    busy.update(done=STEPS * 3000)
            busy.reset()


@contextmanager
def full_disk():
    """No file may grow, or be written to beyond its first bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_on_a_full_disk_changes_are_refused_and_routes_go_on(planner, tmp_path, monkeypatch):
    monkeypatch.setattr("mtid_runtime.core.progress.log.disabled", True)  # it may go to a file
    with Journal(tmp_path) as journal, serving(planner, journal=journal) as client:
        client.put("/session", json={"done": STEPS[:1]})
        change = {"step": STEPS[1], "id": 1}
        with full_disk():
            replies = [
                client.post("/session/done", json=change),
                client.put("/session"),
                client.delete("/session"),
            ]
            route = client.post("/session/route", json={"start": NUMBERS})
            journal.flush()
        assert all(refused(reply, 507, "Nothing was changed") for reply in replies)
        assert route.is_success and client.get("/session").json()["done"] == STEPS[:1]
        assert "mtid_journal_lost_events_total 1.0" in client.get("/metrics").text
        assert client.post("/session/done", json=change).json()["done"] == STEPS[:2]
        assert journal.problem is None
    assert kinds(tmp_path, 1) == ["start", "done"]


def test_one_writer_at_a_time(planner, blocks_bundle, tmp_path, cli):
    with Session(planner, journal=tmp_path) as session:
        second = cli("mtid-serve", blocks_bundle.root, "--port", 0, "--journal", tmp_path)
        assert second.refused(tmp_path, "in use")
        with pytest.raises(JournalError, match="already writes"):
            Session(planner, journal=session.journal)
        session.mark_done(STEPS[0])
        assert kinds(tmp_path, 1) == ["start", "done"]  # readers are welcome


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("PRAGMA user_version = 2", "Upgrade MTID"),
        ("PRAGMA application_id = 7", "not an MTID journal"),
        (None, "damaged"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(recorded, tmp_path, script, words):
    file = shutil.copy(recorded / FILE, tmp_path / FILE)
    if script is None:
        file.write_bytes(file.read_bytes()[:5000])
    else:
        with closing(sqlite3.connect(file)) as database:
            database.execute(script)
    content = file.read_bytes()
    for use in (Journal, reader.runs):
        with pytest.raises(JournalError, match=words):
            use(tmp_path)
    assert file.read_bytes() == content


def test_replay_needs_no_pytorch_and_finds_no_difference(recorded, blocks_bundle, capfd):
    flags = ("--bundle", blocks_bundle.root, "--backend", "onnxruntime", "--json")
    with running("bench", "replay", recorded, *flags) as process:
        assert process.wait(300) == 0, process.stderr.read()
    report = json.loads(capfd.readouterr().out)
    assert (report["answers"], report["different"], report["not_compared"]) == (4, 0, {})


def test_replay_shows_where_another_bundle_differs(recorded, other, cli, tmp_path):
    first = replay(recorded, other).differences[0]
    assert (first.recorded["steps"], first.replayed["steps"]) == (STEPS, STEPS[::-1])
    assert first.fields[:2] == ["next_step", "steps"]
    shown = cli("mtid-bench", "replay", recorded, "--bundle", other.root, "--show", 1).out
    assert " > ".join(STEPS[::-1]) in shown and "of 4 answers differ" in shown
    assert cli("mtid-bench", "replay", tmp_path, "--bundle", other.root).refused("not a journal")


def test_a_run_becomes_a_recording(recorded, planner, tmp_path, cli):
    out = tmp_path / "data"
    assert cli("mtid", "convert", recorded, "--out", out).status == 0
    rows = list(csv.DictReader((out / "steps.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["task"], row["step"]) for row in rows] == [(TASK, step) for step in STEPS]
    times = [[float(row["start"]), float(row["end"])] for row in rows]
    true = LEAD_IN + STEP_SECONDS * np.array([[0, 1], [1, 2], [2, 3]])
    np.testing.assert_allclose(times, true, atol=1)
    features = np.load(out / f"features/{rows[0]['video']}.npy")
    opening = [*stretches()[0], *stretches()[1]][: 3 * len(stretches()[0]) // LEAD_IN]
    expected = planner.vision.frames(*zip(*opening, strict=True))
    np.testing.assert_allclose(features[:3], expected, atol=1e-5)
    encoder = json.loads((out / "dataset.json").read_text())["encoder"]
    assert encoder["sha256"] == planner.manifest.encoder.sha256
    with pytest.raises(OutputError, match="left alone"):
        convert_journal(recorded, out, Options())
    with pytest.raises(InputError, match="--tier does not apply"):
        convert_journal(recorded, tmp_path / "new", Options(tier="steps"))


def test_a_stored_journal_opens_whole(tmp_path):
    folder = shutil.copytree(STORED / "journal-1", tmp_path / "journal")
    with Planner.load(STORED / "format-2/model.bundle", "onnxruntime", threads=1) as planner:
        steps = planner.router.knowledge.steps
        assert replay(folder, planner).answers == 4
        convert_journal(folder, tmp_path / "data", Options())
        with Session(planner, journal=folder, name="arm") as session:
            session.mark_done(steps[0], id=0)
            assert (session.progress.done, session.progress.skip) == (steps[:4], steps[4:5])
    labels = (tmp_path / "data/steps.csv").read_text("utf-8-sig").splitlines()
    assert [row[2] for row in csv.reader(labels[1:])] == list(steps[:4])


def test_a_journal_without_features_is_no_dataset(planner, tmp_path):
    with Session(planner, journal=tmp_path / "journal") as session:
        session.mark_done(STEPS[0])
    with pytest.raises(DataError, match="needs frames or rows"):
        convert_journal(tmp_path / "journal", tmp_path / "data", Options())
    assert not (tmp_path / "data").exists()
