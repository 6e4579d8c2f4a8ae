"""Frames that show their own number, and rows that say which frames were sampled."""

import csv

import numpy as np

from mtid.features.sources import find_sources
from mtid_runtime.bundle.encoder import Preprocessing

FPS = 10
SECOND = 10**9
EPOCH = 1_700_000_000 * SECOND
_EVERY_PIXEL = Preprocessing(size=2, scale=1, frames_per_second=1, layout="HWC")


def clock(count, first=0):
    """Frame n is the colour (n, 255 − n, 7), so swapped channels show too."""
    return [np.full((16, 24, 3), (n, 255 - n, 7), np.uint8) for n in range(first, first + count)]


def recorded(frames, topic="/camera", start=0.0, fps=FPS):
    return [(EPOCH + round(SECOND * (start + n / fps)), topic, f) for n, f in enumerate(frames)]


def said(*strings, topic="/steps"):
    return [(EPOCH + round(SECOND * time), topic, text) for time, text in strings]


def in_order(*topics):
    return sorted((message for topic in topics for message in topic), key=lambda m: m[0])


def shown(path, **choices):
    """For each source, the number of the frame on show in the middle of each second."""
    return {
        name: source.features(_EVERY_PIXEL, lambda pixels: pixels[:, 0, 0])[:, 0].tolist()
        for name, source in find_sources(path, **choices).named.items()
    }


def steps(folder, *columns):
    with (folder / "steps.csv").open(encoding="utf-8-sig", newline="") as file:
        return [
            tuple(float(row[c]) if c in ("start", "end") else row[c] for c in columns)
            for row in csv.DictReader(file)
        ]
