"""The files of a training run: `X.pt`, `X.pt.previous`, `X.pt.resume` and `X.metrics.jsonl`."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mtid.checkpoint import (
    Checkpoint,
    check_checkpoint_output,
    load_checkpoint,
    previous_path,
    save_checkpoint,
)
from mtid.torch_files import read_torch_file
from mtid_runtime.core.atomic import check_output, starts_with, write_bytes
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.progress import log
from mtid_runtime.errors import CheckpointError, TrainingError


class RunFiles:
    def __init__(self, out: Path) -> None:
        check_checkpoint_output(out)
        self.checkpoint = out
        self.resume = out.with_name(f"{out.name}.resume")
        self.metrics = out.with_suffix(".metrics.jsonl")
        check_checkpoint_output(self.resume)
        check_output(self.metrics, starts_with(b'{"stage": '), "a metrics log")
        self._run: str | None = None
        self._keep_resume = False

    def saved_state(self, resume: bool) -> dict[str, Any] | None:
        """The state to go on from, if there is one and it is asked for."""
        if resume and self.resume.exists():
            saved = load_checkpoint(self.resume)
            self._run = saved.run
            return saved.training or {"identity": {}}
        if resume:
            log.info("There is no %s, so training starts from the beginning.", self.resume)
        elif self.resume.exists():
            # A run that was stopped has its weights nowhere else.
            self._keep_resume = not self.checkpoint.exists() or (
                self.checkpoint.stat().st_mtime < self.resume.stat().st_mtime
            )
            log.info("Starting afresh. To go on with %s instead, add --resume.", self.resume)
        return None

    def name_run(self, identity: dict[str, Any]) -> None:
        """A new run's name comes from what it trains, and from the checkpoint that it found."""
        if self._run is None:
            found = self.checkpoint.exists() and sha256_of(self.checkpoint)
            self._run = hashlib.sha256(repr((identity, found)).encode()).hexdigest()[:16]

    def check_same_run(self, state: dict[str, Any], identity: dict[str, Any]) -> None:
        for key, value in identity.items():
            if (saved := state["identity"].get(key)) == value:
                continue
            if key == "training data":
                raise TrainingError(
                    f"Cannot resume from {self.resume}: its training data has changed, in the "
                    "labels, the features or the videos that are skipped. Restore the data, or "
                    "keep the weights by giving that file as --init, with another --out."
                )
            raise TrainingError(
                f"Cannot resume from {self.resume}: its {key} was {saved!r}, and is now "
                f"{value!r}. Repeat the original command, or leave out --resume."
            )

    def save_progress(self, checkpoint: Checkpoint, metrics: list[dict[str, Any]]) -> None:
        save_checkpoint(replace(checkpoint, run=self._run), self.resume, keep=self._keep_resume)
        self._keep_resume = False
        write_bytes(self.metrics, "".join(json.dumps(row) + "\n" for row in metrics).encode())

    def finish(self, checkpoint: Checkpoint) -> None:
        """The end of a capped run, which is now resumed, does not push out what that run kept."""
        is_own = False
        if previous_path(self.checkpoint).exists():
            with suppress(CheckpointError):
                is_own = read_torch_file(self.checkpoint).get("run") == self._run
        save_checkpoint(replace(checkpoint, run=self._run), self.checkpoint, keep=not is_own)
