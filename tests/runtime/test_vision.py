import dataclasses

import numpy as np
import pytest
from PIL import Image

from mtid.config import DataConfig
from mtid.data.dataset import load_dataset
from mtid.features.encoders import load_encoder
from mtid.features.extraction import extract_features, video_features
from mtid.problem import Problem
from mtid_runtime import MtidWarning, Planner
from mtid_runtime.errors import InputError
from mtid_runtime.vision.observer import Observer
from tests.videos import plain, write_rows, write_video


@pytest.fixture(scope="module")
def vision(camera_bundle):
    with Planner.load(camera_bundle.root, "onnxruntime") as planner:
        yield planner.vision


def levels(observation):
    return pytest.approx((255 * observation[:, 0]).tolist(), abs=3)


@pytest.mark.parametrize("frames", [30, 47, 60])
def test_a_clip_gives_the_last_rows_of_its_training_features(vision, encoder, tmp_path, frames):
    path = write_video(tmp_path / "clip: 1.mp4", [plain(4 * i) for i in range(frames)])
    np.testing.assert_allclose(
        vision.clip(path), video_features(path, load_encoder(str(encoder)))[-3:], atol=1e-5
    )


def test_frames_give_what_their_clip_gives(vision, tmp_path):
    frames = [plain(4 * i) for i in range(50)]
    from_clip = vision.clip(write_video(tmp_path / "v.mp4", frames))
    assert (
        levels(vision.frames(frames, 1e9 + np.arange(50) / 10)) == (255 * from_clip[:, 0]).tolist()
    )


def test_only_the_training_videos_shapes_may_be_live(camera_bundle, vision, encoder, tmp_path):
    videos, data, rows = tmp_path / "videos", tmp_path / "data", []
    videos.mkdir()
    for name, split, size, rotation in [
        ("upright", "train", (48, 64), 0),
        ("turned", "train", (36, 64), 90),
        ("wide", "test", (36, 64), 0),
    ]:
        frames = [plain(len(name) * level, size) for level in range(12)]
        write_video(videos / f"{name}.mp4", frames, fps=1, rotation=rotation)
        rows += [[name, step, 3 + 3 * n, 5 + 3 * n, split] for n, step in enumerate("abc")]
    extract_features(videos, data, str(encoder))
    write_rows(data / "steps.csv", [["video", "step", "start", "end", "split"], *rows])
    spec = Problem.of(load_dataset(data, 3, DataConfig(), ["train"])).encoder
    assert spec.aspects == (0.562, 1.333)

    trained = Observer(dataclasses.replace(camera_bundle.manifest, encoder=spec), vision.encode)
    wide = plain(9, (36, 64))
    for add in (trained.rolling_buffer().add, lambda frame, t: trained.frames([frame], [t])):
        with pytest.raises(InputError, match="16:9, and the model was trained on 9:16 and 4:3"):
            add(wide, 0)
    with pytest.warns(MtidWarning, match="aspect ratio of 16:9"):
        trained.picture(wide)
    vision.rolling_buffer().add(wide, 0)  # a bundle that does not know its videos' shapes


def test_a_short_clip_is_padded_with_a_warning(vision, tmp_path):
    path = write_video(tmp_path / "v.mp4", [plain(40)] * 10 + [plain(200)] * 5)
    with pytest.warns(MtidWarning, match=r"lasts 1\.5 s"):
        assert levels(vision.clip(path)) == [40, 40, 200]


@pytest.mark.parametrize("mode", ["RGB", "L", "LA", "RGBA", "P", "I;16", "CMYK"])
def test_pictures_in_any_mode(vision, tmp_path, mode):
    image = Image.fromarray(plain(102))
    image = (
        Image.fromarray(np.full((48, 64), 102 * 257, np.uint16))
        if mode == "I;16"
        else image.convert(mode)
    )
    image.save(path := tmp_path / ("p.jpg" if mode == "CMYK" else "p.png"))
    assert levels(vision.picture(path)) == [102] * 3


def test_a_photo_is_turned_upright(vision, tmp_path):
    upright = plain(0)
    upright[:24, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(upright)).save(tmp_path / "p.png", exif=exif)
    np.testing.assert_array_equal(vision.picture(tmp_path / "p.png"), vision.picture(upright))


def test_unusable_media_get_a_clear_message(vision, bundle, tmp_path, cli):
    for name, read in [("p.jpg", vision.picture), ("v.mp4", vision.clip)]:
        (tmp_path / name).write_text("not really")
        with pytest.raises(InputError, match=name):
            read(tmp_path / name)
        ends = ("--start", tmp_path / name, "--goal", tmp_path / name)
        assert cli("mtid-plan", bundle.root, *ends).refused("no encoder", "mtid features")
    for frame in (plain(1) / 255, plain(1).transpose(2, 0, 1)):
        with pytest.raises(InputError, match="uint8 RGB"):
            vision.picture(frame)
