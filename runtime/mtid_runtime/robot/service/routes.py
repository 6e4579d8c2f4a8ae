"""The service's routes."""

import asyncio
import base64
import math
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.observations import as_observation
from mtid_runtime.core.progress import log
from mtid_runtime.errors import BundleError, CameraError, InputError, MtidError, PlanningError
from mtid_runtime.report import as_json
from mtid_runtime.robot.service.gate import FRAMES_PATH, Gate, reply
from mtid_runtime.robot.service.schemas import (
    MAX_PICTURE_PIXELS,
    CameraState,
    Health,
    Model,
    Picture,
    PlanReply,
    PlanRequest,
    Refusal,
    RouteReply,
    RouteRequest,
    SessionRouteRequest,
    SessionSettings,
    Step,
    read_request,
)
from mtid_runtime.robot.session import MAX_FRAME_PIXELS, Session
from mtid_runtime.vision.pictures import decode_picture

T = TypeVar("T")

# Scores that are not finite come from the request's numbers, and a BundleError from a route asked
# of a bundle without a guide. What is left, such as a failed GPU, is the service's own fault.
_STATUS = {CameraError: 409, InputError: 422, PlanningError: 422, BundleError: 422}
_FILE = {"schema": {"type": "string", "format": "binary"}}
_FRAME_BODY = {"required": True, "content": {"image/jpeg": _FILE, "image/png": _FILE}}


def create_app(session: Session, token: str | None = None) -> FastAPI:
    app = FastAPI(
        title="MTID",
        version=version("mtid"),
        description="Plans and routes from one bundle.",
        docs_url=None,  # these two pages load scripts from the network
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": Refusal, "description": "The request is refused."}},
        exception_handlers=dict.fromkeys(
            (MtidError, RequestValidationError, HTTPException), _refuse
        ),
    )
    app.router.route_class = _Route
    app.add_middleware(Gate, token=token)
    service = _Service(session)
    for method, path, endpoint, answer in (
        ("GET", "/health", service.health, Health),
        ("GET", "/model", service.model, Model),
        ("POST", "/plan", service.plan, PlanReply),
        ("POST", "/route", service.route, RouteReply),
        ("POST", FRAMES_PATH, service.add_frame, CameraState),
        ("GET", "/session", service.progress, SessionSettings),
        ("PUT", "/session", service.reset, SessionSettings),
        ("POST", "/session/done", service.mark_done, SessionSettings),
        ("POST", "/session/avoid", service.avoid, SessionSettings),
        ("POST", "/session/route", service.session_route, RouteReply),
    ):
        extra = {"requestBody": _FRAME_BODY} if path == FRAMES_PATH else None
        app.add_api_route(
            path, endpoint, methods=[method], response_model=answer, openapi_extra=extra
        )
    if token is not None:
        description = app.openapi()
        description["components"]["securitySchemes"] = {
            "token": {"type": "http", "scheme": "bearer"}
        }
        description["security"] = [{"token": []}]
    return app


class _Route(APIRoute):
    """FastAPI describes an endpoint's `body`, and we read it: sooner, and with our own messages."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if "body" not in self.endpoint.__annotations__:
            return super().get_route_handler()
        record = self.endpoint.__annotations__["body"]

        async def handle(request: Request) -> Any:
            return await self.endpoint(read_request(record, await request.body()))

        return handle


class _Service:
    """Each kind of slow work has a thread, so that a long plan delays no route, frame or check."""

    def __init__(self, session: Session) -> None:
        self._session, self._planner = session, session.planner
        self._manifest = session.planner.manifest
        self._threads = {
            kind: ThreadPoolExecutor(1, f"mtid-{kind}")
            for kind in ("plans", "routes", "pictures", "frames")
        }

    async def health(self) -> Health:
        """The planner is loaded and warm whenever this answers."""
        camera = self._camera_state() if self._manifest.encoder else None
        return Health(True, self._planner.backend, self._planner.precision, camera)

    async def model(self) -> Model:
        """The names and sizes that requests must use."""
        manifest, routes = self._manifest, "guide" in self._manifest.graphs
        return Model(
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

    async def plan(self, body: PlanRequest) -> Response:
        """Exactly as many steps as the horizon, between two observations."""
        if isinstance(body.goal, str | None):
            raise InputError(
                "goal must be numbers or a picture. Ask /route for the way to a step's name, or to "
                "the end of the task."
            )
        return await self._answer("plans", self._planner.plan, body)

    async def route(self, body: RouteRequest) -> Response:
        """What is left to do. The request holds the whole history; the session plays no part."""
        return await self._answer("routes", self._planner.route, body)

    async def add_frame(
        self,
        request: Request,
        timestamp: Annotated[float, Query(description="When the frame was taken, in seconds.")],
    ) -> CameraState:
        """Add a frame of the camera, as a JPEG or PNG file."""
        content = await request.body()

        def add() -> None:
            frame = decode_picture(content, "The frame", max_pixels=MAX_FRAME_PIXELS)
            self._session.add_frame(frame, timestamp)

        await self._on("frames", add)
        return self._camera_state()

    async def progress(self) -> Response:
        """The goal, task and history that /session/route uses."""
        run = self._session.progress
        goal = run.goal if isinstance(run.goal, str | None) else run.goal.tolist()
        return reply(vars(run) | {"goal": goal})

    async def reset(self, body: SessionSettings) -> Response:
        """Begin a run. An empty object means no goal, and nothing done or avoided."""
        self._session.reset(**await self._arguments(body))
        return await self.progress()

    async def mark_done(self, body: Step) -> Response:
        """Add a step to the history."""
        self._session.mark_done(body.step)
        return await self.progress()

    async def avoid(self, body: Step) -> Response:
        """Keep a step out of every route until the next run."""
        self._session.avoid(body.step)
        return await self.progress()

    async def session_route(self, body: SessionRouteRequest) -> Response:
        """What is left of the session's run, by default from the camera's scene."""
        return await self._answer("routes", self._session.route, body)

    async def _answer(self, kind: str, ask: Callable[..., Any], body: object) -> Response:
        arguments = await self._arguments(body)
        start = arguments.pop("start")

        def answer() -> Any:
            if isinstance(start, str):  # looked at when its turn comes, not when it was asked for
                return self._session.from_camera(lambda scene: ask(scene, **arguments))
            return ask(start, **arguments)

        return reply(as_json(await self._on(kind, answer), self._planner))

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
        try:
            content = base64.b64decode("".join(picture.picture.split()), validate=True)
        except ValueError:
            raise InputError(
                f"{name}.picture must be a JPEG or PNG file's bytes in base64. The service reads "
                "no path or URL."
            ) from None
        size, limit = encoder.preprocessing.size, MAX_PICTURE_PIXELS
        return vision.picture(decode_picture(content, f"{name}.picture", size, limit))

    def _camera_state(self) -> CameraState:
        camera = self._session.camera
        problem, age = camera.problem, camera.age
        return CameraState(problem is None, age if math.isfinite(age) else None, problem)

    async def _on(self, kind: str, work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(self._threads[kind].submit(work, *arguments))


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}. /openapi.json describes the service."
        return reply({"error": message}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):  # FastAPI reads nothing but this parameter
        error = InputError("Give the frame's time in seconds, as in /frames?timestamp=12.5.")
    status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
    if status == 500:
        log.error("%s failed: %s", request.scope["path"], error)
    return reply({"error": str(error)}, status)
