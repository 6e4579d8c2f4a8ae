import dataclasses
import fcntl
import gc
import importlib
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from mtid.features.encoders import load_encoder
from mtid.training.trainer import train
from mtid_bench.random_model import random_checkpoint
from mtid_bench.synthetic import write_recordings
from mtid_runtime.bundle import Bundle
from mtid_runtime.cli.command import run
from tests import simulator
from tests.factories import copy_of, exported, random_model
from tests.videos import write_onnx_encoder

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("MTID_TEST_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models here are too small to share

COMMANDS = {
    "mtid": "mtid.cli",
    "mtid-export": "mtid_export.cli",
    "mtid-build": "mtid_export.engines.cli",
    "mtid-plan": "mtid_runtime.cli.plan",
    "mtid-bench": "mtid_bench.cli",
    "mtid-demo": "mtid_bench.demo",
    "mtid-serve": "mtid_runtime.cli.serve",
    "mtid-ros": "mtid_runtime.cli.ros",
}


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        """Whether the command failed with one error that has all these words."""
        message = self.err.partition("Error: ")[2]
        return (
            self.status != 0 and "Error: " not in message and all(str(w) in message for w in words)
        )


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process. An exception that would be a traceback fails the test."""

    def call(command, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [command, *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            run(importlib.import_module(COMMANDS[command]).app)
        return Outcome(stopped.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def shared():
    if "MTID_TEST_DATA" not in os.environ:
        pytest.skip("set MTID_TEST_DATA to the folder with the reference data and tools")
    return Path(os.environ["MTID_TEST_DATA"])


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """`made_once(name, fill)` is a folder that one worker fills. Each worker gets its own copy."""
    own = tmp_path_factory.getbasetemp()
    common = (own if worker_id == "master" else own.parent) / "made once"
    common.mkdir(exist_ok=True)

    def folder(name, fill):
        with (common / f"{name}.lock").open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not lock.seek(0, os.SEEK_END):
                shutil.rmtree(common / name, ignore_errors=True)  # what a failed try has left
                (common / name).mkdir()
                fill(common / name)
                lock.write("made")
        return own / name if (own / name).exists() else copy_of(common / name, own)

    return folder


@pytest.fixture(scope="session")
def stand_in(shared, tmp_path_factory):
    """A benchmark laid out as downloaded, with real annotations and made-up features."""
    root = tmp_path_factory.mktemp("benchmarks")

    def lay_out(name):
        if not (root / name).exists():
            tool = shared / "tools/stand_in_dataset.py"
            subprocess.run([sys.executable, tool, name, root / name, "--width", "4"], check=True)
        return root / name

    return lay_out


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "my recordings"
    write_recordings(folder, videos_per_task=10, width=8)
    return folder


@pytest.fixture(scope="session")
def trained(recordings, made_once):
    """A checkpoint that has learnt `recordings`. Its window shows which free step comes first."""

    def fill(folder):
        train(
            recordings, 3, folder / "my model.pt", preset="tiny", settings={"data.window": "pdpp"}
        )

    return made_once("trained", fill) / "my model.pt"


@pytest.fixture(scope="session")
def checkpoint():
    return random_model()


@pytest.fixture(scope="session")
def bundle(checkpoint, made_once):
    """`checkpoint` in every precision, with `model.pt` beside it. Tests change only copies."""
    precisions = ("fp32", "fp16", "int8")
    export = partial(exported, checkpoint=checkpoint, precisions=precisions, min_agreement=50)
    return Bundle.open(made_once("a bundle", export) / "model.bundle")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_onnx_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def camera_bundle(checkpoint, encoder, made_once):
    def export(folder):
        spec = load_encoder(str(encoder)).spec
        problem = dataclasses.replace(checkpoint.model.problem, encoder=spec, feature_rms=None)
        with_encoder = random_checkpoint(checkpoint.model.config, problem)
        exported(folder, with_encoder, ("fp32", "fp16"), min_agreement=90)

    return Bundle.open(made_once("camera", export) / "model.bundle")


@pytest.fixture
def without_a_guide(monkeypatch):
    """Its fit would take longer than a few updates of a planner."""
    monkeypatch.setattr("mtid.training.trainer.fit_guide", lambda *_: None)


@pytest.fixture
def no_tensorrt(monkeypatch):
    for module in ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.fixture
def simulate(monkeypatch):
    """Install the GPU simulator. The test fails if it breaks a rule or leaks anything."""
    devices = []

    def install(version="10.3.0", **options):
        devices.append(simulator.install(monkeypatch.setitem, version, **options))
        return devices[-1]

    yield install
    if any(device.leaks() for device in devices):
        gc.collect()
    for device in devices:
        assert (device.violations, device.leaks()) == ([], {})
