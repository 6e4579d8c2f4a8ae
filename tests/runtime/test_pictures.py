import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from mtid_runtime.errors import DamagedPictureError, InputError
from mtid_runtime.vision.media import media_kind
from mtid_runtime.vision.pictures import decode_picture, read_picture
from tests.videos import jpeg

PIXELS = np.random.default_rng(0).integers(256, size=(70, 50, 3), dtype=np.uint8)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def png_header(width, height):
    """A PNG that claims a size, and has no pixels to decode."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_a_path_its_bytes_and_its_image_are_turned_alike(tmp_path, orientation, suffix):
    Image.fromarray(PIXELS).save(path := tmp_path / f"p{suffix}", exif=turned(orientation))
    with Image.open(path) as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    with Image.open(path) as image:
        found = [read_picture(path), read_picture(image), read_picture(image)]
    if suffix != ".tif":
        found.append(decode_picture(path.read_bytes()))
    assert upright.shape == ((50, 70, 3) if orientation > 4 else (70, 50, 3))
    assert all(np.array_equal(pixels, upright) for pixels in found)


JPEG_KINDS = [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("kind", JPEG_KINDS)
@pytest.mark.parametrize("share", [0.5, 0.7, 0.9])
def test_a_jpeg_whose_data_stops_is_damaged_whatever_follows(tmp_path, kind, share):
    whole, end = jpeg(np.tile(PIXELS, (3, 3, 1)), **kind), b"\xff\xd9"
    part = whole[: int(share * len(whole))]
    for rest in (b"", end, end + bytes(500), bytes(20 * len(whole)) + end):
        with pytest.raises(DamagedPictureError):
            decode_picture(part + rest)
    (tmp_path / "p.jpg").write_bytes(part + end)
    with pytest.raises(DamagedPictureError, match=r"p\.jpg"):
        read_picture(tmp_path / "p.jpg")


@pytest.mark.parametrize("kind", JPEG_KINDS)
def test_a_whole_jpeg_may_be_padded_or_end_in_a_plain_area(kind):
    for height in range(400, 464, 8):
        whole = jpeg(np.pad(PIXELS, ((0, height), (0, 270), (0, 0))), **kind)
        scans, end = whole[:-2], whole[-2:]
        for content in (whole + bytes(99), scans + bytes(999) + end, scans + b"\1\2\3" + end):
            np.testing.assert_array_equal(decode_picture(content), decode_picture(whole))


def test_a_colour_profile_is_followed():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    for profile, expected in ((srgb, PIXELS), (swapped, PIXELS[..., ::-1]), (b"junk", PIXELS)):
        Image.fromarray(PIXELS).save(content := io.BytesIO(), "PNG", icc_profile=profile)
        np.testing.assert_allclose(decode_picture(content.getvalue()).astype(int), expected, atol=1)


def test_an_image_with_a_palette_gives_its_colours():
    image = Image.fromarray(PIXELS).quantize()
    np.testing.assert_array_equal(read_picture(image), image.convert("RGB"))


@pytest.mark.filterwarnings("error")
def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    with pytest.raises(InputError, match=r"goal has 2,000 × 1,000 pixels.* limit is 1\.5 million"):
        decode_picture(png_header(2000, 1000), "goal", max_pixels=1_500_000)
    for side in (13_000, 100_000):
        (tmp_path / "p.png").write_bytes(png_header(side, side))
        with pytest.raises(InputError, match="Scale it down"):
            read_picture(tmp_path / "p.png")


def test_bytes_must_be_a_whole_jpeg_or_png():
    for kind, kept in [("BMP", None), ("JPEG", 1000), ("PNG", 1000), ("PNG", 0)]:
        Image.fromarray(PIXELS).save(content := io.BytesIO(), kind)
        with pytest.raises(InputError, match="start is not a readable picture"):
            decode_picture(content.getvalue()[:kept], "start")


def test_a_48_megapixel_photograph_needs_little_memory(tmp_path):
    photo = Image.new("RGB", (8000, 6000))
    photo.paste((200, 60, 60), (0, 0, 4000, 3000))
    photo.save(path := tmp_path / "p.jpg", exif=turned(6))
    script = (
        "import sys; from mtid_runtime.vision.pictures import read_picture;"
        "pixels = read_picture(sys.argv[1]); print(*pixels.shape, *pixels[5, -5]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    height, width, _, *corner, kilobytes = map(int, printed.split())
    assert (height, width, corner) == (2000, 1500, pytest.approx([200, 60, 60], abs=3))
    assert kilobytes < 170_000  # decoded in full, its pixels alone take 192 MB


def test_a_large_png_is_averaged_down(tmp_path):
    stripes = np.tile(np.array([[0, 200]], np.uint8), (2601, 2000))
    Image.fromarray(stripes).save(tmp_path / "p.png", compress_level=1)
    pixels = read_picture(tmp_path / "p.png")
    assert (pixels.shape, pixels.min(), pixels.max()) == ((1301, 2000, 3), 100, 100)


def test_files_are_told_apart_or_the_cause_is_named(tmp_path):
    with (tmp_path / "start").open("wb") as file:
        np.save(file, np.zeros(3))
    kinds = [media_kind(tmp_path / name) for name in ("a.JFIF", "a.h264", "a.npy", "start")]
    assert kinds == ["picture", "video", "features", "features"]
    for name in ("a.raw", "a.heic"):
        (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match="not named like a picture"):
        media_kind(tmp_path / "a.raw")
    with pytest.raises(InputError, match="does not read HEIC"):
        read_picture(tmp_path / "a.heic")
