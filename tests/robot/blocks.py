"""A take of the rendered procedure that training has not seen, and commands as processes."""

import io
import subprocess
import sys
from contextlib import contextmanager
from functools import cache

from PIL import Image

from tests.videos import FPS, LEAD_IN, STEP_SECONDS, noisy, performance

ORDER = ("red", "green", "blue")
TASK, STEPS = "Build a tower", [f"stack {colour}" for colour in ORDER]


@cache
def stretches():
    """The lead-in and then each step, as lists of (frame, seconds)."""
    frames = map(noisy, performance("stack", ORDER, 1000))
    take = [(frame, 100 + n / FPS) for n, frame in enumerate(frames)]
    ends = [FPS * (LEAD_IN + STEP_SECONDS * done) for done in range(len(ORDER) + 1)]
    return [take[first:end] for first, end in zip([0, *ends], ends, strict=False)]


def picture_file(frame, kind="PNG"):
    quick = {"compress_level": 0} if kind == "PNG" else {}  # noise is slow to compress
    Image.fromarray(frame).save(content := io.BytesIO(), kind, **quick)
    return content.getvalue()


@contextmanager
def running(command, *arguments):
    """`mtid-serve` or `mtid-ros`, in a process that cannot import PyTorch."""
    script = f"import sys; sys.modules['torch'] = None; import mtid.launch; mtid.launch.{command}()"
    words = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
