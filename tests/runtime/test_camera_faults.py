"""Each fault of a live camera is named and passes by itself; what is ordinary stays ready."""

import threading
import time
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtid.features.encoders import load_encoder
from mtid.features.extraction import video_features
from mtid_runtime.bundle.encoder import Preprocessing
from mtid_runtime.errors import CameraError, EncoderError, InputError
from mtid_runtime.vision.rolling import RollingBuffer
from mtid_runtime.vision.videos import open_video
from tests.videos import jpeg, noisy, plain, scene, write_onnx_encoder, write_video

SPEC, RATE = Preprocessing(size=4), 10


@cache
def view(seed):
    """A textured scene, wider than the 64 pixels that a camera shows of it."""
    coarse = np.random.default_rng(seed).integers(30, 200, (6, 80, 3), np.uint8)
    return coarse.repeat(8, axis=0).repeat(8, axis=1)


def still(seed=0, shift=0):
    return noisy(view(seed)[:, shift : shift + 64])


class Rig:
    """A buffer on a clock of the test's own, and the rows that it has given."""

    def __init__(self, monkeypatch, encode=None, **options):
        self.now, self.stamp, self.rows = 5000.0, 100.0, []
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self.buffer = RollingBuffer(
            SPEC,
            encode or (lambda pixels: pixels.reshape(len(pixels), -1)),
            background=True,
            on_second=lambda row, missed: self.rows.append((round(255 * row.mean()), missed)),
            **options,
        )

    def play(self, seconds, frame=lambda n: still(), stamp=lambda n, t: t, pace=1.0, rate=RATE):
        """Whether it was ready after each frame. `pace` is our seconds for one of the camera's."""
        states = []
        for number in range(round(seconds * rate)):
            self.now, self.stamp = self.now + pace / rate, self.stamp + 1 / rate
            self.buffer.add(frame(number), stamp(number, self.stamp))
            self.buffer.flush()
            states.append(self.buffer.ready)
        return states

    def wait(self, seconds):
        self.now, self.stamp = self.now + seconds, self.stamp + seconds

    def refuses(self, words):
        with pytest.raises(CameraError, match=words):
            self.buffer.observation()
        assert not self.buffer.ready

    def recovers(self, within=3.6, **how):
        assert all(self.play(within + 1, **how)[round(within * RATE) :])


@pytest.fixture
def make(monkeypatch):
    rigs = []
    yield lambda **options: rigs.append(Rig(monkeypatch, **options)) or rigs[-1]
    for rig in rigs:
        rig.buffer.close()


@pytest.fixture
def rig(make):
    rig = make()
    assert rig.play(4)[-1]
    return rig


def test_a_stopped_camera_is_stale_after_two_seconds(rig, make):
    rig.now += 1.9
    assert rig.buffer.ready and rig.buffer.age == pytest.approx(1.9)
    for stamp in (
        rig.stamp - 0.2,
        rig.stamp,
    ):  # a late frame and a repeated one are no sign of life
        rig.buffer.add(still(), stamp)
    rig.now += 0.2
    rig.refuses(r"stale.* 2\.1 s ago")
    rig.stamp += 2.1
    assert not rig.play(1)[0]
    rig.recovers(within=2)
    for wrong in (0, -1, float("nan"), "2"):
        with pytest.raises(InputError, match="max_age must be"):
            make(max_age=wrong)


@pytest.mark.parametrize("held", [1, 4])
def test_a_frozen_picture(rig, make, held):
    pictures = [still() for _ in range(held)]
    rig.play(4.6, lambda n: pictures[n % held])
    rig.refuses("frozen")
    rig.recovers()
    assert all(make(noiseless=True).play(9, lambda n: pictures[n % held])[30:])


def lamp(number):
    frame = still()
    frame[:24, :32] = 255 * (number // 4 % 2)
    return frame


def one_noisy_pixel(number):
    frame = view(0)[:, :64].copy()
    frame[1, 1, 2] = number
    return frame


def lit(frame, gain):
    return (gain * frame).astype(np.uint8)


ORDINARY = {
    "a still scene": {},
    "hardly any noise": {"frame": one_noisy_pixel},
    "much noise": {"frame": lambda n: noisy(still(), 25)},
    "nothing but noise": {"frame": lambda n: noisy(plain(128), 127)},
    "a slow camera whose frames are repeated": {"frame": lambda n: one_noisy_pixel(n // 20)},
    "flicker": {"frame": lambda n: lit(still(), 1.2 if n % 2 else 0.7)},
    "flicker on a wall": {"frame": lambda n: noisy(plain(140 if n % 2 else 115))},
    "a blinking screen": {"frame": lamp},
    "a mount that vibrates": {"frame": lambda n: still(shift=2 * (n % 2))},
    "a pan": {"frame": lambda n: still(shift=4 * n)},
    "a pan to and fro": {"frame": lambda n: still(shift=8 * abs(n % 12 - 6))},
    "a cut every two seconds": {"frame": lambda n: still(n // 20 % 2)},
    "an arm that passes": {"frame": lambda n: still(n % 50 < 3)},
    "a file at speed": {"pace": 0.0},
    "a bag at twice its speed": {"pace": 0.5},
    "frames that overtake each other": {"stamp": lambda n, t: t + (0.1 if n % 2 else -0.1)},
    "whole seconds": {"stamp": lambda n, t: int(t)},
    "one frame a second": {"rate": 1},
}


@pytest.mark.parametrize("name", ORDINARY)
def test_what_is_ordinary_stays_ready_and_misses_no_second(rig, name):
    assert all(rig.play(12, **ORDINARY[name]))
    rig.play(2)
    assert len(rig.rows) == 18 and not any(missed for _, missed in rig.rows)


@pytest.mark.parametrize("pace", [0.997, 1.003])
def test_clocks_may_drift(rig, pace):
    assert all(rig.play(1000, pace=pace, rate=1)) and rig.buffer.age < 0.01


@pytest.mark.parametrize("pace", [1.1, 2, 6])
def test_lag_counts_towards_age_until_the_queue_empties(rig, pace):
    rig.play(3 / (pace - 1), pace=pace)
    assert rig.buffer.age == pytest.approx(3, abs=0.1)
    rig.refuses("frames lag")
    assert rig.play(3, pace=0)[-1] and rig.buffer.age < 0.1


def test_a_queue_that_stays_full_is_never_taken_for_drift(rig):
    rig.play(3, pace=2)
    assert not any(rig.play(300, rate=1))


def test_a_recording_may_pause_but_our_own_clock_may_not(rig, make):
    rig.now += 10
    assert not rig.play(1)[-1]
    rig.recovers(within=2.5)
    rig.play(20, pace=0)
    rig.now += 5
    assert all(rig.play(1, pace=0))  # the file is still ahead of real time
    live = make()
    live.stamp = live.now
    live.play(4)
    live.now += 10
    assert not any(live.play(10))


def test_a_backlog_that_drains_slowly_is_no_pause(rig):
    rig.now += 10
    assert not any(rig.play(30, pace=0.8))


def test_a_simulator_may_be_slow_by_its_own_clock(make):
    rig = make(clock=lambda: rig.stamp)
    assert all(rig.play(9, pace=3)[30:])


@pytest.mark.parametrize("max_gap", [2.0, None])
@pytest.mark.parametrize("error", [1.7, 60, 1e9, -1, -60, -104.6])
def test_one_stray_timestamp_changes_nothing(make, error, max_gap):
    rig = make(max_gap=max_gap)

    def clock(number):
        return noisy(plain(20 + 10 * (number // RATE)))

    assert all(rig.play(9, clock, lambda n, t: t + error * (n == 45))[30:])
    assert rig.rows == [(20 + 10 * second, 0) for second in range(9)] and rig.buffer.age < 0.01


def test_a_few_strays_in_a_row_cost_only_their_own_time(rig):
    states = rig.play(2, stamp=lambda n, t: t + 1000 * (3 <= n < 7))
    assert not states[6] and all(states[8:])


@pytest.mark.parametrize("jump", [-1, -50, 30, 1e9])
def test_a_clock_that_jumps_starts_afresh(rig, jump):
    rig.stamp += jump
    rig.play(0.2)
    rig.refuses("jump")
    rig.recovers(within=3)
    assert rig.buffer.age < 0.01 and not any(missed for _, missed in rig.rows)


@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.parametrize(
    ("stamp", "words"),
    [
        (lambda n, t: 0, "all zero"),
        (lambda n, t: 7.5, "do not advance"),
        (lambda n, t: n * 7919 % 23 * 100, "timestamps"),
    ],
)
def test_timestamps_that_are_no_times(make, from_the_start, stamp, words):
    rig = make()
    rig.play(0 if from_the_start else 4)
    assert not any(rig.play(5, stamp=stamp)[1:])
    rig.refuses(words)
    rig.recovers()


ERRORS = st.sampled_from([0, 0.3, 0.6, 1.5, 2.5, 60, 1e9, 1e308]).flatmap(
    lambda size: st.sampled_from([size, -size])
)


@settings(max_examples=20)
@given(st.lists(ERRORS, min_size=1, max_size=12), st.integers(1, 4), st.booleans())
def test_it_recovers_from_any_timestamps(errors, each, on_our_clock):
    with pytest.MonkeyPatch.context() as patch, (rig := Rig(patch)).buffer:
        rig.stamp = rig.now if on_our_clock else rig.stamp
        rig.play(1)
        rig.play(len(errors) * each / RATE, stamp=lambda n, t: t + errors[n // each])
        assert rig.play(6)[-1] and rig.buffer.age < 1
        assert len(rig.rows) <= 8 + len(errors) * each


def blocks(number):
    return noisy(scene("stack", ["red", "green", "blue"][: 3 * (number % 2)], np.zeros(5)))


MIXED = {
    "in turn": {"frame": lambda n: still(n % 2)},
    "three": {"frame": lambda n: still(n % 3)},
    "one is slow": {"frame": lambda n: still(n % 7 == 0)},
    "in bursts": {"frame": lambda n: still(n // 5 % 2)},
    "both move": {"frame": lambda n: still(n % 2, n // 4)},
    "fine textures": {"frame": lambda n: noisy(np.resize(view(n % 2)[::8, ::8], (48, 64, 3)))},
    "plain walls": {"frame": lambda n: noisy(plain(60 + 100 * (n % 2)))},
    "two benches": {"frame": blocks},
    "two sizes": {"frame": lambda n: still()[:: 1 + n % 2, :: 1 + n % 2]},
    "synchronised": {
        "frame": lambda n: still(n % 2),
        "stamp": lambda n, t: round(t - n % 2 / 10, 3),
    },
    "one is late": {"frame": lambda n: still(n % 2), "stamp": lambda n, t: t - 0.3 * (n % 2)},
    "clocks a second apart": {"stamp": lambda n, t: t + n % 2},
    "a clock behind": {"stamp": lambda n, t: t - 2 * (n % 2)},
    "clocks far apart": {"stamp": lambda n, t: t + 1000 * (n % 2)},
    "clocks in bursts": {"stamp": lambda n, t: t + 1000 * (n // 3 % 2)},
}


@pytest.mark.parametrize("pace", [0, 1])
@pytest.mark.parametrize("name", MIXED)
def test_two_cameras_on_one_input(rig, name, pace):
    assert not any(rig.play(8, pace=pace, **MIXED[name])[25:])
    rig.refuses("Two cameras")
    assert len(rig.rows) <= 5  # the first cut may be a scene's own
    rig.recovers(within=4, pace=pace)
    assert len(rig.rows) > 5
    if pace:
        assert sum(1 + missed for _, missed in rig.rows) == pytest.approx(17, abs=1)


def test_named_sources_are_told_apart_on_one_scene(rig):
    for number in range(10):
        rig.buffer.add(still(), rig.stamp + number / 10, source=("left", "right")[number % 2])
    rig.refuses("'left' and 'right'")


def test_frames_of_a_shape_that_training_did_not_have_are_refused(make):
    rig = make(aspects=(1.333, 0.562))
    rig.play(4)
    with pytest.raises(InputError, match="16:9, and the model was trained on 4:3 and 9:16"):
        rig.buffer.add(plain(9, (36, 64)), rig.stamp)
    rig.refuses("aspect ratio")
    rig.recovers(frame=lambda n: noisy(plain(9, (260, 346))))


def test_damaged_jpegs_are_dropped_and_counted(rig):
    whole = jpeg(noisy(still(), 30))
    half = whole[: len(whole) * 3 // 4]
    for count, content in enumerate((half + b"\xff\xd9", half), 1):
        assert not rig.buffer.add_picture(content, rig.stamp + 0.1)
        assert rig.buffer.dropped == count and rig.buffer.ready
    rig.wait(3)
    rig.refuses("stale.*dropped: 2")
    assert rig.buffer.add_picture(whole, rig.stamp) and rig.buffer.dropped == 2
    with pytest.raises(InputError, match="not a readable picture"):
        rig.buffer.add_picture(b"text", rig.stamp)


@pytest.mark.parametrize("clip_frames", [None, 8])
def test_each_seconds_row_is_the_one_that_training_saw(tmp_path, clip_frames):
    encoder = load_encoder(str(write_onnx_encoder(tmp_path / "encoder", clip_frames)))
    path = write_video(tmp_path / "v.mp4", [still(shift=n) for n in range(60)])
    calls, spec = [], encoder.spec.preprocessing
    with RollingBuffer(spec, encoder.encode, background=True, max_age=None) as buffer:
        buffer.on_second = lambda *both: calls.append((*both, threading.current_thread()))
        with open_video(path) as video:
            for frame in video.decode(video=0):
                buffer.add(frame.to_ndarray(format="rgb24"), frame.time)
        buffer.flush()
    rows, missed, threads = zip(*calls, strict=True)
    np.testing.assert_allclose(rows, video_features(path, encoder), atol=1e-5)
    assert not any(missed) and threading.current_thread() not in threads


@pytest.mark.parametrize("pace", [0, 1])
def test_gaps_and_frozen_seconds_are_missed_and_never_given(make, pace):
    rig = make()
    rig.play(4, pace=pace)
    rig.now, rig.stamp = rig.now + 7 * pace, rig.stamp + 7
    rig.play(2, pace=pace)
    rig.play(6, lambda n: plain(255), pace=pace)
    rig.play(2, pace=pace)
    assert [missed for _, missed in rig.rows] == [0, 0, 0, 0, 7, 0, 6, 0]
    assert len({level for level, _ in rig.rows}) == 1


def test_an_encoder_that_falls_behind_or_fails_misses_seconds(make):
    go, failures = threading.Event(), []

    def encode(pixels):
        assert go.wait(300)
        if failures:
            raise failures.pop()
        return pixels.reshape(len(pixels), -1)

    rig = make(encode=encode)
    go.set()
    rig.play(1)
    go.clear()
    for _ in range(20 * RATE):
        rig.wait(1 / RATE)
        rig.buffer.add(still(), rig.stamp)
    go.set()
    rig.buffer.flush()
    assert len(rig.rows) <= 7 and sum(1 + missed for _, missed in rig.rows) == 21
    failures += [EncoderError("It fell over.")] * 9
    with pytest.raises(EncoderError):
        for _ in range(RATE):
            rig.wait(1 / RATE)
            rig.buffer.add(still(), rig.stamp)
        rig.buffer.flush()
    failures.clear()
    rig.play(1)
    assert rig.rows[-1][1] == 1
