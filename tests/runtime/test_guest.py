"""Starting on a robot, and behaving well in its process."""

import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from mtid_export.engines.build import build_engines
from mtid_runtime import Planner
from mtid_runtime.backends import onnx_library
from mtid_runtime.backends.tensorrt import cuda
from mtid_runtime.backends.tensorrt.library import load_tensorrt
from mtid_runtime.bundle import Bundle
from mtid_runtime.errors import BackendError
from tests.conftest import COMMANDS
from tests.factories import copy_of


def python(program, *arguments, **variables):
    """Run a program that must end by itself, successfully, and return what it printed."""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"} | variables
    result = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment,
        cwd=Path(__file__).parents[2],
        timeout=900,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_onnx_runtime_is_imported_only_for_the_cpu_and_keeps_no_telemetry(bundle, tmp_path):
    program = """
import os, sys
import mtid_bench.cli, mtid_export.engines.cli, mtid_runtime.cli.plan
from mtid_runtime import Planner, share_thread_pool
share_thread_pool()
assert "onnxruntime" not in sys.modules and "ORT_DISABLE_TELEMETRY" not in os.environ
Planner.load(sys.argv[1], "onnxruntime").close()
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"), str(tmp_path))
    assert python(program, bundle.root, **homes) == "1\n"
    assert list(tmp_path.iterdir()) == []


def test_the_users_choice_of_telemetry_stands(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    onnx_library.load_onnxruntime()
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "0"


@pytest.mark.parametrize(
    ("machine", "online", "release", "refused"),
    [
        ("aarch64", "0-3,6", "1.23.2", True),
        ("aarch64", "0-3,6", "1.4.0", True),
        ("aarch64", "0-7", "1.23.2", False),
        ("aarch64", "0-3,6", "1.32.0", False),
        ("aarch64", "0-3,6", "1.32.0.dev20261201+jetson", False),
        ("aarch64", "0-3,6", None, True),
        ("x86_64", "0-3,6", "1.23.2", False),
    ],
)
def test_offline_cores_are_named_where_they_would_abort(
    bundle, monkeypatch, tmp_path, machine, online, release, refused
):
    (tmp_path / "present").write_text("0-7\n")
    (tmp_path / "online").write_text(f"{online}\n")
    monkeypatch.setattr(onnx_library, "_CPUS", tmp_path)
    monkeypatch.setattr(onnx_library, "version", lambda _: release)
    monkeypatch.setattr("platform.machine", lambda: machine)
    if refused:
        with pytest.raises(BackendError, match=r"cores 4, 5, 7 are offline.*nvpmodel"):
            Planner.load(bundle.root, "onnxruntime")
    else:
        Planner.load(bundle.root, "onnxruntime").close()


def install_broken(monkeypatch, folder, module, source):
    (path := folder / f"{module.replace('.', '/')}.py").parent.mkdir(exist_ok=True)
    path.write_text(source)
    (path.parent / "__init__.py").touch()
    monkeypatch.syspath_prepend(folder)
    for name in (module, module.partition(".")[0]):
        monkeypatch.setitem(sys.modules, name, None)  # so that it is put back afterwards
        monkeypatch.delitem(sys.modules, name)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import pytools_that_is_absent", "pytools_that_is_absent.*package that it needs"),
        ("raise ImportError('numpy.core.multiarray failed to import')", "another NumPy"),
        ("raise AttributeError('_ARRAY_API not found')", "another NumPy"),
        ("raise ImportError('libcurand.so.10: cannot open shared object')", "curand.*LD_LIBRARY"),
        ("raise ImportError('undefined symbol: cuInit')", "cuInit.*build it again"),
        ("raise ImportError('libcuda.so.1: cannot open')", "cannot load the CUDA driver"),
    ],
)
def test_a_broken_pycuda_is_reported_with_its_cause(monkeypatch, tmp_path, source, message):
    install_broken(monkeypatch, tmp_path, "pycuda.driver", source)
    with pytest.raises(BackendError, match=message) as raised:
        cuda.load_driver()
    assert "not installed" not in str(raised.value)
    assert ("driver" in str(raised.value)) == ("libcuda.so" in source)


def test_a_missing_dla_compiler_gets_its_fix(no_tensorrt, monkeypatch, tmp_path):
    source = "raise ImportError('libnvdla_compiler.so: cannot open shared object file')"
    install_broken(monkeypatch, tmp_path, "tensorrt", source)
    with pytest.raises(BackendError, match="apt install nvidia-l4t-dla-compiler"):
        load_tensorrt()


@pytest.mark.parametrize("gpu", [False, True])
def test_advice_on_pycuda_needs_a_gpu(cli, bundle, no_tensorrt, monkeypatch, tmp_path, gpu):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    monkeypatch.setattr(cuda, "_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / ("nvhost-gpu" if gpu else "nvidiactl")).touch()
    np.save(x := tmp_path / "x.npy", np.ones(24))
    result = cli("mtid-plan", bundle.root, "--start", x, "--goal", x)
    assert result.status == 0
    assert "pycuda is not installed" in result.err if gpu else result.err == ""


def test_loading_leaves_malloc_alone(bundle):
    program = """
import ctypes, sys
from mtid_runtime import Planner
used, find = [], ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda library, name: used.append(name) or find(library, name)
Planner.load(sys.argv[1], "onnxruntime").close()
print("malloc_trim" in used, "mallopt" in used)
"""
    assert python(program, bundle.root) == "True False\n"


FORKING = """
import json, operator, os, signal, sys, threading
from mtid_runtime import MtidError, Planner, share_thread_pool
root, case = sys.argv[1:]
if case == "tensorrt":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the simulator imports ONNX Runtime itself
    from tests.simulator import install
    device = install(operator.setitem, "10.3.0")
if case == "shared pool":
    share_thread_pool(2)
backend = "tensorrt" if case == "tensorrt" else "onnxruntime"
planner = Planner.load(root, backend, threads=1 if case == "one thread" else 2)
ones = [1.0] * 24
expected = planner.plan(ones, ones).scores

def outcome(get_planner):
    try:
        return bool(abs(get_planner().plan(ones, ones).scores - expected).max() < 1e-4)
    except MtidError as error:
        return "forked" in str(error) and "refused"

def fork(work):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        calls = device.counts.copy() if case == "tensorrt" else None
        work()
        assert calls is None or (device.counts == calls and device.leaks() == held)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def plan_and_close():
    print(json.dumps([outcome(lambda: planner), outcome(lambda: Planner.load(root, backend))]))
    planner.close()

held = device.leaks() if case == "tensorrt" else None
fork(lambda: None)
fork(plan_and_close)
inside, leave = threading.Event(), threading.Event()
def mid_plan():
    with planner._backend._exclusive():
        inside.set()
        leave.wait()
threading.Thread(target=mid_plan, daemon=True).start()
inside.wait()
fork(plan_and_close)
leave.set()
assert outcome(lambda: planner) is True
"""


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ("own pools", True),
        ("one thread", True),
        ("shared pool", "refused"),
        ("tensorrt", "refused"),
    ],
)
def test_after_a_fork_a_planner_works_or_says_why_not(bundle, simulate, tmp_path, case, outcome):
    root = copy_of(bundle.root, tmp_path)
    if case == "tensorrt":
        simulate()
        build_engines(Bundle.open(root), max_batch=8)
    printed = python(FORKING, root, case, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert [json.loads(line) for line in printed.splitlines()] == [[outcome] * 2] * 2


@pytest.mark.parametrize("words", [*([name] for name in COMMANDS), ["mtid-bench", "selftest"]])
def test_every_command_has_a_version_and_short_help(cli, words):
    assert cli(*words, "--version").out == f"mtid {version('mtid')}\n"
    assert "--version" in cli(*words, "-h").out


@pytest.mark.parametrize("module", ["numpy", "torch"])  # imported at once, and by the command
def test_ctrl_c_during_start_up_ends_quietly(module):
    program = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupting:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("as an extension module reports it")
sys.meta_path.insert(0, Interrupting())
from mtid.launch import export
export()
"""
    result = subprocess.run([sys.executable, "-c", program, "--ckpt=m.pt"], capture_output=True)
    assert (result.returncode, result.stderr.strip()) == (128 + signal.SIGINT, b"")
