"""The files of a training run: `X.pt`, `X.pt.resume` and `X.metrics.jsonl`."""

import json
import warnings
from pathlib import Path
from typing import Any

from mtid.checkpoint import Checkpoint, check_checkpoint_output, load_checkpoint, save_checkpoint
from mtid_runtime.core.atomic import check_output, starts_with, write_bytes
from mtid_runtime.core.progress import log
from mtid_runtime.errors import MtidWarning, TrainingError


class RunFiles:
    def __init__(self, out: Path) -> None:
        check_checkpoint_output(out)
        self.checkpoint = out
        self.resume = out.with_name(f"{out.name}.resume")
        self.metrics = out.with_suffix(".metrics.jsonl")
        check_checkpoint_output(self.resume)
        check_output(self.metrics, starts_with(b'{"stage": '), "a metrics log")

    def saved_state(self, resume: bool) -> dict[str, Any] | None:
        """The state to go on from. Without one, says what the run will replace."""
        if resume and self.resume.exists():
            return load_checkpoint(self.resume).training or {"identity": {}}
        if resume:
            log.info("There is no %s, so training starts from the beginning.", self.resume)
        if earlier := [str(path) for path in (self.resume, self.checkpoint) if path.exists()]:
            advice = (
                " To go on with that run instead, add --resume." if self.resume.exists() else ""
            )
            warnings.warn(
                f"Starting afresh, which will replace {' and '.join(earlier)}.{advice}",
                MtidWarning,
                stacklevel=2,
            )
        return None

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
        save_checkpoint(checkpoint, self.resume)
        write_bytes(self.metrics, "".join(json.dumps(row) + "\n" for row in metrics).encode())
