"""`mtid-ros` as a process, driven through real rclpy with discovery on loopback."""

import json
import os
import signal
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from mtid_runtime import Belief, Route
from tests.robot.blocks import STEPS, TASK, picture_file, running, stretches
from tests.videos import jpeg, noisy, plain
from tests.waiting import wait_for

rclpy = pytest.importorskip(
    "rclpy", reason="needs ROS 2, or the wheels that .ci/run installs", exc_type=ImportError
)

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus  # noqa: E402
from rcl_interfaces.srv import SetParameters  # noqa: E402
from rclpy.parameter import Parameter  # noqa: E402
from rclpy.qos import ReliabilityPolicy, qos_profile_sensor_data  # noqa: E402
from sensor_msgs.msg import CompressedImage, Image  # noqa: E402
from std_msgs.msg import String  # noqa: E402
from std_srvs.srv import Trigger  # noqa: E402

NAMESPACE = f"/test{os.getpid()}"


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch, tmp_path):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_LOCALHOST_ONLY", "1")  # Humble's name for it
    monkeypatch.delenv("ROS_STATIC_PEERS", raising=False)
    monkeypatch.setenv("ROS_DOMAIN_ID", str(1 + os.getpid() % 100))
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path))
    rclpy.init(signal_handler_options=rclpy.SignalHandlerOptions.NO)
    yield
    rclpy.shutdown()


class Robot:
    """The other side: a camera, and the code that carries steps out."""

    def __init__(self):
        self.node = node = rclpy.create_node("robot", namespace=NAMESPACE)
        self.routes, self.steps, self.reports, self.beliefs = [], [], [], []
        self.seconds = 100.0
        listen = node.create_subscription
        listen(String, "mtid/route", lambda text: self.routes.append(json.loads(text.data)), 100)
        listen(String, "mtid/next_step", lambda text: self.steps.append(text.data), 100)
        listen(String, "mtid/belief", lambda text: self.beliefs.append(json.loads(text.data)), 100)
        listen(DiagnosticArray, "diagnostics", self.reports.append, 100)
        self.publishers = {
            "camera": node.create_publisher(Image, "camera", 10),
            "png": node.create_publisher(CompressedImage, "png", qos_profile_sensor_data),
            "goal_image": node.create_publisher(Image, "mtid/goal_image", 10),
        }
        for name in ("begin", "done", "avoid", "skip", "goal"):
            self.publishers[name] = node.create_publisher(String, f"mtid/{name}", 10)
        self.until(lambda: all(p.get_subscription_count() for p in self.publishers.values()))

    def until(self, condition, showing=None, **how):
        def turn():
            if showing is not None:
                self.show(showing, **how)
            for _ in range(5):
                rclpy.spin_once(self.node, timeout_sec=0)
            return condition()

        return wait_for(turn, 120)

    def show(self, frame, topic="camera", encoding="bgr8"):
        frame, (height, width) = noisy(frame), frame.shape[:2]
        if topic == "png":
            message = CompressedImage(format=encoding)
            half = encoding == "jpeg"
            message.data.frombytes(
                jpeg(frame)[:-500] + b"\xff\xd9" if half else picture_file(frame)
            )
        else:
            message = Image(height=height, width=width, encoding=encoding, step=3 * width + 4)
            rows = frame[..., ::-1].reshape(height, -1)
            message.data.frombytes(np.pad(rows, ((0, 0), (0, 4))).tobytes())
        self.seconds += 0.2
        stamp = message.header.stamp
        stamp.sec, stamp.nanosec = divmod(round(1e9 * self.seconds), 10**9)
        self.publishers[topic].publish(message)
        time.sleep(0.02)

    def reliabilities(self, topic):
        subscribers = self.node.get_subscriptions_info_by_topic(topic)
        return [subscriber.qos_profile.reliability for subscriber in subscribers]

    def tell(self, topic, text):
        self.publishers[topic].publish(String(data=text))

    def call(self, kind, name, **fields):
        client = self.node.create_client(kind, f"mtid/{name}")
        self.until(client.service_is_ready)
        future = client.call_async(kind.Request(**fields))
        self.until(future.done)
        return future.result()

    def set(self, name, value):
        parameters = [Parameter(name, value=value).to_parameter_msg()]
        return self.call(SetParameters, "set_parameters", parameters=parameters).results[0]

    def reported(self, part, level, words, **how):
        self.reports.clear()

        def found():
            statuses = (status for report in self.reports for status in report.status)
            wanted = (f"mtid: {part}", level)
            return [s for s in statuses if (s.name, s.level) == wanted and words in s.message]

        return {pair.key: pair.value for pair in self.until(found, **how)[-1].values}

    def routed(self, frame, topic="camera", **fields):
        """The first route from now on that has these fields."""
        self.routes.clear()

        def found():
            return next((r for r in self.routes if fields.items() <= r.items()), None)

        return self.until(found, frame, topic=topic)


@contextmanager
def node_process(bundle, parameter, *flags):
    remaps = [f"__ns:={NAMESPACE}", "image:=camera", "image/compressed:=png"]
    remaps.append("/diagnostics:=diagnostics")
    options = [word for remap in remaps for word in ("-r", remap)]
    options += ["-p", "rate:=20", "-p", f"task:={TASK}", "-p", parameter]
    flags = ("--backend", "onnxruntime", *flags)
    with running("ros", bundle.root, "--ros-args", *options, "--", *flags) as process:
        yield process


def test_a_robot_follows_the_routes_to_the_end(blocks_bundle):
    with node_process(blocks_bundle, "max_age:=2") as process:
        robot = Robot()
        for topic, wanted in (("camera", "RELIABLE"), ("png", "BEST_EFFORT")):
            robot.until(lambda t=topic, w=wanted: robot.reliabilities(t) == [ReliabilityPolicy[w]])
        follow(robot)
        stop_the_camera(robot)
        give_commands(robot)
        make_mistakes(robot)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 0 and "Traceback" not in process.stderr.read()


def follow(robot):
    robot.reported("camera", DiagnosticStatus.STALE, "No frame")
    for number, stretch in enumerate(stretches()):
        topic = "png" if number % 2 else "camera"
        for frame, _ in stretch:
            robot.show(frame, topic)
        robot.routed(frame, topic, done=STEPS[:number], steps=STEPS[number:], finished=number == 3)
        step = [*STEPS, ""][number]
        robot.until(lambda step=step: robot.steps[-1:] == [step], frame, topic=topic)
        if step:
            robot.tell("done", robot.steps[-1])


def stop_the_camera(robot):
    robot.reported("camera", DiagnosticStatus.STALE, "stale")
    assert_silent(robot, robot.routes, robot.steps)


def assert_silent(robot, *topics, showing=None):
    """Ten reports in a row must come with no message. Those sent earlier may arrive first."""
    robot.reports.clear()

    def silent():
        if any(topics):
            for messages in (robot.reports, *topics):
                messages.clear()
        return len(robot.reports) >= 10

    robot.until(silent, showing)


def give_commands(robot):
    start = stretches()[0][-1][0]
    assert robot.call(Trigger, "reset").success
    robot.tell("goal", STEPS[1])
    robot.routed(start, done=[], steps=STEPS[:2])
    robot.show(stretches()[1][-1][0], "goal_image")
    robot.routed(start, steps=STEPS[:1])
    robot.tell("goal", "")
    robot.tell("avoid", STEPS[1])
    robot.routed(start, avoid=[STEPS[1]], steps=STEPS[:1], blocked=STEPS[1:])
    assert robot.set("done", STEPS[:1]).successful
    robot.routed(start, done=STEPS[:1], steps=[], finished=False)
    robot.reported("route", DiagnosticStatus.ERROR, "Nothing can be done", showing=start)
    assert_silent(robot, robot.steps, showing=start)
    robot.tell("skip", STEPS[1])
    robot.routed(start, skip=[STEPS[1]], steps=STEPS[2:], blocked=[])
    assert robot.call(Trigger, "reset").success  # back to the parameters
    robot.routed(start, done=STEPS[:1], avoid=[])


def make_mistakes(robot):
    assert "stack red" in robot.set("goal", "stack rde").reason
    robot.tell("done", "stack rde")
    robot.reported("commands", DiagnosticStatus.ERROR, "stack red")
    robot.reported("route", DiagnosticStatus.WARN, "unfamiliar", showing=plain(0))
    for _ in range(20):
        robot.show(plain(0))
    robot.routed(plain(0), familiar=False)
    assert_silent(robot, robot.steps, showing=plain(0))
    robot.reported("camera", DiagnosticStatus.ERROR, "32FC1", showing=plain(0), encoding="32FC1")
    robot.reported("camera", DiagnosticStatus.ERROR, "16:9", showing=plain(0, (36, 64)))
    start = stretches()[0][0][0]
    robot.reported("camera", DiagnosticStatus.OK, "Live", showing=start)
    half = {"showing": start, "topic": "png", "encoding": "jpeg"}
    assert int(robot.reported("camera", DiagnosticStatus.STALE, "damaged", **half)["dropped"]) > 0


def test_a_followed_run_is_back_after_a_kill(blocks_bundle, tmp_path):
    options = (blocks_bundle, "follow:=true", "--journal", tmp_path / "journal")
    done = json.dumps({"step": STEPS[1], "id": "second"})

    def believed(showing=None, **fields):
        robot.beliefs.clear()
        robot.until(lambda: any(fields.items() <= one.items() for one in robot.beliefs), showing)

    with node_process(*options):
        robot = Robot()
        for frame, _ in stretches()[0] + stretches()[1]:
            robot.show(frame)
        believed(frame, current=STEPS[0], live=True)
        robot.reported("belief", DiagnosticStatus.OK, STEPS[0], showing=frame)
        robot.tell("begin", STEPS[1])
        believed(current=STEPS[1], done=STEPS[:1])
        robot.tell("begin", "")
        believed(current=None, done=STEPS[:1])
        robot.tell("done", done)
        believed(done=STEPS[:2])
    with node_process(*options):
        robot.reported("journal", DiagnosticStatus.OK, "resumed")
        believed(done=STEPS[:2], live=False)
        robot.reported("belief", DiagnosticStatus.STALE, "not ready")
        robot.tell("done", done)  # sent again, since the node died
        robot.routed(stretches()[2][-1][0], done=STEPS[1:2], steps=STEPS[2:])
        assert robot.call(Trigger, "reset").success
        believed(done=[])


def test_a_follower_that_doubts_gives_no_next_step():
    from mtid_runtime.robot.ros.diagnostics import why_withheld

    def withheld(sureness, on_task=True, follow=True):
        finished = Route(TASK, [], [], True, sureness, sureness, True, [])
        belief = Belief(TASK, None, STEPS, 1.0, 1.0, True, on_task) if follow else None
        return why_withheld(finished, SimpleNamespace(belief=belief))

    assert withheld(0.6) is None and withheld(0.4, follow=False) is None
    assert "in doubt" in withheld(0.4).message and "no longer fits" in withheld(1, False).message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("-p", "goal:=stack rde"), "stack red"),
        (("-p", "rate:=0"), "rate"),
        (("-p", "follow:=maybe"), "true or false"),
        (("-r",), "--ros-args"),
        (("--backend", "onnxruntime"), "go before --ros-args"),
    ],
)
def test_a_mistake_at_the_start_gets_one_message(blocks_bundle, arguments, words):
    with running("ros", blocks_bundle.root, "--ros-args", *arguments) as process:
        message = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "Traceback" not in message
    assert words in message.partition("Error: ")[2]
