"""The live camera: the rolling buffer, its background thread, gaps and staleness."""

import dataclasses
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtid_runtime import Planner
from mtid_runtime.bundle.encoder import Preprocessing
from mtid_runtime.errors import CameraError, EncoderError, InputError, PlanningError
from mtid_runtime.vision.observer import Observer
from mtid_runtime.vision.pixels import fit_frame
from mtid_runtime.vision.rolling import RollingBuffer
from mtid_runtime.vision.sampling import encode_rows
from tests.videos import plain
from tests.waiting import wait_for

IMAGES = Preprocessing(size=4)
CLIPS = Preprocessing(size=4, frames_per_second=4, clip_frames=8, layout="CTHW")


class Encoder:
    """Features are the pixels. It records each input's level, and waits while `go` is clear."""

    def __init__(self):
        self.seen, self.go, self.error = [], threading.Event(), None
        self.go.set()

    def __call__(self, pixels):
        self.seen += [round(255 * float(one.mean())) for one in pixels]
        assert self.go.wait(300)
        if self.error:
            raise self.error
        return pixels.reshape(len(pixels), -1)


@pytest.fixture(autouse=True)
def never_stale(monkeypatch):
    for module in ("stream", "rolling"):
        stopped = SimpleNamespace(monotonic=lambda: 0.0)
        monkeypatch.setattr(f"mtid_runtime.vision.{module}.time", stopped)


@pytest.fixture(scope="module")
def manifest(camera_bundle):
    return dataclasses.replace(camera_bundle.manifest, window="before")


@pytest.fixture
def vision(manifest):
    return Observer(manifest, Encoder())


def levels(observation):
    return np.rint(255 * observation[:, 0]).tolist()


def feed(buffer, first, last):
    """Two frames a second, whose level is their number."""
    for number in range(first, last):
        buffer.add(plain(number), number / 2)


def test_the_rolling_buffer_holds_the_last_three_seconds(vision):
    buffer, reused = vision.rolling_buffer(), plain(0)
    for index in range(181):
        assert buffer.ready == (index > 83)  # the last sample of three seconds is at 2.75 s
        reused[:] = 40 * (index // 30)
        buffer.add(reused, 100 + index / 30)
    buffer.add(plain(0), 105.9)  # late
    assert levels(buffer.observation()) == [120, 160, 200]
    buffer.clear()
    with pytest.raises(InputError, match="needs 3 s"):
        buffer.observation()


def test_observations_stay_consistent_while_another_thread_adds(vision):
    buffer, stop = vision.rolling_buffer(), threading.Event()
    for second in range(4):
        buffer.add(plain(second), second)

    def camera():
        second = 4
        while not stop.is_set():
            buffer.add(plain(second % 200), second)
            second += 1

    thread = threading.Thread(target=camera)
    thread.start()
    try:
        seen = [np.rint(255 * buffer.observation()[:, 0]) for _ in range(50)]
    finally:
        stop.set()
        thread.join()
    assert (np.diff(seen, axis=1) % 200 == 1).all()


@settings(max_examples=25)
@given(
    st.sampled_from([IMAGES, CLIPS]),
    st.booleans(),
    st.lists(st.integers(1, 190), min_size=10, max_size=30),
)
def test_observations_equal_encoding_every_sample_afresh(spec, background, hundredths):
    times, rate = np.cumsum([0, *hundredths]) / 100, spec.frames_per_second
    frames = np.random.default_rng(0).integers(256, size=(len(times), 6, 8, 3), dtype=np.uint8)
    with RollingBuffer(spec, Encoder(), background=background) as buffer:
        for frame, now in zip(frames, times, strict=True):
            buffer.add(frame, now)
            moments = np.arange(0.5 / rate, now - 1e-3, 1 / rate)
            assert buffer.ready == (len(moments) >= 3 * rate)
            if buffer.ready:
                shown = frames[np.searchsorted(times, moments + 1e-3) - 1]
                expected = encode_rows([fit_frame(f, spec) for f in shown], 3, spec, Encoder())
                np.testing.assert_allclose(buffer.observation(), expected, atol=1e-6)


@pytest.mark.parametrize("background", [False, True])
def test_each_sampled_frame_is_encoded_once(background):
    with RollingBuffer(IMAGES, encoder := Encoder(), background=background) as buffer:
        for second in range(20):  # so each frame is two samples
            buffer.add(plain(second), second)
            if buffer.ready:
                buffer.observation()[:] = 0  # the caller's own array
                assert levels(buffer.observation()) == [second - 3, second - 2, second - 1]
    assert sorted(encoder.seen) == list(range(19))


@contextmanager
def stalled(frames):
    """A buffer whose thread is held inside the encoder, until `encoder.go` is set."""
    encoder = Encoder()
    encoder.go.clear()
    with RollingBuffer(IMAGES, encoder, background=True) as buffer:
        feed(buffer, 0, frames)
        wait_for(lambda: encoder.seen)
        yield buffer, encoder


def test_a_slow_encoder_drops_work_and_blocks_nobody():
    with stalled(2) as (buffer, encoder):
        feed(buffer, 2, 101)
        assert buffer.ready and encoder.seen == [0]
        encoder.go.set()
        wait_for(lambda: len(encoder.seen) == 7)
        assert levels(buffer.observation()) == pytest.approx([94.5, 96.5, 98.5], abs=0.5)
    assert encoder.seen == [0, 99, 98, 97, 96, 95, 94]


def test_a_plan_does_not_wait_for_the_encoder(camera_bundle, monkeypatch):
    with Planner.load(camera_bundle.root, "onnxruntime") as planner, ThreadPoolExecutor(1) as pool:
        goal, encoder = planner.vision.picture(plain(9)), Encoder()
        encoder.go.clear()
        monkeypatch.setattr(planner._backend, "_apply", lambda _, pixels: encoder(pixels)[:, :8])
        with planner.vision.rolling_buffer(background=True) as buffer:
            feed(buffer, 0, 2)
            wait_for(lambda: encoder.seen)
            try:
                assert pool.submit(planner.plan, goal, goal).result(120).steps
            finally:
                encoder.go.set()


def test_the_threads_error_reaches_the_caller_and_it_carries_on():
    encoder = Encoder()
    encoder.error = EncoderError("The GPU fell over.")
    with RollingBuffer(IMAGES, encoder, background=True) as buffer:
        feed(buffer, 0, 7)
        wait_for(lambda: buffer._failure)
        encoder.error = None
        with pytest.raises(EncoderError, match="fell over"):
            buffer.observation()
        feed(buffer, 7, 8)
        wait_for(lambda: len(encoder.seen) == 7)
        assert buffer.observation().shape == (3, 48)


@pytest.mark.parametrize("closed", [True, False])
def test_the_thread_ends_when_the_buffer_is_closed_or_forgotten(closed):
    others = set(threading.enumerate())
    buffer = RollingBuffer(IMAGES, Encoder(), background=True)
    feed(buffer, 0, 7)
    (thread,) = set(threading.enumerate()) - others
    if closed:
        buffer.close()
        assert not thread.is_alive() and not buffer.ready
        for use in (buffer.observation, lambda: feed(buffer, 7, 8)):
            with pytest.raises(PlanningError, match="closed"):
                use()
    else:
        buffer = None
        gc.collect()
        wait_for(lambda: not thread.is_alive())


def test_after_a_gap_it_needs_three_fresh_seconds(vision):
    buffer = vision.rolling_buffer()
    feed(buffer, 0, 8)
    feed(buffer, 11, 12)  # two seconds on, which is within the limit
    assert buffer.ready
    feed(buffer, 100, 101)  # which alone could be a stray
    for number in range(101, 106):
        feed(buffer, number, number + 1)
        with pytest.raises(CameraError, match=r"since a gap of 44\.5 s"):
            buffer.observation()
    feed(buffer, 106, 107)
    assert min(levels(buffer.observation())) >= 100


def test_frames_and_a_lifted_limit_fill_a_gap_with_the_old_frame(vision):
    frames, times = [plain(10), plain(20), plain(30), plain(40)], [0, 1, 60, 61]
    buffer = vision.rolling_buffer(max_gap=None)
    for frame, now in zip(frames, times, strict=True):
        buffer.add(frame, now)
    assert levels(buffer.observation()) == [20, 20, 30]
    times = [*np.arange(0, 60, 0.5), 62.5]  # the last is on show for another half second
    assert levels(vision.frames([plain(10)] * 120 + [plain(30)], times)) == [10, 10, 20]


@pytest.mark.parametrize("rate", [1, 30, 240])
@pytest.mark.parametrize(("unit", "scale"), [("milli", 10**3), ("micro", 10**6), ("nano", 10**9)])
def test_timestamps_in_another_unit_are_named(vision, unit, scale, rate):
    buffer = vision.rolling_buffer()
    times = [1_700_000_000 * scale + number * scale // rate for number in range(20)]
    buffer.add(plain(0), times[0])
    for now in times[1:]:
        buffer.add(plain(0), now)
        assert not buffer.ready
        with pytest.raises(InputError, match=f"{unit}seconds"):
            buffer.observation()
    with pytest.raises(InputError, match=f"{unit}seconds"):
        vision.frames([plain(0)] * 20, times)


@pytest.mark.parametrize("window", ["pdpp", "kepp"])
def test_a_window_that_looks_ahead_refuses_a_live_camera(manifest, window):
    vision = Observer(dataclasses.replace(manifest, window=window), Encoder())
    assert vision.frames([plain(0)] * 4, range(4)).shape == (3, 48)
    with pytest.raises(InputError, match=f"{window} window.*mtid train .*--window before"):
        vision.rolling_buffer()


def test_frames_in_opencvs_order_give_the_same_observation(vision):
    frames = [plain((200, 100, 10 * second)) for second in range(4)]
    swapped = [np.dstack([frame[..., ::-1], frame[..., 0]]) for frame in frames]  # BGRA
    expected = vision.frames(frames, range(4))
    np.testing.assert_array_equal(vision.frames(swapped, range(4), channels="bgr"), expected)
    np.testing.assert_array_equal(
        vision.picture(swapped[0], channels="bgr"), vision.picture(frames[0])
    )
    with pytest.raises(InputError, match="channels must be"):
        vision.rolling_buffer().add(frames[0], 0, channels="yuv")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_buffer_that_is_forked_while_it_encodes_works_in_the_child():
    with stalled(7) as (buffer, encoder):
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                encoder.go = threading.Event()
                encoder.go.set()
                buffer.observation()
                feed(buffer, 7, 8)
                wait_for(lambda: 6 in encoder.seen)  # by a thread of the child's own
                buffer.close()
                status = 0
            finally:
                os._exit(status)
        encoder.go.set()
        assert os.waitpid(child, 0)[1] == 0
        assert buffer.observation().shape == (3, 48)
