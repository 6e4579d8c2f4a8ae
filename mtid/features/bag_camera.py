"""A bag's topic of pictures as a source. The ROS node's own code decodes them."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

from mtid.features.source import ChoiceNeeded, Frame, RecordedFrames
from mtid.footage.bags import Bag
from mtid_runtime.core.arrays import Pixels
from mtid_runtime.core.progress import log
from mtid_runtime.errors import InputError
from mtid_runtime.robot.ros.images import holds_depths, image_pixels
from mtid_runtime.vision.pixels import as_rgb

_KINDS = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")
_STAND_INS = 2  # how many frames before a damaged one are tried in its place
_NAMED_SECONDS = 3


class BagCamera(RecordedFrames):
    def __init__(self, bag: Bag, topic: str | None) -> None:
        super().__init__(bag.path, str(bag))
        self._bag = bag
        self.camera = bag.topic_named(topic, "pictures", *_KINDS) if topic else _only_camera(bag)
        self._shown: Pixels | None = None
        self._problem = ""  # of the last frame that did not decode
        self._sampled = Counter[bool]()  # by whether they decoded

    def origin(self) -> tuple[list[Path], str]:
        return self._bag.files, ""

    def frames(self, size: int) -> Iterator[tuple[float, Frame]]:
        self._bag.warn_if_cut_off()
        self._shown, self._sampled = None, Counter()
        recent, intervals = deque[bytes](maxlen=1 + _STAND_INS), deque[float](maxlen=100)
        last, unusable, count = None, 0, 0
        for time, data in self._bag.messages(self.camera):
            count += 1
            if self._shown is None and not self._show(data):
                unusable += 1
                continue
            recent.appendleft(data)
            if last is not None:
                intervals.append(time - last)
            last = time
            yield time, partial(self._pixels, tuple(recent))
        if last is None or 2 * unusable > count or self._sampled[False] > self._sampled[True]:
            raise InputError(
                f"{self._bag}: most frames of {self.camera} cannot be read. {self._problem}"
            )
        self.duration = last + (median(intervals) if intervals else 0)
        if self._bag.duration > self.duration + _NAMED_SECONDS:
            self._notes.add(
                f"lasts {self._bag.duration:.1f} s, but {self.camera} stops at {last:.1f} s, and "
                "the rows end there"
            )

    def _pixels(self, newest_first: Sequence[bytes]) -> Pixels:
        """As on the robot, a damaged frame leaves an earlier one on show."""
        self._sampled[decoded := self._show(newest_first[0])] += 1
        for data in newest_first[1:]:
            decoded = decoded or self._show(data)
        assert self._shown is not None
        return self._shown

    def _show(self, data: bytes) -> bool:
        try:
            self._shown = as_rgb(image_pixels(self._bag.decode(self.camera, data)))
        except InputError as error:
            self._problem = str(error)
            self._notes.add(f"has damaged frames on {self.camera}, which were skipped")
            return False
        return True


def _only_camera(bag: Bag) -> str:
    topics = bag.topics(*_KINDS)
    if not topics:
        raise InputError(f"{bag} has no topic of Image or CompressedImage. {bag.describe_topics()}")
    if len(topics) == 1:
        return topics[0]
    cameras = [topic for topic in topics if not _is_depth(bag, topic)]
    if len(cameras) != 1:
        raise ChoiceNeeded(
            f"{bag} has several image topics: {', '.join(topics)}. Choose one with --topic."
        )
    log.info("%s: reading %s, since its other image topics hold depths.", bag, cameras[0])
    return cameras[0]


def _is_depth(bag: Bag, topic: str) -> bool:
    for _, data in bag.messages(topic):
        with suppress(InputError):
            return holds_depths(bag.decode(topic, data))
    return False
