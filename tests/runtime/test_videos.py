"""What stands for second N of a video is what a player shows at second N."""

import struct
import warnings
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtid_runtime import MtidWarning
from mtid_runtime.bundle.encoder import Preprocessing
from mtid_runtime.errors import InputError
from mtid_runtime.vision import videos
from mtid_runtime.vision.timeline import Timeline
from mtid_runtime.vision.videos import VideoSamples
from tests.videos import jpeg, noisy, plain, remux, write_video

pytestmark = pytest.mark.filterwarnings("error::mtid_runtime.MtidWarning")

SPEC = Preprocessing(4, "stretch", resample="nearest", frames_per_second=1)
QUARTERS = np.array([[[200, 60, 60], [60, 180, 70]], [[60, 80, 200], [150, 150, 150]]], np.uint8)
PICTURE = QUARTERS.repeat(32, axis=0).repeat(32, axis=1)


def clock(first, last, fps=10):
    """Frames whose grey level tells their second."""
    return [plain(20 + 20 * (index // fps)) for index in range(fps * first, fps * last)]


def seconds(path, fps=None):
    return [round(sample().mean() / 20) - 1 for sample in VideoSamples(path, SPEC, fps)]


def corners(path):
    *_, last = VideoSamples(path, SPEC)
    return last()[::3, ::3].astype(int)


def encode(path, frames, codec="libx264", rate=10, options=None, **settings):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = frames[0].height, frames[0].width
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def rgb_frames(pictures):
    return [av.VideoFrame.from_ndarray(pixels, format="rgb24") for pixels in pictures]


def delay(by, which):
    def change(index, packet):
        if which(index):
            packet.pts += round(by / packet.time_base)
            if which(index + 1):
                packet.dts = packet.pts

    return change


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".ts"])
def test_a_picture_that_starts_after_the_sound_keeps_its_times(tmp_path, suffix):
    source = write_video(tmp_path / "source.mkv", clock(2, 10))
    path = remux(source, tmp_path / f"late{suffix}", delay(2, lambda _: True), sound=10)
    assert seconds(path)[:10] == [2, 2, 2, 3, 4, 5, 6, 7, 8, 9]


def test_joined_parts_are_read_one_after_the_other(tmp_path):
    parts = [write_video(tmp_path / f"{n}.ts", clock(n, n + 5)).read_bytes() for n in (0, 5)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    with pytest.warns(MtidWarning, match=r"timestamps that restart at 5\.0 s"):
        assert seconds(path) == list(range(10))

    other = write_video(tmp_path / "b.ts", clock(5, 10), options={"mpegts_start_pid": "512"})
    path.write_bytes(parts[0] + other.read_bytes())
    with pytest.raises(InputError, match="different streams were joined"):
        seconds(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("stray", [25, 59])
def test_a_stray_timestamp_is_ignored(tmp_path, suffix, stray):
    source = write_video(tmp_path / "source.mkv", clock(0, 6))
    path = remux(source, tmp_path / f"stray{suffix}", delay(300, lambda index: index == stray))
    with pytest.warns(MtidWarning, match="stray timestamps"):
        assert seconds(path) == list(range(6))


def test_a_gap_is_kept_and_named(tmp_path):
    source = write_video(tmp_path / "source.mkv", clock(0, 4))
    path = remux(source, tmp_path / "gap.mkv", delay(600, lambda index: index >= 20))
    with pytest.warns(MtidWarning, match=r"gap without frames from 1\.9 s to 602\.0 s"):
        assert seconds(path) == [0] + [1] * 601 + [2, 3]


@given(
    rate=st.sampled_from([1, 5, 30, 120]),
    first=st.integers(2, 20),
    run=st.integers(1, 6),
    error=st.floats(10, 1e5) | st.floats(-1e5, -10),
)
def test_a_short_run_of_strays_moves_no_other_frame(rate, first, run, error):
    strays = range(first, first + run)
    stamped = [(7 + index / rate + error * (index in strays), index) for index in range(40)]
    timeline = Timeline("v", 7, 1 / rate)
    placed = {index: time for time, index in timeline.place(stamped)}
    assert placed == pytest.approx({i: i / rate for i in range(40) if i not in strays})
    assert (len(timeline.strays), timeline.restarts) == (run, [])


@given(
    rate=st.sampled_from([1, 5, 30]), lengths=st.lists(st.integers(2, 5), min_size=2, max_size=5)
)
def test_parts_of_any_length_follow_each_other(rate, lengths):
    stamps = [1.4 + index / rate for length in lengths for index in range(rate * length)]
    placed = Timeline("v", 1.4, 1 / rate).place((stamp, None) for stamp in stamps)
    assert [time for time, _ in placed] == pytest.approx(np.arange(len(stamps)) / rate)


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        ([0] * 200, "timestamps stop"),
        ([0, 1, 4000, 4001], "jump by over an hour"),
        (range(0, 10**6, 3000), "the limit is 24"),
    ],
)
def test_timestamps_past_repair_are_refused(stamps, message):
    with pytest.raises(InputError, match=message):
        list(Timeline("v", 0, 1).place((stamp, None) for stamp in stamps))


def test_a_video_past_a_limit_is_refused_before_its_first_sample(tmp_path, monkeypatch):
    long = write_video(tmp_path / "v.mkv", [plain(0)] * 31, times=list(range(0, 93_000, 3000)))
    with pytest.raises(InputError, match=r"25\.0 hours"):
        next(iter(VideoSamples(long, SPEC)))
    monkeypatch.setattr(videos, "MAX_FRAME_PIXELS", 3000)
    with pytest.raises(InputError, match="64 × 48 pixels"):
        next(iter(VideoSamples(write_video(tmp_path / "w.mkv", clock(0, 1)), SPEC)))


def test_an_avi_with_b_frames_is_in_order(tmp_path):
    path = encode(tmp_path / "v.avi", rgb_frames(clock(0, 8, 2)), rate=2, options={"bf": "3"})
    assert seconds(path) == list(range(8))


def test_a_bare_stream_is_read_at_the_rate_that_it_states(tmp_path):
    path = encode(tmp_path / "v.h264", rgb_frames(clock(0, 3)))
    assert seconds(path) == seconds(path, fps=50) == [0, 1, 2]


@pytest.mark.parametrize("name", ["v.mjpeg", "misnamed.avi", "from_http.mjpg", "v.h265"])
def test_a_bare_stream_that_states_no_rate_needs_one(tmp_path, name):
    path, part = tmp_path / name, b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%b\r\n"
    if name == "v.h265":
        untimed = {"x265-params": "vui-timing-info=0:log-level=none"}
        encode(path, rgb_frames(clock(0, 3)), "libx265", options=untimed)
    else:
        form = part if name == "from_http.mjpg" else b"%b"
        path.write_bytes(b"".join(form % jpeg(frame) for frame in clock(0, 3)))
    with pytest.raises(InputError, match="--fps"):
        seconds(path)
    assert seconds(path, fps=10) == [0, 1, 2]
    assert seconds(path, fps=5) == [0, 0, 1, 1, 2, 2]


def test_a_jpeg_frame_that_stops_half_way_is_skipped_and_keeps_its_time(tmp_path):
    files = [jpeg(noisy(frame, 9), quality=95) for frame in clock(0, 4, fps=2)]
    files[3] = files[3][:-300] + b"\xff\xd9"
    (path := tmp_path / "v.mjpeg").write_bytes(b"".join(files))
    with pytest.warns(MtidWarning, match="1 of 8 were skipped"):
        assert seconds(path, fps=2) == [0, 1, 2, 3]


def test_damaged_frames_are_skipped_unless_most_are(tmp_path):
    source = encode(tmp_path / "source.mp4", rgb_frames(clock(0, 10)), options={"g": "1"})

    def damage(which):
        return lambda index, packet: packet.update(b"\xff" * packet.size) if which(index) else None

    with pytest.warns(MtidWarning, match="damaged frames; 1 of 100 were skipped"):
        assert seconds(remux(source, tmp_path / "a.mp4", damage(lambda i: i == 45))) == [*range(10)]
    with pytest.raises(InputError, match="most of its frames"):
        seconds(remux(source, tmp_path / "b.mp4", damage(lambda i: i > 20)))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize(
    ("frames", "side", "default"), [(1, 128, True), (30, 16, False)], ids=["thumbnail", "preview"]
)
def test_the_main_stream_is_read_though_another_is_first(tmp_path, suffix, frames, side, default):
    with av.open(str(path := tmp_path / f"v{suffix}"), "w") as container:
        contents = [[plain(250, (side, side))] * frames, clock(0, 3)]
        streams = [container.add_stream("libx264", rate=10) for _ in contents]
        for stream, pictures, flagged in zip(
            streams, contents, (default, not default), strict=True
        ):
            stream.height, stream.width = pictures[0].shape[:2]
            stream.disposition = int(flagged)
        for stream, pictures in zip(streams, contents, strict=True):
            for frame in [*rgb_frames(pictures), None]:
                container.mux(stream.encode(frame))
    assert seconds(path) == [0, 1, 2]


@pytest.mark.parametrize("across", [1, -1])
@pytest.mark.parametrize("down", [1, -1])
@pytest.mark.parametrize("turned", [False, True])
def test_every_turn_and_mirror_of_the_display_matrix(tmp_path, across, down, turned):
    a, b, c, d = (0, across, down, 0) if turned else (across, 0, 0, down)
    path = write_video(tmp_path / "v.mp4", [PICTURE] * 2)
    content = bytearray(path.read_bytes())
    at = content.rindex(b"tkhd") + 44
    content[at : at + 20] = struct.pack(">5i", *(value << 16 for value in (a, b, 0, c, d)))
    path.write_bytes(content)
    shown = corners(path)
    for x, y in [(-1, -1), (1, -1), (-1, 1), (1, 1)]:  # ISO/IEC 14496-12's definition
        there = shown[int(b * x + d * y > 0), int(a * x + c * y > 0)]
        assert there == pytest.approx(QUARTERS[int(y > 0), int(x > 0)], abs=4)


def hdr_signal(pixels, curve):
    """BT.2100's signal for an SDR picture whose white is at 203 nits."""
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (pixels / 255) ** 2.4 @ np.transpose(to_bt2020)
    if curve == "PQ":
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[..., None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize(("curve", "transfer"), [("PQ", 16), ("HLG", 18)])
def test_hdr_gives_the_colours_of_the_sdr_scene(tmp_path, curve, transfer):
    signal = np.rint(65_535 * hdr_signal(PICTURE, curve)).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(signal, format="rgb48le").reformat(format="gbrp10le")
    frame.color_trc, frame.color_primaries, frame.time_base = transfer, 9, Fraction(1, 10)
    tags = {"pix_fmt": "gbrp10le", "color_trc": transfer, "color_primaries": 9}
    with pytest.warns(MtidWarning, match=rf"is HDR \({curve}\)"):
        shown = corners(encode(tmp_path / "v.mkv", [frame], "ffv1", **tags))
    assert shown == pytest.approx(QUARTERS, abs=4)


def test_the_colour_matrix_is_followed(tmp_path):
    (frame,) = rgb_frames([PICTURE])
    frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
    path = encode(tmp_path / "v.mp4", [frame], options={"crf": "8"}, colorspace=1)
    assert corners(path) == pytest.approx(QUARTERS, abs=4)


@pytest.mark.parametrize(
    ("name", "hdr"),
    [("dolbyVision-hdr.MOV", True), ("hlg10-color-test.mp4", True), ("sample_portrait.mp4", False)],
)
def test_real_phone_clips(shared, name, hdr):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shown = corners(shared / "data/phone" / name)
    assert ["is HDR" in str(warning.message) for warning in caught] == [True] * hdr
    assert shown.max() > 200  # each has a white, which read as SDR would be grey
