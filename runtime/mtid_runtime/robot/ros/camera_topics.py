"""Subscribe to a camera as reliably as it publishes.

A raw frame takes many packets, and best-effort delivery loses it with any one of them. A reliable
subscription, though, gets nothing from a best-effort publisher.
"""

from collections.abc import Callable
from typing import Any

from rclpy.clock import Clock, ClockType
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image

_DEPTH = 5  # frames; a longer queue would only make them older
_CHECK_EVERY = 0.25  # seconds
_TOPICS = {"image": Image, "image/compressed": CompressedImage}


class CameraTopics:
    """`image` and `image/compressed`, each reliable unless one of its publishers is not."""

    def __init__(self, node: Any, on_image: Callable[[Any], None]) -> None:
        self._node, self._on_image = node, on_image
        self._subscriptions: dict[str, Any] = {}
        self._match_publishers()
        steady = Clock(clock_type=ClockType.STEADY_TIME)  # simulated time may stand still
        node.create_timer(_CHECK_EVERY, self._match_publishers, clock=steady)

    def _match_publishers(self) -> None:
        node = self._node
        for topic, kind in _TOPICS.items():
            publishers = node.get_publishers_info_by_topic(topic)
            offered = [publisher.qos_profile.reliability for publisher in publishers]
            wanted = ReliabilityPolicy.RELIABLE
            if ReliabilityPolicy.BEST_EFFORT in offered:
                wanted = ReliabilityPolicy.BEST_EFFORT
            if (old := self._subscriptions.get(topic)) is not None:
                if not offered or old.qos_profile.reliability == wanted:
                    continue
                node.destroy_subscription(old)
            qos = QoSProfile(depth=_DEPTH, reliability=wanted)
            self._subscriptions[topic] = node.create_subscription(kind, topic, self._on_image, qos)
