"""The program that ends the Jetson walkthrough, with a camera that shows a rendered take."""

import sys
import time
from types import SimpleNamespace

from tests.manual import ROOT, programs
from tests.robot.blocks import STEPS, stretches


def test_it_follows_a_job_that_nobody_tells_it_about(blocks_bundle, tmp_path, monkeypatch, capsys):
    take, clock, names = iter([shot for part in stretches() for shot in part]), [0.0], {}

    def read():
        names["session"].camera.flush()  # a real camera leaves the encoder this time
        frame, clock[0] = next(take, (None, clock[0]))
        return (False, None) if frame is None else (True, frame[..., ::-1])

    opencv = SimpleNamespace(VideoCapture=lambda _: SimpleNamespace(read=read))
    monkeypatch.setitem(sys.modules, "cv2", opencv)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.chdir(tmp_path)
    (program,) = programs(ROOT / "docs/jetson.md")
    exec(program.replace('"kitchen.bundle"', repr(str(blocks_bundle.root))), names)
    assert f"Done: {STEPS[:1]} Next: {STEPS[1]}" in capsys.readouterr().out
