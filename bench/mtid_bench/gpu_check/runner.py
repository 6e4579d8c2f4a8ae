"""Run the parts in turn. A driver may abort or hang, so each has a process and a time limit."""

import dataclasses
import json
import logging
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from mtid_bench.gpu_check.parts import PARTS, Job, Outcome, attempt
from mtid_bench.isolation import Isolated
from mtid_runtime.core.atomic import check_output, starts_with, write_bytes
from mtid_runtime.core.progress import log
from mtid_runtime.errors import BackendError

SECONDS_IN_ALL = 570
EXIT_STATUS = {"passed": 0, "failed": 1, "no engine ran": 3}  # 2 is a mistake in the command line
_KEPT_OUTPUT = 6000  # characters from the end of what a part printed


def check_gpu(out: Path) -> dict[str, Any]:
    """The report is written after every part, so that it outlives a machine that freezes."""
    check_output(out, starts_with(b'"gpu_check"', within=8), "a GPU report")
    parts: dict[str, dict[str, Any]] = {}
    deadline = time.monotonic() + SECONDS_IN_ALL
    with tempfile.TemporaryDirectory() as folder:
        for name, part in PARTS.items():
            began = time.monotonic()
            job = Job(Path(folder), tuple(_named(parts, "passed")))
            if unmet := [
                need for need in ("gpu", *part.needs) if need in parts.keys() - job.passed
            ]:
                outcome = Outcome("not run", f"It needs the {unmet[0]} part to pass.")
            elif began >= deadline:
                outcome = Outcome("failed", f"The check's {SECONDS_IN_ALL} s were used up.")
            else:
                log.info("Checking: %s.", name)
                outcome = _isolated(name, job, min(part.seconds, deadline - began))
            parts[name] = dataclasses.asdict(outcome) | {"seconds": time.monotonic() - began}
            report = _report(parts)
            write_bytes(out, json.dumps(report, indent=2).encode())
    return report


def _isolated(name: str, job: Job, seconds: float) -> Outcome:
    outcome, printed = Outcome("failed", "It gave no result."), job.folder / f"{name}.log"
    with printed.open("wb") as file, closing(Isolated(job, file, seconds)) as process:
        try:
            outcome = Outcome(**json.loads(process.call(_attempt_as_json, name)))
            process.finish()  # even after a pass: a context that is left pushed aborts it at exit
        except BackendError as trouble:
            outcome = Outcome("failed", f"{outcome.summary} {trouble}", outcome.findings)
    return dataclasses.replace(outcome, output=printed.read_text(errors="replace")[-_KEPT_OUTPUT:])


def _attempt_as_json(job: Job, name: str) -> str:
    """Findings that the report cannot hold fail here, in the part's own process."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.DEBUG)  # TensorRT's own warnings belong in a bug report
    return json.dumps(dataclasses.asdict(attempt(name, job)), allow_nan=False)


def _report(parts: dict[str, dict[str, Any]]) -> dict[str, Any]:
    failed, not_run, outcome = _named(parts, "failed"), _named(parts, "not run"), "failed"
    if "gpu" in failed:
        verdict = parts["gpu"]["summary"]
    elif failed:
        verdict = f"These parts failed: {', '.join(failed)}."
    elif len(parts) < len(PARTS):
        verdict = f"The check stopped before the {list(PARTS)[len(parts)]} part had ended."
    elif not any(PARTS[name].on_gpu for name in _named(parts, "passed")):
        verdict = "Nothing ran on the GPU. Install what the parts say that they lack."
    elif "selftest" in not_run:
        outcome = "no engine ran"
        why = next(parts[name] for name in ("export", "build", "selftest") if name in not_run)
        verdict = f"No engine ran, so the TensorRT back end is unproven here. {why['summary']}"
    else:
        outcome = "passed"
        verdict = f"What ran has passed. Not run: {', '.join(not_run) or 'nothing'}."
    passed = outcome == "passed"
    summary = {"outcome": outcome, "passed": passed, "complete": passed and not not_run}
    return {"gpu_check": 1, **summary, "verdict": verdict, "parts": parts}


def _named(parts: dict[str, dict[str, Any]], status: str) -> list[str]:
    return [name for name, part in parts.items() if part["status"] == status]
