"""What a journal adds to a route, and how its work grows with its size."""

import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from mtid_bench.isolation import Isolated
from mtid_bench.journal.replay import replay
from mtid_bench.latency.lineup import stored_queries
from mtid_bench.machine import memory_mb
from mtid_bench.timing import Job, percentile_ms, seconds_of, take_turns
from mtid_runtime import Journal, MtidWarning, Planner, Session
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import OBSERVATION_SECONDS
from mtid_runtime.errors import BackendError

_TURN = 50  # routes
_ROUTE_EVERY, _STEP_EVERY = 5, 20  # seconds of the recorded run


def route_overhead(bundle: Bundle, folder: Path, runs: int) -> dict[str, float]:
    """Sessions with and without a journal take turns. The mean includes every write of theirs."""
    starts = stored_queries(bundle)[0]
    with (
        _load(bundle) as planner,
        Session(planner) as plain,
        Session(planner, journal=folder) as kept,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", MtidWarning)
        jobs = [_routes(session, starts) for session in (plain, kept)]
        for job in jobs:
            job(len(starts))
        without, within = take_turns(jobs, runs, max(1, runs // _TURN))
        step = planner.router.knowledge.steps[0]
        changes = [seconds_of(lambda: kept.mark_done(step)) for _ in range(min(runs, _TURN))]
    return {
        "route_p50_ms": percentile_ms(without, 50),
        "with_journal_p50_ms": percentile_ms(within, 50),
        "p50_ratio": percentile_ms(within, 50) / percentile_ms(without, 50),
        "mean_ratio": sum(within) / sum(without),
        "change_p50_ms": percentile_ms(changes, 50),
    }


def growth(bundle: Bundle, folder: Path, seconds: int, follow: bool) -> list[dict[str, Any]]:
    """One run of that many seconds, and one of ten times as many. Each stage has a new process."""
    rows = []
    for length in (seconds, 10 * seconds):
        work = _Work(bundle, folder / f"journal-{length}", length, follow)
        for name, stage in _STAGES.items():
            with closing(Isolated(work)) as process:
                took, peak = process.call(_measured, stage)
            size = sum(file.stat().st_size for file in work.folder.iterdir()) / 1e6
            figures = {"journal_mb": size, "time_s": took, "peak_mb": peak}
            rows.append({"stage": name, "run_seconds": length} | figures)
    return rows


def _load(bundle: Bundle) -> Planner:
    return Planner.load(bundle.root, "onnxruntime", threads=1)


def _routes(session: Session, starts: Floats) -> Job:
    waiting = cycle(starts)

    def job(count: int) -> list[float]:
        times = [seconds_of(lambda: session.route(next(waiting))) for _ in range(count)]
        if session.journal is not None:  # so that no write is left for the other's turn
            times[-1] += seconds_of(session.journal.flush)
        return times

    return job


@dataclass(frozen=True)
class _Work:
    bundle: Bundle
    folder: Path
    seconds: int
    follow: bool


def _measured(work: _Work, stage: Callable[[_Work, Planner], None]) -> tuple[float, float]:
    """The bundle is loaded first, so the peak includes it and the time does not."""
    warnings.simplefilter("ignore", MtidWarning)
    with _load(work.bundle) as planner:
        began = time.perf_counter()
        stage(work, planner)
        return time.perf_counter() - began, memory_mb()[1]


def _record(work: _Work, planner: Planner) -> None:
    """The rows of the bundle's stored queries, over and over, with the steps of its first task."""
    knowledge, starts = planner.router.knowledge, stored_queries(work.bundle)[0]
    rows = starts.reshape(len(starts) * OBSERVATION_SECONDS, -1)
    steps = cycle(next(videos for videos in knowledge.sequences if videos)[0])
    noise = np.random.default_rng(0)
    with (
        Journal(work.folder, max_mb=1e6) as journal,
        Session(planner, follow=work.follow, journal=journal, max_age=None) as session,
    ):
        for second, row in zip(range(1, work.seconds + 1), cycle(rows)):
            session.add_row(row * noise.normal(1, 0.01, row.shape), second)
            if second % _ROUTE_EVERY == 0:
                session.route()
            if second % _STEP_EVERY == 0:
                session.mark_done(knowledge.steps[next(steps)], id=second)


def _resume(work: _Work, planner: Planner) -> None:
    with Journal(work.folder, max_mb=1e6) as journal, Session(planner, journal=journal) as session:
        if len(session.progress.done or ()) != work.seconds // _STEP_EVERY:
            raise BackendError("The run did not come back whole.")


def _replay(work: _Work, planner: Planner) -> None:
    report = replay(work.folder, planner)
    if (report.answers, report.different) != (work.seconds // _ROUTE_EVERY, 0):
        raise BackendError(f"{report.different} of {report.answers} replayed answers differ.")


def _convert(work: _Work, _: Planner) -> None:
    from mtid.data.journals import convert_journal
    from mtid.labels.reader import Options

    convert_journal(work.folder, work.folder.with_suffix(".data"), Options())


_STAGES = {"record": _record, "resume": _resume, "replay": _replay, "convert": _convert}
