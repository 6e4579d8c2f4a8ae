"""The self-test, with all that a bug report needs around it."""

import dataclasses
from contextlib import suppress
from typing import Any

from mtid_bench.machine import describe_machine
from mtid_runtime.backends.base import Backend
from mtid_runtime.backends.choice import open_backend, require_tensorrt
from mtid_runtime.backends.selftest import SelfTest, run_selftest
from mtid_runtime.backends.tensorrt import EngineStore, current_platform, has_gpu, try_engines
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.atomic import locked
from mtid_runtime.core.precisions import DEFAULTS, PRECISIONS
from mtid_runtime.core.progress import log
from mtid_runtime.errors import BackendError, OutputError


def diagnose(bundle: Bundle, backend: str = "auto", precision: str | None = None) -> dict[str, Any]:
    """A back end that fails is part of the report, under `error`.

    Where there is a GPU, `auto` tests the engines or fails: a pass on the CPU would mislead.
    """
    for_gpu = [p for p in PRECISIONS["tensorrt"] if precision in (None, p)]
    if backend == "auto" and for_gpu and has_gpu():
        backend = "tensorrt"
    report: dict[str, Any] = {
        "passed": False,
        "engines_tested": False,
        "encoder_on_cpu": False,
        "machine": describe_machine(),
        "bundle": {"model": bundle.manifest.model, **dataclasses.asdict(bundle.manifest.source)},
    }
    try:
        if backend == "tensorrt":
            report |= _test_engines(bundle, precision)
        else:
            with open_backend(bundle, backend, precision) as opened:
                report |= _findings(opened, run_selftest(bundle, opened))
    except BackendError as error:
        report["error"] = str(error)
    platform = None
    with suppress(BackendError):
        platform = current_platform()
    held = (p for p in for_gpu if p in bundle.manifest.precisions)
    store = EngineStore(bundle, next(held, DEFAULTS["tensorrt"]))
    return report | {"engines": {g: store.state(g, platform) for g in bundle.manifest.graphs}}


def _test_engines(bundle: Bundle, precision: str | None) -> dict[str, Any]:
    """Engines that have failed before are run too, since their figures are what is wanted."""
    store = EngineStore(bundle, bundle.choose_precision(precision, PRECISIONS["tensorrt"]))
    require_tensorrt()
    trial = try_engines(store)
    try:
        with locked(bundle.root):
            trial.record_verdicts()
    except OutputError as error:
        log.warning("The verdict was not recorded with the engines. %s", error)
    return _findings(trial.backend, trial.result) | {
        "engines_tested": True,
        "encoder_on_cpu": trial.encoder_on_cpu,
        "cuda_graph": trial.backend.capture_failure or "captured",
    }


def _findings(backend: Backend, result: SelfTest) -> dict[str, Any]:
    used = {"backend": backend.name, "precision": backend.precision, "device": backend.device}
    verdict = {"backend_reason": backend.reason, "verdict": result.verdict()}
    return used | dataclasses.asdict(result) | verdict
