"""The whole path with the real default encoder, on rendered videos."""

import itertools
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mtid.features.encoders import DEFAULT_ENCODER, load_encoder
from mtid.features.hub_encoder import HubEncoder
from mtid_runtime import Planner
from mtid_runtime.bundle import Bundle
from mtid_runtime.core.agreement import lowest_cosine
from tests.factories import set_flags
from tests.videos import FPS, LEAD_IN, TASKS, performance, render_procedure, write_rows, write_video

ORDERS = [("red", "green", "blue"), ("yellow", "blue", "red")]
# Twelve windows need no large batch, and attention over 1,152 values would be most of the cost.
SMALLER = {"train.batch_size": 12, "train_classifier.batch_size": 12, "interpolation.layers": 0}


@pytest.fixture
def each_frame_once(monkeypatch):
    """A take is 32 samples of four still scenes. The real encoder sees each scene once."""
    encode, known = HubEncoder.encode, {}

    def remembering(self, pixels):
        for frame in pixels:
            if frame.tobytes() not in known:
                known[frame.tobytes()] = encode(self, frame[None])
        return np.concatenate([known[frame.tobytes()] for frame in pixels])

    monkeypatch.setattr(HubEncoder, "encode", remembering)


def test_from_videos_to_named_steps(each_frame_once, cli, tmp_path):
    videos, data, checkpoint = tmp_path / "videos", tmp_path / "kitchen", tmp_path / "kitchen_t3.pt"
    rows = render_procedure(videos, ORDERS, takes=3)
    assert len(cli("mtid", "features", videos, "--out", data, "--json").json["extracted"]) == 12
    write_rows(data / "steps.csv", rows)
    options = ("--preset", "tiny", *set_flags(SMALLER))
    assert cli("mtid", "train", "--data", data, *options, "--out", checkpoint).status == 0
    exported = cli("mtid-export", "--ckpt", checkpoint, "--json").json
    root = Path(exported["bundle"])
    assert Bundle.open(root).manifest.encoder.source == DEFAULT_ENCODER
    assert exported["verification"]["fp16"]["encoder_cosine"] >= 0.999
    if exported["build"]:
        assert "encoder" in [engine["graph"] for engine in exported["build"]["engines"]]
    checked = cli("mtid-bench", "selftest", root, "--json").json["graphs"]
    assert {"encoder", "guide"} <= {check["graph"] for check in checked}

    now, done = tmp_path / "now.mp4", tmp_path / "done.jpg"
    video = next(videos.iterdir())
    with Planner.load(root, "onnxruntime") as planner:
        for seed, (task, order) in enumerate(itertools.product(TASKS, ORDERS), 1000):
            frames = list(performance(TASKS[task], order, seed))
            write_video(now, frames[: FPS * LEAD_IN], FPS)
            Image.fromarray(frames[-1]).save(done, quality=95)
            goal = planner.vision.picture(done)
            plan = planner.plan(planner.vision.clip(now), goal)
            assert (plan.task, plan.steps) == (task, [f"{TASKS[task]} {block}" for block in order])
            Image.fromarray(frames[2 * FPS * LEAD_IN]).save(live := tmp_path / "live.jpg")
            assert planner.route(planner.vision.picture(live)).familiar
        black = planner.vision.picture(np.zeros_like(frames[-1]))
        assert not planner.route(black, done=[]).familiar
        last_rows = planner.vision.clip(video)
    assert (
        cli("mtid-plan", root, "--start", now, "--goal", done, "--json").json["steps"] == plan.steps
    )

    # Training, robot and reference features agree.
    processor = transformers.AutoImageProcessor.from_pretrained(DEFAULT_ENCODER)
    model = transformers.AutoModel.from_pretrained(DEFAULT_ENCODER)
    with torch.no_grad():
        reference = model(**processor(images=Image.open(done), return_tensors="pt")).pooler_output
    assert lowest_cosine(np.load(data / "features" / f"{video.stem}.npy")[-3:], last_rows) > 0.9999
    assert lowest_cosine(reference.numpy(), goal) > 0.9999


def test_the_default_encoder_loads_from_a_folder_too():
    named = load_encoder(DEFAULT_ENCODER).spec
    folder = Path(
        huggingface_hub.hf_hub_download(DEFAULT_ENCODER, "config.json", local_files_only=True)
    ).parent
    assert load_encoder(str(folder)).spec.same_features(named)
    assert (named.width, named.preprocessing.size, named.preprocessing.crop) == (384, 256, 224)
