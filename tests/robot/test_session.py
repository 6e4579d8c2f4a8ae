import time
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from mtid_runtime import Planner, Session
from mtid_runtime.errors import CameraError, InputError, NoRunError
from tests.robot.blocks import STEPS, TASK, stretches


def show(session, stretch):
    for frame, seconds in stretch:
        session.add_frame(frame, seconds)


def test_a_session_follows_a_task_to_its_end(planner):
    with Session(planner, max_age=None) as session:
        session.update(task=TASK)
        for number, stretch in enumerate(stretches()):
            show(session, stretch)
            route = session.route()
            assert (route.steps, route.finished) == (STEPS[number:], number == 3)
            assert route == planner.route(
                session.camera.observation(), done=STEPS[:number], task=TASK
            )
            if not route.finished:
                session.mark_done(route.steps[0])
        session.reset(goal=STEPS[1], task=TASK)
        show(session, stretches()[0])  # the clock goes back, as when a recording loops
        assert session.route().steps == STEPS[:2]
        session.avoid(STEPS[0])
        assert STEPS[0] not in session.route().steps


def test_the_camera_gives_the_rows_that_training_saw(planner, blocks_bundle):
    video = min((blocks_bundle.root.parent / "videos").iterdir())
    rows = np.load(blocks_bundle.root.parent / f"data/features/{video.stem}.npy")
    with Session(planner, max_age=None) as session, av.open(str(video)) as opened:
        for frame in opened.decode(video=0):
            session.add_frame(frame.to_ndarray(format="rgb24"), frame.time)
            if frame.time >= 3 and frame.time % 1 == 0:
                expected = rows[int(frame.time) - 3 : int(frame.time)]
                np.testing.assert_allclose(session.camera.observation(), expected, atol=1e-5)
        assert session.camera.ready


def test_a_refused_change_changes_nothing(planner):
    with Session(planner) as session:
        session.mark_done(STEPS[0])
        before = session.progress
        for wrong, words in [
            ({"goal": "stack rde"}, "stack red"),
            ({"goal": [1.0]}, "24 values"),
            ({"task": "Dance"}, "Unknown task"),
            ({"done": STEPS[0]}, "must be a list"),
            ({"done": set(STEPS)}, "in order"),
            ({"done": STEPS * 4000}, "10,000"),
        ]:
            for change in (session.update, session.reset):
                with pytest.raises(InputError, match=words):
                    change(avoid=STEPS, **wrong)
        assert session.progress is before
        session.update(done=None)
        with pytest.raises(InputError, match="history is unknown"):
            session.mark_done(STEPS[0])


def test_a_run_keeps_its_own_goal_and_takes_only_what_lasts(planner):
    with Session(planner) as session:
        session.update(goal=(goal := np.ones(24, np.float32)), avoid=[f" {STEPS[0]}", STEPS[0]])
        goal[:] = 0
        assert session.progress.goal.all() and session.progress.avoid == (STEPS[0],)
        for name in ("length", "gaol"):
            with pytest.raises(TypeError, match=name):
                session.update(**{name: 3})


def test_a_repeated_id_changes_nothing(planner):
    with Session(planner) as session, ThreadPoolExecutor(4) as pool:
        session.reset(task=TASK, id="job")
        list(pool.map(session.mark_done, [STEPS[0]] * 8, [1, "1"] * 4))
        session.mark_done(STEPS[0], id=2)
        session.avoid(STEPS[1], id=3)
        session.skip(STEPS[1], id=4)
        before = session.progress
        assert (before.done, before.avoid, before.skip) == ((STEPS[0],) * 2, (), (STEPS[1],))
        session.avoid(STEPS[1], id=3)
        session.reset(task=TASK, done=[], id="job")
        for other in (lambda: session.mark_done(STEPS[2], id=1), lambda: session.reset(id="job")):
            with pytest.raises(InputError, match=r"needs a.* id"):
                other()
        assert session.progress is before
        session.reset(id="next job")
        session.mark_done(STEPS[2], id=1)
        assert session.progress.done == (STEPS[2],)


def test_an_ended_run_gives_no_route(planner):
    with Session(planner) as session:
        session.end()
        for use in (session.route, lambda: session.mark_done(STEPS[0])):
            with pytest.raises(NoRunError, match="reset"):
                use()
        session.reset()
        assert session.running


def test_rows_stand_in_for_a_camera(planner, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    rows = planner.vision.frames(*zip(*stretches()[0], strict=True))
    with Session(planner) as session:
        for second in (0, 1, 1, 0):  # the last two are retries
            session.add_row(rows[second], 50 + second)
        with pytest.raises(CameraError, match="cover 2 s"):
            session.route()
        for wrong, words in [((rows[2], 51.1), "whole second"), ((rows, 52), "8 values")]:
            with pytest.raises(InputError, match=words):
                session.add_row(*wrong)
        session.add_row(rows[2], 52.2)
        assert session.route() == planner.route(rows, done=[])
        clock[0] = 3.1
        with pytest.raises(CameraError, match="stale"):
            session.route()
        session.add_row(rows[2], 56)
        with pytest.raises(CameraError, match="cover 1 s"):
            session.route()
        show(session, stretches()[0])
        with pytest.raises(InputError, match="frames or rows alone"):
            session.add_row(rows[2], 57)


def test_frames_from_opencv_give_the_same_scene(planner):
    with Session(planner, max_age=None) as rgb, Session(planner, max_age=None) as bgr:
        for frame, seconds in stretches()[1]:
            rgb.add_frame(frame, seconds)
            bgr.add_frame(frame[..., ::-1], seconds, channels="bgr")
        np.testing.assert_allclose(rgb.camera.observation(), bgr.camera.observation(), atol=1e-6)


def test_no_step_is_lost_between_threads(planner):
    with Session(planner) as session, ThreadPoolExecutor(4) as pool:
        list(pool.map(session.mark_done, STEPS * 40))
        assert sorted(session.progress.done) == sorted(STEPS * 40)


def test_a_scene_that_is_stale_or_goes_stale_gives_no_answer(planner, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with Session(planner) as session:
        show(session, stretches()[0])
        clock[0] = 1.9
        assert session.route().steps
        with pytest.raises(CameraError, match="went stale"):
            session.from_camera(lambda scene: clock.insert(0, 2.1))
        with pytest.raises(CameraError, match="camera is stale"):
            session.route()


def test_without_an_encoder_there_is_no_camera(bundle):
    with Planner.load(bundle.root, "onnxruntime") as planner, Session(planner) as session:
        for use in (session.route, lambda: show(session, stretches()[0])):
            with pytest.raises(InputError, match="no encoder"):
                use()


def test_what_is_not_yet_an_observation_is_told_how_to_become_one(planner):
    frame = stretches()[0][0][0]
    for start in (frame, "now.jpg"):
        with pytest.raises(InputError, match=r"planner\.vision\.picture"):
            planner.route(start)
    with pytest.raises(InputError, match="only `route` takes"):
        planner.plan(planner.vision.picture(frame), STEPS[0])
