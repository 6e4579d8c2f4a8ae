"""The part of `mtid-ros` that runs without ROS."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from mtid_runtime.errors import InputError
from mtid_runtime.robot.ros.images import image_pixels
from mtid_runtime.vision.pixels import as_rgb

R, G, B = 200, 100, 30
Y, U, V = 121, 83, 177  # that colour in BT.601


def image(encoding, rows, padding=0, big=False, width=8, height=8):
    rows = np.pad(np.array(rows, np.uint8), ((0, 0), (0, padding)), constant_values=255)
    sizes = {"width": width, "height": height, "step": rows.shape[1]}
    return SimpleNamespace(encoding=encoding, data=rows.tobytes(), is_bigendian=big, **sizes)


ROWS = {
    "rgb8": [[R, G, B] * 8] * 8,
    "bgr8": [[B, G, R] * 8] * 8,
    "rgba8": [[R, G, B, 0] * 8] * 8,
    "bgra8": [[B, G, R, 0] * 8] * 8,
    "bgr16": [[7, B, 7, G, 7, R] * 8] * 8,
    "yuv422": [[U, Y, V, Y] * 4] * 8,
    "yuv422_yuy2": [[Y, U, Y, V] * 4] * 8,
    "nv12": [[Y] * 8] * 8 + [[U, V] * 4] * 4,
    "nv21": [[Y] * 8] * 8 + [[V, U] * 4] * 4,
    "bayer_rggb8": [[R, G] * 4, [G, B] * 4] * 4,
    "bayer_gbrg16": [[7, G, 7, B] * 4, [7, R, 7, G] * 4] * 4,
}


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("encoding", ROWS)
def test_colour_encodings_and_padded_rows(encoding, padding):
    pixels = image_pixels(image(encoding, ROWS[encoding], padding))
    np.testing.assert_allclose(pixels, np.full((8, 8, 3), (R, G, B)), atol=3)


def test_grey_keeps_its_layout_in_either_byte_order():
    grey = np.arange(24).reshape(4, 6)
    for encoding, kind in (("mono8", "u1"), ("mono16", "<u2"), ("mono16", ">u2")):
        rows = (grey * (1 if kind == "u1" else 256)).astype(kind).view(np.uint8)
        message = image(encoding, rows, 1, big=kind == ">u2", width=6, height=4)
        np.testing.assert_array_equal(as_rgb(image_pixels(message))[..., 2], grey)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (image("16UC1", [[0] * 16] * 8), "depths.*16UC1"),
        (image("8UC3", ROWS["rgb8"]), "does not name its colours"),
        (image("rgb8", ROWS["rgb8"][:7]), "needs 8 rows"),
        (image("rgba8", ROWS["rgb8"]), "step of 24"),
        (image("rgb8", ROWS["rgb8"], height=0), "needs 0 rows"),
        (image("nv21", ROWS["nv21"], width=7), "even sides"),
    ],
)
def test_an_image_that_cannot_be_read_is_explained(message, words):
    with pytest.raises(InputError, match=words):
        image_pixels(message)


def compressed(form, pixels):
    codec = "PNG" if "png" in form else "JPEG"
    Image.fromarray(np.array(pixels, np.uint8)).save(content := io.BytesIO(), codec, quality=100)
    return SimpleNamespace(format=form, data=np.frombuffer(content.getvalue(), np.uint8))


COLOUR, GREY = np.full((8, 8, 3), (R, G, B)), np.full((8, 8), Y)


@pytest.mark.parametrize(
    ("form", "packed"),
    [
        ("jpeg", COLOUR),
        ("", COLOUR),
        ("rgb8; jpeg compressed bgr8", COLOUR),
        ("bgra8; png compressed bgr8", COLOUR),
        ("rgb8;jpeg compressed rgb8", COLOUR),
        ("yuv422_yuy2; jpeg compressed bgr8", COLOUR),
        ("bayer_rggb8; png compressed ", ROWS["bayer_rggb8"]),
        ("bayer_rggb8; jpeg compressed ", ROWS["bayer_rggb8"]),
        ("bayer_rggb8; jpeg compressed bayer_rggb8", ROWS["bayer_rggb8"]),
    ],
)
def test_a_compressed_image_that_has_its_colours_gives_them(form, packed):
    np.testing.assert_allclose(image_pixels(compressed(form, packed)), COLOUR, atol=3)


def test_a_grey_camera_may_be_compressed():
    for form in (
        "mono8; jpeg compressed mono8",
        "mono16; png compressed ",
        "8UC1; png compressed ",
    ):
        assert (image_pixels(compressed(form, GREY)) == Y).all()


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("bayer_grbg8; jpeg compressed mono8", "colours were lost"),
        ("yuv422; jpeg compressed mono8", "colours were lost"),
        ("yuv422_yuy2; png compressed ", "colours were lost"),
        ("nv21; png compressed ", "colours were lost"),
        ("8UC3; png compressed ", "colours were lost"),
        ("16UC1; jpeg compressed mono8", "depths"),
        ("16UC1; png compressed ", "depths"),
        ("32FC1; compressedDepth rvl", "depths"),
        ("mono16; compressedDepth png", "depths"),
    ],
)
def test_a_compressed_image_without_its_colours_is_refused(form, words):
    with pytest.raises(InputError, match=words):
        image_pixels(compressed(form, GREY))


def test_without_ros_it_says_what_to_source(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "rclpy", None)
    assert cli("mtid-ros", "any.bundle").refused("setup.bash")
