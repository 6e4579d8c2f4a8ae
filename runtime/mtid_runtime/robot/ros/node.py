"""A ROS 2 node around a `Session`. It keeps to the calls that rclpy has in Humble."""

import dataclasses
import json
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from sensor_msgs.msg import Image
from std_msgs.msg import String
from std_srvs.srv import Trigger

from mtid_runtime.core.text import printable
from mtid_runtime.errors import DamagedPictureError, InputError, MtidError
from mtid_runtime.planner import Planner
from mtid_runtime.report import as_json
from mtid_runtime.robot.journal.writer import Journal
from mtid_runtime.robot.ros.camera_topics import CameraTopics
from mtid_runtime.robot.ros.diagnostics import diagnose, why_withheld
from mtid_runtime.robot.ros.images import image_pixels
from mtid_runtime.robot.run_state import NEW_RUN
from mtid_runtime.robot.session import Session
from mtid_runtime.routing.route import Route
from mtid_runtime.vision.rolling import MAX_AGE

_QUEUE = 100  # of commands; a step reported as done must not be lost
_RATES = (0.1, 100)
_FIXED = {
    "rate": (2.0, "Routes and diagnostics per second."),
    "max_age": (MAX_AGE, "Seconds of silence or lag after which the camera is stale."),
    "noiseless": (False, "The camera is a simulator's, so identical frames are no fault."),
    "goal_picture": ("", "A picture file of the goal, used while `goal` is empty."),
    "follow": (False, "Tell from the camera which steps are done."),
    "join": (False, "With `follow`: a run joins its job at an unknown point, and ignores `done`."),
}
_RUN = {  # one for each field of a `Run`
    "goal": ("", "The name of the last step; empty for the end of the task."),
    "task": ("", "The task; empty to have it recognised."),
    "done": ("", "The names of the steps that are done when a run begins."),
    "avoid": ("", "The names of the steps that cannot be done."),
    "skip": ("", "The names of the steps that count as met, though not done."),
}


class RouteNode:
    """Gives an rclpy node its topics, parameters and service. Spin the node inside `with`.

    Routes are made on a thread of their own, so the executor is always free for the next frame.
    """

    def __init__(self, node: Any, planner: Planner, journal: Journal | None = None) -> None:
        self._node, self._planner = node, planner
        fixed = self._declare(_FIXED, read_only=True)
        self._declare(_RUN, read_only=False)
        _check(fixed)
        vision, picture, self._join = planner.vision, fixed["goal_picture"], fixed["join"]
        self._goal_picture = vision.picture(str(picture)) if picture else None
        self._refused: dict[str, str] = {}  # by topic, until a message on it is accepted
        self._wake, self._stopping = threading.Event(), False
        self._failure: Exception | None = None
        period = 1 / fixed["rate"]
        self._thread = threading.Thread(target=self._run, args=[period], name="mtid-routes")
        simulated = node.get_parameter("use_sim_time").value
        with ExitStack() as stack:
            self._session = session = stack.enter_context(
                Session(
                    planner,
                    max_age=fixed["max_age"],
                    noiseless=fixed["noiseless"],
                    clock=(lambda: node.get_clock().now().nanoseconds / 1e9) if simulated else None,
                    follow=fixed["follow"],
                    journal=journal,
                    wait_for_reset=True,
                )
            )
            self._camera = session.camera  # refuses a model that looks ahead
            settings = self._checked(self._new_run())
            if session.resumed:
                node.get_logger().info("Resumed the journal's run. Call ~/reset for a new one.")
            elif session.not_resumed:
                node.get_logger().error(printable(f"{session.not_resumed} Call ~/reset."))
            else:
                session.reset(**settings)
            self._connect()
            stack.pop_all()

    def __enter__(self) -> "RouteNode":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join()
        self._session.close()
        if self._failure is not None:
            raise self._failure

    def _connect(self) -> None:
        node, session, vision = self._node, self._session, self._planner.vision
        self._routes = node.create_publisher(String, "~/route", 1)
        self._next_steps = node.create_publisher(String, "~/next_step", 1)
        self._beliefs = node.create_publisher(String, "~/belief", 1)
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._topics = CameraTopics(node, partial(self._guarded, "image", self._add_frame))
        commands: dict[str, tuple[Any, Callable[[Any], None]]] = {
            "begin": (String, lambda text: session.begin(**_step(text.data or None))),
            "done": (String, lambda text: session.mark_done(**_step(text.data))),
            "avoid": (String, lambda text: session.avoid(**_step(text.data))),
            "skip": (String, lambda text: session.skip(**_step(text.data))),
            "goal": (String, lambda text: session.update(goal=self._setting("goal", text.data))),
            "goal_image": (
                Image,
                lambda image: session.update(goal=vision.picture(image_pixels(image))),
            ),
        }
        for name, (kind, act) in commands.items():
            node.create_subscription(kind, f"~/{name}", partial(self._command, name, act), _QUEUE)
        node.create_service(Trigger, "~/reset", self._on_reset)
        node.add_on_set_parameters_callback(self._on_parameters)

    def _declare(self, table: dict[str, Any], read_only: bool) -> dict[str, Any]:
        """Types are dynamic, so that `rate:=5` and an empty list are accepted."""
        values = {}
        for name, (default, meaning) in table.items():
            about = ParameterDescriptor(
                description=meaning, read_only=read_only, dynamic_typing=True
            )
            values[name] = self._node.declare_parameter(name, default, about).value
        return values

    def _setting(self, name: str, value: Any) -> Any:
        """A parameter as `Session` takes it. YAML reads a name such as 12 as a number."""
        items = [value] if isinstance(value, str | int | float | None) else list(value)
        names = [str(item) for item in items if item not in ("", None)]
        if isinstance(getattr(NEW_RUN, name), tuple):
            return names
        if len(names) > 1:
            raise InputError(f"{name} must be one name, not {names}.")
        return names[0] if names else self._goal_picture if name == "goal" else None

    def _new_run(self) -> dict[str, Any]:
        run = {name: self._setting(name, self._node.get_parameter(name).value) for name in _RUN}
        return run | {"done": None} if self._join else run

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Refuse a bundle without a guide, and unknown names, even if no run takes them yet."""
        self._planner.router.queries.change(NEW_RUN, **settings)
        return settings

    def _on_reset(self, _: Any, response: Any) -> Any:
        try:
            self._session.reset(**self._new_run())
        except MtidError as error:
            response.success, response.message = False, str(error)
            return response
        self._refused.clear()
        self._wake.set()
        response.success, response.message = True, "A new run has begun."
        return response

    def _on_parameters(self, parameters: list[Any]) -> Any:
        try:
            changes = {p.name: self._setting(p.name, p.value) for p in parameters if p.name in _RUN}
            if self._checked(changes) and self._session.running:
                self._session.update(**changes)
        except MtidError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self._wake.set()
        return SetParametersResult(successful=True)

    def _add_frame(self, image: Any) -> None:
        try:
            pixels = image_pixels(image)
        except DamagedPictureError as error:
            self._camera.drop(str(error))
            return
        stamp, source = image.header.stamp, image.header.frame_id
        self._session.add_frame(pixels, stamp.sec + stamp.nanosec / 1e9, source=source)

    def _command(self, topic: str, act: Callable[[Any], None], message: Any) -> None:
        self._guarded(topic, act, message)
        self._wake.set()

    def _guarded(self, topic: str, act: Callable[[Any], None], message: Any) -> None:
        """A topic has no reply, so a bad message goes to the log and to the diagnostics."""
        try:
            act(message)
        except MtidError as error:
            if self._refused.get(topic) != str(error):
                self._node.get_logger().error(printable(f"{topic}: {error}"))
            self._refused[topic] = str(error)
        else:
            self._refused.pop(topic, None)

    def _run(self, period: float) -> None:
        try:
            while not self._stopping:
                outcome = self._publish_route()
                self._publish_belief()
                report = diagnose(self._node, self._session, outcome, self._refused.copy())
                self._diagnostics.publish(report)
                self._wake.wait(period)
                self._wake.clear()
        except Exception as error:
            if self._node.context.ok():  # or a signal has shut ROS down under a publisher
                self._failure = error
                self._node.context.try_shutdown()  # a node that has gone silent must not look alive

    def _publish_route(self) -> Route | MtidError:
        session, told = self._session, self._session.progress
        try:
            route = session.route()
        except MtidError as error:
            return error
        # A command that came meanwhile has outdated this route, and has asked for the next.
        if session.progress is told:
            report = as_json(route, self._planner)
            report |= {"done": told.done, "avoid": told.avoid, "skip": told.skip}
            self._routes.publish(String(data=json.dumps(report)))
            if why_withheld(route, session) is None:
                self._next_steps.publish(String(data="" if route.finished else route.steps[0]))
        return route

    def _publish_belief(self) -> None:
        if (belief := self._session.belief) is not None:
            report = dataclasses.asdict(belief) | {"live": self._session.live}
            self._beliefs.publish(String(data=json.dumps(report)))


def _check(fixed: dict[str, Any]) -> None:
    rate = fixed["rate"]
    if not (isinstance(rate, int | float) and _RATES[0] <= rate <= _RATES[1]):
        raise InputError(f"rate must be from {_RATES[0]} to {_RATES[1]} a second, not {rate!r}.")
    for name, value in fixed.items():
        if isinstance(_FIXED[name][0], bool) and not isinstance(value, bool):
            raise InputError(f"{name} must be true or false, not {value!r}.")
    if fixed["join"] and not fixed["follow"]:
        raise InputError("join needs follow:=true, since only the camera can tell what is done.")


def _step(text: str | None) -> dict[str, Any]:
    """A step's name, or JSON that also gives an id, so that the message may be sent again."""
    try:
        fields = json.loads(text) if text and text.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        fields = None
    if fields is None:
        return {"step": text}
    if "step" not in fields or fields.keys() - {"step", "id"}:
        raise InputError('Send a step\'s name, or JSON such as {"step": "pour water", "id": "7"}.')
    return dict(fields)
