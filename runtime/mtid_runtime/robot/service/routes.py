"""The service's routes."""

import asyncio
import inspect
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import as_observation
from mtid_runtime.core.plan import Plan
from mtid_runtime.core.progress import log
from mtid_runtime.errors import (
    BundleError,
    CameraError,
    InputError,
    JournalError,
    MtidError,
    NoRunError,
    PlanningError,
)
from mtid_runtime.report import as_json
from mtid_runtime.robot.service.gate import BODY, FRAMES_PATH, Gate, reply
from mtid_runtime.robot.service.metrics import Metered, Metrics
from mtid_runtime.robot.service.parsing import read_base64_picture, read_request
from mtid_runtime.robot.service.schemas import (
    Begun,
    CameraState,
    Ended,
    Health,
    Model,
    Picture,
    PlanReply,
    PlanRequest,
    Refusal,
    RouteReply,
    RouteRequest,
    Row,
    SessionReply,
    SessionRouteReply,
    SessionRouteRequest,
    SessionSettings,
    Step,
)
from mtid_runtime.robot.service.sessions import SessionLimitError, Sessions
from mtid_runtime.robot.session import DEFAULT_NAME, Session, check_name
from mtid_runtime.routing.route import Route

T = TypeVar("T")
Name = Annotated[str, Query(description="Keeps one robot's run and camera apart from another's.")]

# Scores that are not finite come from the request's numbers, and a BundleError from a route asked
# of a bundle without a guide. What is left, such as a failed GPU, is the service's own fault.
_STATUS = {
    CameraError: 409,
    NoRunError: 409,
    InputError: 422,
    PlanningError: 422,
    BundleError: 422,
    SessionLimitError: 429,
    JournalError: 507,
}
_THREADS = {"plans": 1, "routes": 1, "pictures": 1, "frames": 1, "changes": 4}
_FILE = {"schema": {"type": "string", "format": "binary"}}
_FRAME_BODY = {"required": True, "content": {"image/jpeg": _FILE, "image/png": _FILE}}


def create_app(sessions: Sessions, token: str | None = None) -> FastAPI:
    app = FastAPI(
        title="MTID",
        version=version("mtid"),
        description="Plans and routes from one bundle.",
        docs_url=None,  # these two pages load scripts from the network
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Refusal, "description": "The request is refused."}},
        exception_handlers=dict.fromkeys((MtidError, HTTPException), _refuse),
    )
    app.router.route_class = _Route
    service = _Service(sessions, metrics := Metrics(sessions))
    table = (
        ("GET", "/health", service.health, Health),
        ("GET", "/model", service.model, Model),
        ("GET", "/metrics", service.metrics, None),
        ("POST", "/plan", service.plan, PlanReply),
        ("POST", "/route", service.route, RouteReply),
        ("POST", FRAMES_PATH, service.add_frame, CameraState),
        ("GET", "/session", service.progress, SessionReply),
        ("PUT", "/session", service.reset, SessionReply),
        ("DELETE", "/session", service.end, Ended),
        ("POST", "/session/begin", service.begin, SessionReply),
        ("POST", "/session/done", service.mark_done, SessionReply),
        ("POST", "/session/avoid", service.avoid, SessionReply),
        ("POST", "/session/skip", service.skip, SessionReply),
        ("POST", "/session/row", service.add_row, SessionReply),
        ("POST", "/session/route", service.session_route, SessionRouteReply),
    )
    for method, path, endpoint, answer in table:
        app.add_api_route(
            path,
            endpoint,
            methods=[method],
            response_model=answer,
            response_class=JSONResponse if answer else PlainTextResponse,
            openapi_extra={"requestBody": _FRAME_BODY} if path == FRAMES_PATH else None,
        )
    app.add_middleware(Gate, token=token)
    app.add_middleware(Metered, metrics=metrics, paths={path for _, path, *_ in table})
    if token is not None:
        description = app.openapi()
        description["components"]["securitySchemes"] = {
            "token": {"type": "http", "scheme": "bearer"}
        }
        description["security"] = [{"token": []}]
    return app


class _Route(APIRoute):
    """FastAPI describes an endpoint's arguments, and we read them: sooner, and in our own words."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        parameters = inspect.signature(self.endpoint).parameters
        in_query = [name for name in parameters if name in ("session", "timestamp")]

        async def handle(request: Request) -> Any:
            arguments = _read_query(request, in_query) if in_query else {}
            if "body" in parameters:
                record = parameters["body"].annotation
                arguments["body"] = read_request(record, request.scope.pop(BODY))
            if "request" in parameters:
                arguments["request"] = request
            return await self.endpoint(**arguments)

        return handle


def _read_query(request: Request, names: list[str]) -> dict[str, Any]:
    """A misspelt `session` would put two robots in the default one, so none is passed over."""
    given = request.query_params
    for name in given:
        if name not in names or len(given.getlist(name)) > 1:
            raise InputError(
                f"The address has {name[:200]!r}, and takes only one {' and one '.join(names)}."
            )
    arguments: dict[str, Any] = {"session": check_name(given.get("session", DEFAULT_NAME))}
    if "timestamp" in names:
        try:
            arguments["timestamp"] = float(given.get("timestamp", ""))
        except ValueError:
            raise InputError(
                "Give the frame's time in seconds, as in /frames?timestamp=12.5."
            ) from None
    return arguments


class _Service:
    """Each kind of slow work has threads, so that a long plan delays no route, frame or check."""

    def __init__(self, sessions: Sessions, metrics: Metrics) -> None:
        self._sessions, self._planner, self._metrics = sessions, sessions.planner, metrics
        self._manifest = sessions.planner.manifest
        self._threads = {
            kind: ThreadPoolExecutor(count, f"mtid-{kind}") for kind, count in _THREADS.items()
        }

    async def health(self, session: Name = DEFAULT_NAME) -> Response:
        """The planner is loaded and warm whenever this answers."""
        camera = _camera_state(self._sessions.find(session)) if self._sessions.has_cameras else None
        return reply(asdict(Health(True, self._planner.backend, self._planner.precision, camera)))

    async def metrics(self) -> Response:
        """Figures for Prometheus."""
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def model(self) -> Response:
        """The names and sizes that requests must use."""
        manifest, routes = self._manifest, "guide" in self._manifest.graphs
        model = Model(
            model=manifest.model,
            tasks=self._planner.router.knowledge.tasks if routes else manifest.tasks,
            steps=manifest.steps,
            horizon=manifest.horizon,
            observation_dim=manifest.observation_dim,
            window=manifest.window,
            checksum=manifest.source.sha256,
            encoder=manifest.encoder.source if manifest.encoder else None,
            routes=routes,
        )
        return reply(asdict(model))

    async def plan(self, body: PlanRequest, session: Name = DEFAULT_NAME) -> Response:
        """Exactly as many steps as the horizon, between two observations."""
        if isinstance(body.goal, str | None):
            raise InputError(
                "goal must be numbers or a picture. Ask /route for the way to a step's name, or to "
                "the end of the task."
            )
        return await self._answer("plans", self._planner.plan, body, session)

    async def route(self, body: RouteRequest, session: Name = DEFAULT_NAME) -> Response:
        """What is left to do. The request holds the whole history; a session lends its camera."""
        return await self._answer("routes", self._planner.route, body, session)

    async def add_frame(
        self,
        request: Request,
        timestamp: Annotated[float, Query(description="When the frame was taken, in seconds.")],
        session: Name = DEFAULT_NAME,
    ) -> Response:
        """Add a frame of the camera, as a JPEG or PNG file. It needs no run."""

        def add() -> CameraState:
            with self._sessions.opened(session) as opened:
                opened.camera.add_picture(request.scope[BODY], timestamp)
                return _camera_state(opened)

        return reply(asdict(await self._on("frames", add)))

    async def progress(self, session: Name = DEFAULT_NAME) -> Response:
        """The goal, task and history that /session/route uses."""
        return _progress(self._sessions.running(session))

    async def reset(self, body: SessionSettings, session: Name = DEFAULT_NAME) -> Response:
        """Begin a run. An empty object means no goal, and nothing done or avoided."""
        arguments = await self._arguments(body)

        def reset() -> Response:
            with self._sessions.opened(session) as opened:
                opened.reset(**arguments)
                return _progress(opened)

        return await self._on("changes", reset)

    async def end(self, session: Name = DEFAULT_NAME) -> Response:
        """End the run, forget the camera's frames, and free the session's place."""
        return reply(asdict(Ended(await self._on("changes", self._sessions.end, session))))

    async def begin(self, body: Begun, session: Name = DEFAULT_NAME) -> Response:
        """Say that a step is now under way."""
        return await self._change(Session.begin, body, session)

    async def mark_done(self, body: Step, session: Name = DEFAULT_NAME) -> Response:
        """Add a step to the history."""
        return await self._change(Session.mark_done, body, session)

    async def avoid(self, body: Step, session: Name = DEFAULT_NAME) -> Response:
        """Say that a step cannot be done in this run."""
        return await self._change(Session.avoid, body, session)

    async def skip(self, body: Step, session: Name = DEFAULT_NAME) -> Response:
        """Waive a step: it counts as met, though not done."""
        return await self._change(Session.skip, body, session)

    async def add_row(self, body: Row, session: Name = DEFAULT_NAME) -> Response:
        """Add a second of the caller's own features, in place of frames."""
        return await self._change(Session.add_row, body, session)

    async def session_route(
        self, body: SessionRouteRequest, session: Name = DEFAULT_NAME
    ) -> Response:
        """What is left of the session's run, by default from the camera."""
        self._sessions.running(session)
        arguments = await self._arguments(body)
        if isinstance(arguments["start"], str):
            arguments["start"] = None

        def answer() -> Response:
            running = self._sessions.running(session)
            return reply(self._report(running.route(**arguments)) | _belief(running))

        return await self._on("routes", answer)

    async def _change(self, change: Callable[..., None], body: object, name: str) -> Response:
        """On a thread, since it waits for the disk."""

        def work() -> Response:
            change(session := self._sessions.running(name), **vars(body))
            return _progress(session)

        return await self._on("changes", work)

    async def _answer(
        self, kind: str, ask: Callable[..., Plan | Route], body: object, name: str
    ) -> Response:
        arguments = await self._arguments(body)
        start = arguments.pop("start")

        def answer() -> Plan | Route:
            if not isinstance(start, str):
                return ask(start, **arguments)
            with self._sessions.opened(name) as session:  # seen now, not when it was asked for
                return session.from_camera(lambda scene: ask(scene, **arguments))

        return reply(self._report(await self._on(kind, answer)))

    def _report(self, answer: Plan | Route) -> dict[str, Any]:
        self._metrics.count(answer)
        return as_json(answer, self._planner)

    async def _arguments(self, body: object) -> dict[str, Any]:
        """A request's fields, with its observations checked before it waits for its turn."""
        arguments = dict(vars(body))
        for name in ("start", "goal"):
            value = arguments.get(name)
            if isinstance(value, Picture):
                arguments[name] = await self._on("pictures", self._encoded, value, name)
            elif isinstance(value, list):
                arguments[name] = as_observation(value, self._manifest.observation_dim, name)
        return arguments

    def _encoded(self, picture: Picture, name: str) -> Floats:
        vision, encoder = self._planner.vision, self._manifest.encoder
        assert encoder is not None  # or `vision` would have said so
        size = encoder.preprocessing.size
        return vision.picture(read_base64_picture(picture.picture, f"{name}.picture", size))

    async def _on(self, kind: str, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._threads[kind].submit(work, *arguments))


def _progress(session: Session) -> Response:
    run = session.progress
    goal = run.goal if isinstance(run.goal, str | None) else run.goal.tolist()
    if following := _belief(session):
        following = {"follow": True, "live": session.live} | following
    return reply(vars(run) | {"goal": goal} | following)


def _belief(session: Session) -> dict[str, Any]:
    belief = session.belief
    return {} if belief is None else {"belief": asdict(belief)}


def _camera_state(session: Session | None) -> CameraState:
    if session is None:
        return CameraState(False, None, "No frame has arrived for this session.", 0)
    camera = session.camera
    problem, age = camera.problem, camera.age
    return CameraState(
        problem is None, age if math.isfinite(age) else None, problem, camera.dropped
    )


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}. /openapi.json describes the service."
        return reply({"error": message}, error.status_code, error.headers)
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    if status == 500:
        log.error("%s failed: %s", request.scope["path"], error)
    return reply({"error": str(error)}, status)
