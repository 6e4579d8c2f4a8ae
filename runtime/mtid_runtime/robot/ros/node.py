"""A ROS 2 node around a `Session`. It keeps to the calls that rclpy has in Humble."""

import json
import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import String
from std_srvs.srv import Trigger

from mtid_runtime.core.text import printable
from mtid_runtime.errors import CameraError, InputError, MtidError
from mtid_runtime.planner import Planner
from mtid_runtime.report import as_json
from mtid_runtime.robot.ros.images import image_pixels
from mtid_runtime.robot.session import NEW_RUN, Session
from mtid_runtime.routing.route import Route
from mtid_runtime.vision.rolling import MAX_AGE

OK, WARN = DiagnosticStatus.OK, DiagnosticStatus.WARN
ERROR, STALE = DiagnosticStatus.ERROR, DiagnosticStatus.STALE

_QUEUE = 100  # of commands; a step reported as done must not be lost
_RATES = (0.1, 100)
_FIXED = {
    "rate": (2.0, "Routes and diagnostics per second."),
    "max_age": (MAX_AGE, "Seconds without a frame after which the camera is stale."),
    "goal_picture": ("", "A picture file of the goal, used while `goal` is empty."),
    "familiar_only": (False, "Publish no next step from an unfamiliar scene."),
}
_RUN = {  # one for each field of a `Run`
    "goal": ("", "The name of the last step; empty for the end of the task."),
    "task": ("", "The task; empty to have it recognised."),
    "done": ("", "The names of the steps that are done when a run begins."),
    "avoid": ("", "The names of the steps that no route may hold."),
}


class RouteNode:
    """Gives an rclpy node its topics, parameters and service. Spin the node inside `with`.

    Routes are made on a thread of their own, so the executor is always free for the next frame.
    """

    def __init__(self, node: Any, planner: Planner) -> None:
        self._node, self._planner = node, planner
        fixed = self._declare(_FIXED, read_only=True)
        self._declare(_RUN, read_only=False)
        rate, self._familiar_only = fixed["rate"], fixed["familiar_only"]
        if not (isinstance(rate, int | float) and _RATES[0] <= rate <= _RATES[1]):
            raise InputError(
                f"rate must be from {_RATES[0]} to {_RATES[1]} a second, not {rate!r}."
            )
        if not isinstance(self._familiar_only, bool):
            raise InputError(f"familiar_only must be true or false, not {self._familiar_only!r}.")
        vision, picture = planner.vision, fixed["goal_picture"]
        self._goal_picture = vision.picture(str(picture)) if picture else None
        self._session = Session(planner, max_age=fixed["max_age"])
        self._reset()  # refuses a bundle without a guide, and names that it does not know
        self._refused: dict[str, str] = {}  # by topic, until a message on it is accepted
        self._wake, self._stopping = threading.Event(), False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=[1 / rate], name="mtid-routes")

        self._routes = node.create_publisher(String, "~/route", 1)
        self._next_steps = node.create_publisher(String, "~/next_step", 1)
        self._diagnostics = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        session = self._session
        for kind, topic in ((Image, "image"), (CompressedImage, "image/compressed")):
            on_frame = partial(self._guarded, "image", self._add_frame)
            node.create_subscription(kind, topic, on_frame, qos_profile_sensor_data)
        commands: dict[str, tuple[Any, Callable[[Any], None]]] = {
            "done": (String, lambda step: session.mark_done(step.data)),
            "avoid": (String, lambda step: session.avoid(step.data)),
            "goal": (String, lambda step: session.update(goal=self._setting("goal", step.data))),
            "goal_image": (
                Image,
                lambda image: session.update(goal=vision.picture(image_pixels(image))),
            ),
        }
        for name, (kind, act) in commands.items():
            node.create_subscription(kind, f"~/{name}", partial(self._command, name, act), _QUEUE)
        node.create_service(Trigger, "~/reset", self._on_reset)
        node.add_on_set_parameters_callback(self._on_parameters)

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

    def _reset(self) -> None:
        values = {name: self._node.get_parameter(name).value for name in _RUN}
        self._session.reset(**{name: self._setting(name, value) for name, value in values.items()})

    def _on_reset(self, _: Any, response: Any) -> Any:
        self._reset()
        self._refused.clear()
        self._wake.set()
        response.success, response.message = True, "A new run has begun."
        return response

    def _on_parameters(self, parameters: list[Any]) -> Any:
        try:
            changes = {p.name: self._setting(p.name, p.value) for p in parameters if p.name in _RUN}
            self._session.update(**changes)
        except InputError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self._wake.set()
        return SetParametersResult(successful=True)

    def _add_frame(self, image: Any) -> None:
        stamp = image.header.stamp
        if stamp.sec == stamp.nanosec == 0 and self._session.camera.age < math.inf:
            raise InputError("The header's stamp is zero. Set it to the time of the frame.")
        self._session.add_frame(image_pixels(image), stamp.sec + stamp.nanosec / 1e9)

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
                self._publish_diagnostics(*self._publish_route())
                self._wake.wait(period)
                self._wake.clear()
        except Exception as error:
            if self._node.context.ok():  # or a signal has shut ROS down under a publisher
                self._failure = error
                self._node.context.try_shutdown()  # a node that has gone silent must not look alive

    def _publish_route(self) -> tuple[bytes, str]:
        """Returns the level and the message of the route's diagnostic."""
        progress = self._session.progress
        try:
            route = self._session.route()
        except MtidError as error:
            return WARN if isinstance(error, CameraError) else ERROR, f"No route. {error}"
        # A command that came meanwhile has outdated this route, and has asked for the next.
        if self._session.progress is progress:
            report = as_json(route, self._planner) | {
                "done": progress.done,
                "avoid": progress.avoid,
            }
            self._routes.publish(String(data=json.dumps(report)))
            if route.familiar or not self._familiar_only:
                self._next_steps.publish(String(data=route.steps[0] if route.steps else ""))
        return _verdict(route)

    def _publish_diagnostics(self, route_level: bytes, route_message: str) -> None:
        camera, refused = self._session.camera, self._refused.copy()
        age, problem, bad_image = camera.age, camera.problem, refused.pop("image", None)
        level = OK if problem is None else STALE if age > (camera.max_age or math.inf) else WARN
        if bad_image:
            level, problem = ERROR, bad_image
        elif age == math.inf:
            problem = "No frame has arrived. Remap `image` or `image/compressed` to the camera."
        mistakes = " ".join(f"{topic}: {message}" for topic, message in refused.items())
        report = DiagnosticArray()
        report.header.stamp = self._node.get_clock().now().to_msg()
        report.status = [
            self._status("camera", level, problem or "Live.", age=f"{age:.2f}"),
            self._status("route", route_level, route_message),
            self._status("commands", ERROR if mistakes else OK, mistakes or "All accepted."),
        ]
        self._diagnostics.publish(report)

    def _status(self, part: str, level: bytes, message: str, **values: str) -> Any:
        return DiagnosticStatus(
            level=level,
            name=f"{self._node.get_name()}: {part}",
            message=message,
            hardware_id=f"{self._planner.backend} {self._planner.precision}",
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )


def _verdict(route: Route) -> tuple[bytes, str]:
    if not route.familiar:
        return WARN, "The scene is unfamiliar: it, or the goal, is unlike the training data."
    return OK, "Finished." if route.finished else f"Next: {route.steps[0]}"
