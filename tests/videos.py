"""Rendered videos of a small procedure, and a small ONNX encoder."""

import csv
import io
import json
from fractions import Fraction

import av
import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image, ImageDraw

BLOCKS = {
    "red": (200, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 70, 210),
    "yellow": (230, 200, 40),
}
TASKS = {"Build a tower": "stack", "Lay a row": "lay"}
FPS, STEP_SECONDS, LEAD_IN = 5, 4, 4


def write_video(path, frames, fps=10, times=None, rotation=0, options=None, crf=12):
    """`times` gives each frame's timestamp in seconds, for a variable rate. `crf=0` is lossless."""
    with av.open(str(path), "w", options=options) as container:
        stream = None
        for index, pixels in enumerate(frames):
            if stream is None:
                tuning = {"crf": str(crf), "preset": "ultrafast"}
                stream = container.add_stream("libx264", rate=fps, options=tuning)
                stream.height, stream.width = pixels.shape[:2]
                stream.codec_context.time_base = Fraction(1, 1000)
                if rotation:
                    stream.set_display_rotation(rotation)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = round(1000 * (times[index] if times else index / fps))
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plain(level, size=(48, 64)):
    return np.full((*size, 3), level, np.uint8)


_SENSOR = np.random.default_rng(0)


def noisy(frame, levels=1):
    """The frame as a real sensor gives it: never twice the same."""
    noise = _SENSOR.integers(-levels, levels + 1, frame.shape, np.int16)
    return np.clip(frame + noise, 0, 255).astype(np.uint8)


def jpeg(frame, **options):
    Image.fromarray(frame).save(content := io.BytesIO(), "JPEG", **options)
    return content.getvalue()


def scene(verb, placed, look):
    image = Image.new("RGB", (320, 240), tuple(int(205 + 20 * shade) for shade in look[:3]))
    draw, (dx, dy) = ImageDraw.Draw(image), 8 * look[3:5]
    draw.rectangle((0, 205 + dy, 320, 240), (120, 90, 60))
    for index, colour in enumerate(placed):
        x, y = (130, 147 - 58 * index) if verb == "stack" else (69 + 62 * index, 147)
        draw.rectangle((x + dx, y + dy, x + dx + 58, y + dy + 58), BLOCKS[colour], "black")
    return np.asarray(image)


def performance(verb, order, seed):
    """The frames of one take, with its own lighting and camera offset."""
    look = np.random.default_rng(seed).uniform(-1, 1, 5)
    yield from [scene(verb, (), look)] * (FPS * LEAD_IN)
    for count in range(1, len(order) + 1):
        yield from [scene(verb, order[:count], look)] * (FPS * STEP_SECONDS)


def render_procedure(folder, orders, takes):
    """Write videos of each task in each order, and return the rows of their `steps.csv`.

    All orders share their takes' looks: with so few takes, a model would learn the lighting.
    """
    folder.mkdir()
    rows = [["video", "task", "step", "start", "end", "split"]]
    for task, verb in TASKS.items():
        for order in orders:
            for take in range(takes):
                name = f"{verb} {'-'.join(order)} {take}"
                write_video(folder / f"{name}.mp4", performance(verb, order, take), FPS, crf=0)
                for index, colour in enumerate(order):
                    start = LEAD_IN + STEP_SECONDS * index
                    end = start + STEP_SECONDS - 1
                    rows.append([f"{name}.mp4", task, f"{verb} {colour}", start, end, "train"])
    return rows


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_onnx_encoder(folder, clip_frames=None, opset=17, seed=0, batch="n"):
    """Features are a fixed linear map of 4 × 4 pixels; the first is their mean."""
    shape = [3, clip_frames, 4, 4] if clip_frames else [3, 4, 4]
    weight = np.random.default_rng(seed).standard_normal((np.prod(shape), 8)).astype(np.float32) / 4
    weight[:, 0] = 1 / len(weight)
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["in"], ["flat"]),
            helper.make_node("MatMul", ["flat", "w"], ["out"]),
        ],
        "encoder",
        [helper.make_tensor_value_info("in", 1, [batch, *shape])],
        [helper.make_tensor_value_info("out", 1, [batch, 8])],
        [numpy_helper.from_array(weight, "w")],
    )
    folder.mkdir(exist_ok=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    preprocessing = {"size": 4, "resize": "centre_square"}
    if clip_frames:
        preprocessing |= {"frames_per_second": 4, "clip_frames": clip_frames, "layout": "CTHW"}
    (folder / "encoder.json").write_text(json.dumps({"preprocessing": preprocessing}))
    return folder


def remux(source, target, change=lambda index, packet: None, sound=0):
    """Copy a video's packets through `change`, beside `sound` seconds of silence from 0 s."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        if sound:
            audio = new.add_stream("aac", rate=8000, layout="mono")
            silence = np.zeros((1, 8000 * sound), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, format="fltp", layout="mono")
            frame.sample_rate, frame.pts = 8000, 0
            new.mux(audio.encode(frame) + audio.encode())
        for index, packet in enumerate(p for p in old.demux(video=0) if p.size):
            changed = change(index, packet) or packet
            changed.stream = stream
            new.mux(changed)
    return target
