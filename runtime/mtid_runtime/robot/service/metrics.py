"""The figures of `GET /metrics`. No caller can add to a label's values without a bound."""

import time
from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtid_runtime.core.plan import Plan
from mtid_runtime.robot.service.sessions import Sessions
from mtid_runtime.routing.route import Route

_METHODS = ("GET", "POST", "PUT", "DELETE")
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class Metrics(Collector):
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "mtid_requests", "Requests answered.", ("method", "path", "status"), registry=registry
        )
        self.seconds = Histogram(
            "mtid_request_duration_seconds",
            "From a request's head to its reply.",
            ("method", "path"),
            buckets=_BUCKETS,
            registry=registry,
        )
        self._answers = Counter("mtid_answers", "Plans and routes given.", registry=registry)
        self._unfamiliar = Counter(
            "mtid_unfamiliar_answers", "Answers from an unfamiliar scene.", registry=registry
        )
        self._blocked = Counter(
            "mtid_blocked_answers", "Routes with blocked steps.", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count(self, answer: Plan | Route) -> None:
        self._answers.inc()
        self._unfamiliar.inc(answer.familiar is False)
        self._blocked.inc(isinstance(answer, Route) and bool(answer.blocked))

    def collect(self) -> Iterator[Metric]:
        """What is read when it is asked for. A session's series end with it."""
        sessions = self._sessions.all
        runs = sum(session.running for session in sessions)
        yield GaugeMetricFamily("mtid_runs", "Runs under way.", runs)
        if self._sessions.has_cameras:
            by = ["session"]
            age = GaugeMetricFamily("mtid_camera_age_seconds", "Of the newest frame.", labels=by)
            ready = GaugeMetricFamily("mtid_camera_ready", "1 if it gives a scene.", labels=by)
            dropped = CounterMetricFamily("mtid_camera_dropped_frames", "Damaged.", labels=by)
            for session in sessions:
                age.add_metric([session.name], session.camera.age)
                ready.add_metric([session.name], session.camera.ready)
                dropped.add_metric([session.name], session.camera.dropped)
            yield from (age, ready, dropped)
        if (journal := self._sessions.journal) is not None:
            failing = journal.problem is not None
            yield GaugeMetricFamily("mtid_journal_bytes", "On the disk.", journal.size)
            yield GaugeMetricFamily("mtid_journal_failing", "1 if its last write failed.", failing)
            yield CounterMetricFamily("mtid_journal_lost_events", "Not written.", journal.lost)


class Metered:
    """Counts and times every request, those that the gate refuses too."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method = scope["method"] if scope["method"] in _METHODS else "other"
        path = scope["path"] if scope["path"] in self._paths else "other"
        began, status = time.perf_counter(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            self._metrics.requests.labels(method, path, status).inc()
            self._metrics.seconds.labels(method, path).observe(time.perf_counter() - began)
