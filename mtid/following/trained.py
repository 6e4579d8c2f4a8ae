"""Open a bundle or a checkpoint for what following needs of it. A bundle needs no PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mtid.features.encoders import load_recorded_encoder
from mtid_runtime.bundle.encoder import EncoderSpec
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.core.text import command_line
from mtid_runtime.errors import InputError
from mtid_runtime.following.model import FollowerModel
from mtid_runtime.planner import Planner
from mtid_runtime.vision.sampling import Encode


@dataclass(frozen=True)
class Trained:
    following: FollowerModel
    tasks: Sequence[str]
    width: int  # of a row
    encoder: EncoderSpec | None
    load_encoder: Callable[[], Encode]  # only footage needs it


@contextmanager
def open_trained(
    path: Path, backend: str = "auto", encoder: str | None = None
) -> Iterator[Trained]:
    """`backend` runs a bundle. `encoder` says where a checkpoint's is now, if it has moved."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a bundle or a checkpoint first.")
    if path.is_file():
        yield _from_checkpoint(path, encoder)
        return
    if encoder is not None:
        raise InputError("--encoder is for a checkpoint. A bundle holds its own.")
    with Planner.load(path, backend) as planner:
        yield Trained(
            planner.following,
            planner.router.knowledge.tasks,
            planner.manifest.observation_dim // OBSERVATION_SECONDS,
            planner.manifest.encoder,
            lambda: planner.vision.encode,
        )


def _from_checkpoint(path: Path, source: str | None) -> Trained:
    from mtid.checkpoint import load_model

    model = load_model(path)
    if model.guide is None or model.guide.stored_follower is None:
        add = command_line("mtid", "guide", "--ckpt", path, "--data", "DIR", "--out", "NEW.pt")
        raise InputError(f"{path} has no guide that can follow a job. Add one with: {add}")
    spec, width = model.problem.encoder, model.problem.observation_dim // OBSERVATION_SECONDS

    @cache
    def load_encoder() -> Encode:
        assert spec is not None
        return load_recorded_encoder(spec, source).encode

    return Trained(model.guide.following, model.guide.knowledge.tasks, width, spec, load_encoder)
