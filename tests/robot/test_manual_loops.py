"""The manual's loops, as they are printed, with a robot that stacks blocks."""

import re

import numpy as np
import pytest
from PIL import Image

from tests.manual import ROOT, programs
from tests.robot.blocks import STEPS, TASK, stretches


class Robot:
    """Its camera shows each step as it is carried out."""

    def __init__(self, fails=None, bgr=False):
        self.done, self.deliver = [], lambda frame, seconds: None
        self.fails, self.bgr = fails, bgr

    def on_frame(self, deliver):
        self.deliver = deliver
        self.show()

    def show(self):
        for frame, seconds in stretches()[len(self.done)]:
            self.deliver(frame[..., ::-1] if self.bgr else frame, seconds)

    def carry_out(self, step):
        if step == self.fails:
            self.fails = None  # so a loop that tried again would be found out
            return False
        self.done.append(step)
        self.show()
        return True

    def pause(self, reason):
        raise AssertionError(reason)


@pytest.fixture(autouse=True)
def never_stale(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 0.0)


def run(program, bundle, **names):
    program = re.sub(r'"\w+\.bundle"', lambda _: repr(str(bundle.root)), program)
    # Both tasks begin with an empty table, so the loop must be told which one is meant.
    program = program.replace("route(look(),", f"route(look(), task={TASK!r},")
    exec(program.replace('"serve"', repr(STEPS[-1])), names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/routes.md", "docs/robot.md"])
@pytest.mark.parametrize("failing", [None, 1])
def test_the_loop_carries_out_the_task_or_stops_where_it_is_blocked(
    page, failing, blocks_bundle, planner
):
    robot = Robot(failing and STEPS[failing], bgr=page == "docs/robot.md")

    def look():
        return planner.vision.frames(*zip(*stretches()[len(robot.done)], strict=True))

    loop = next(program for program in programs(ROOT / page) if "carry_out(" in program)
    names = run(
        loop, blocks_bundle, robot=robot, camera=robot, look=look, carry_out=robot.carry_out
    )
    assert robot.done == STEPS[:failing] and names["route"].finished == (failing is None)
    assert set(names["route"].blocked) == set(STEPS[len(robot.done) :])


def test_the_follower_names_each_step_of_a_recording(blocks_bundle, capsys):
    seconds = np.load(min((blocks_bundle.root.parent / "data/features").glob("stack*.npy")))
    (example,) = programs(ROOT / "docs/following.md")
    run(example.replace('"Make tea"', repr(TASK)), blocks_bundle, seconds=seconds)
    printed = capsys.readouterr().out.splitlines()
    assert printed[0] == f"[] None {STEPS}"
    assert f"{STEPS[:2]} {STEPS[2]} {STEPS[2:]}" in printed


def test_the_rolling_buffer_gives_a_plan(blocks_bundle, planner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(stretches()[-1][-1][0]).save("done.jpg")
    (example,) = programs(ROOT / "docs/camera.md")
    names = run(example, blocks_bundle, planner=planner, camera=Robot(bgr=True))
    assert names["plan"].steps == STEPS
