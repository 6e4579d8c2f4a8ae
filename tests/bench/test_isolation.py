"""What an isolated process guarantees, seen from a script without a `__main__` guard."""

import os
import select
import signal
import subprocess
import sys

import pytest

from mtid_bench.isolation import Isolated
from mtid_runtime.errors import BackendError

# `Loud` prints in the child as it is unpickled, as a contender's library might.
SCRIPT = """
import signal
from contextlib import closing, suppress
from mtid_bench.isolation import Isolated

class Loud:
    def __reduce__(self):
        return exec, ("print('noise', flush=True); import time; time.sleep(600)",)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
with suppress(KeyboardInterrupt), closing(Isolated(None)) as worker:
    print("report", flush=True)
    worker.call(print, Loud())
"""


@pytest.mark.parametrize("ending", ["Ctrl-C at start-up", "Ctrl-C", "killed"])
def test_a_worker_is_silent_and_ends_with_its_script(tmp_path, ending):
    (tmp_path / "plain.py").write_text(SCRIPT)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    script = subprocess.Popen(
        [sys.executable, tmp_path / "plain.py"], start_new_session=True, **pipes
    )
    assert script.stdout.readline() == "report\n"
    if ending != "Ctrl-C at start-up":
        assert select.select([script.stderr], [], [], 300)[0]
        assert script.stderr.readline() == "noise\n"
    if ending == "killed":
        script.kill()
    else:
        os.killpg(script.pid, signal.SIGINT)
    out, err = script.communicate(timeout=300)  # the worker holds standard error until it ends
    assert out == "" and "Traceback" not in err
    assert ending == "killed" or (script.returncode, err) == (0, "")


def test_closing_lets_a_library_clean_up():
    """torch.compile leaves a named semaphore, and Python warns of one whose owner was killed."""
    script = """
from contextlib import closing
from mtid_bench.isolation import Isolated

class Locking:
    def __reduce__(self):
        return exec, ("import multiprocessing as m; m.held = m.RLock()",)

with closing(Isolated(None)) as worker:
    worker.call(slice, Locking())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, b"")


def test_failures_and_death_are_reported():
    class Fatal:
        def __reduce__(self):
            return os._exit, (7,)

    worker = Isolated(None)
    with pytest.raises(BackendError, match="AttributeError"):
        worker.call(getattr, "unknown")
    for _ in range(2):
        with pytest.raises(BackendError, match="ended with status 7"):
            worker.call(print, Fatal())
    worker.close()
