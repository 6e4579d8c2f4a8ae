"""What the node says on /diagnostics about each of its parts."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue

from mtid_runtime.errors import CameraError, MtidError, NoRunError
from mtid_runtime.robot.session import Session
from mtid_runtime.routing.route import Route

OK, WARN = DiagnosticStatus.OK, DiagnosticStatus.WARN
ERROR, STALE = DiagnosticStatus.ERROR, DiagnosticStatus.STALE

_SURE_END = 0.5  # the `next_confidence` from which a follower's "finished" is passed on


class _State(NamedTuple):
    level: bytes
    message: str
    values: Mapping[str, object] = {}


def diagnose(
    node: Any, session: Session, outcome: Route | MtidError, refused: Mapping[str, str]
) -> Any:
    """`outcome` is the last attempt at a route; `refused` has each topic's last bad message."""
    mistakes = " ".join(f"{topic}: {why}" for topic, why in refused.items() if topic != "image")
    states = {
        "camera": _camera(session, refused.get("image")),
        "route": _route(session, outcome),
        "commands": _State(ERROR, mistakes) if mistakes else _State(OK, "All accepted."),
        "belief": _belief(session),
        "journal": _journal(session),
    }
    report = DiagnosticArray()
    report.header.stamp = node.get_clock().now().to_msg()
    report.status = [
        DiagnosticStatus(
            level=state.level,
            name=f"{node.get_name()}: {part}",
            message=state.message,
            hardware_id=f"{session.planner.backend} {session.planner.precision}",
            values=[KeyValue(key=key, value=str(value)) for key, value in state.values.items()],
        )
        for part, state in states.items()
        if state is not None
    ]
    return report


def why_withheld(route: Route, session: Session) -> _State | None:
    """Why a route gives nothing for ~/next_step, which has no room for a doubt."""
    if not route.familiar:
        return _State(
            WARN, "The scene is unfamiliar: it, or the goal, is unlike the training data."
        )
    if (belief := session.belief) is not None:
        if not belief.on_task:
            return _State(WARN, f"What the camera shows no longer fits {belief.task}.")
        if route.finished and route.next_confidence < _SURE_END:
            return _State(WARN, "The job may be finished, but the camera leaves that in doubt.")
    if not (route.finished or route.steps):
        return _State(ERROR, f"Nothing can be done.{_blocked(route)}")
    return None


def _blocked(route: Route) -> str:
    return f" These steps are blocked: {', '.join(route.blocked)}." if route.blocked else ""


def _camera(session: Session, refusal: str | None) -> _State:
    camera = session.camera
    age, problem = camera.age, camera.problem
    values = {"age": f"{age:.2f}", "dropped": camera.dropped}
    if refusal:
        return _State(ERROR, refusal, values)
    if problem is None:
        return _State(OK, "Live.", values)
    if age == math.inf and not camera.dropped:
        problem = "No frame has arrived. Remap `image` or `image/compressed` to the camera."
    stale = age == math.inf or age > (camera.max_age or math.inf)
    return _State(STALE if stale else WARN, problem, values)


def _route(session: Session, route: Route | MtidError) -> _State:
    if isinstance(route, NoRunError):
        return _State(ERROR, f"No route. {session.not_resumed} Call ~/reset to begin a run.")
    if isinstance(route, MtidError):
        return _State(WARN if isinstance(route, CameraError) else ERROR, f"No route. {route}")
    if (withheld := why_withheld(route, session)) is not None:
        return withheld
    if route.finished:
        return _State(OK, "Finished.")
    values = {"next_confidence": f"{route.next_confidence:.2f}"}
    return _State(
        WARN if route.blocked else OK, f"Next: {route.steps[0]}.{_blocked(route)}", values
    )


def _belief(session: Session) -> _State | None:
    if (belief := session.belief) is None:
        return None
    values = {
        "task": belief.task,
        "done": len(belief.done),
        "confidence": f"{belief.confidence:.2f}",
    }
    if not session.live:
        return _State(STALE, "The camera is not ready, so steps may be passing unseen.", values)
    if not belief.familiar:
        return _State(WARN, "The scene is unfamiliar, so it adds no evidence.", values)
    if not belief.on_task:
        return _State(WARN, f"What the camera shows no longer fits {belief.task}.", values)
    doing = "Between steps." if belief.current is None else f"Under way: {belief.current}."
    return _State(OK, doing, values)


def _journal(session: Session) -> _State | None:
    if session.journal is None:
        return None
    if problem := session.journal.problem:
        return _State(ERROR, problem)
    if session.not_resumed:
        return _State(WARN, session.not_resumed)
    return _State(OK, "Recording a resumed run." if session.resumed else "Recording.")
