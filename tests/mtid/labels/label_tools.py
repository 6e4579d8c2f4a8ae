"""Write recordings as other tools hold them. Each writer returns `mtid convert`'s arguments."""

import csv
import json
from collections import defaultdict
from xml.sax.saxutils import escape

import numpy as np
import openpyxl


class Recordings:
    """A dataset whose times fall on the frames of its features."""

    def __init__(self, root):
        self.root, self.features = root, root / "features"
        self.fps = json.loads((root / "dataset.json").read_text())["fps"]
        self.steps, self.videos = defaultdict(list), {}
        for row in csv.DictReader((root / "steps.csv").read_text().splitlines()):
            frames = (round(float(row[key]) * self.fps) for key in ("start", "end"))
            self.steps[row["video"]].append((row["step"], *frames))
            self.videos[row["video"]] = row["task"], row["split"]

    def table(self, folder, columns=3):
        rows = [("video", "task", "split"), *((f"{v}.mp4", *c) for v, c in self.videos.items())]
        return write_csv(folder / "videos.csv", [row[:columns] for row in rows])

    def extras(self, folder):
        return ["--features", self.features, "--videos", self.table(folder)]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def ms_tcn(data, folder):
    root = folder / "source"
    for name in ("features", "groundTruth", "splits"):
        (root / name).mkdir(parents=True)
    names = sorted({step for steps in data.steps.values() for step, _, _ in steps})
    mapping = enumerate([*names, "background", "SIL"])
    (root / "mapping.txt").write_text("".join(f"{number} {name}\n" for number, name in mapping))
    for video, steps in data.steps.items():
        rows = np.load(data.features / f"{video}.npy")
        np.save(root / "features" / video, np.ascontiguousarray(rows.T))
        frames = ["SIL"] + ["background"] * (len(rows) - 1)
        for step, first, last in steps:
            frames[first:last] = [step] * (last - first)
        (root / f"groundTruth/{video}.txt").write_text("\n".join(frames) + "\n")
        with (root / f"splits/{data.videos[video][1]}.split1.bundle").open("a") as file:
            file.write(f"{video}.txt\n")
    return [root, "--fps", data.fps, "--videos", data.table(folder, 2)]


def eaf(tiers, media=""):
    """`tiers` maps a name to (label, start, end) in milliseconds, or to (label, annotation id)."""
    slots, body, count = [], "", 0
    for name, annotations in tiers.items():
        body += f'<TIER LINGUISTIC_TYPE_REF="default-lt" TIER_ID="{name}">\n'
        for label, *times in annotations:
            count += 1
            tag, link = "REF_ANNOTATION", f'ANNOTATION_REF="{times[0]}"'
            if len(times) == 2:
                slots += ["" if time is None else f'TIME_VALUE="{time}"' for time in times]
                tag = "ALIGNABLE_ANNOTATION"
                link = f'TIME_SLOT_REF1="ts{len(slots) - 1}" TIME_SLOT_REF2="ts{len(slots)}"'
            value = f"<ANNOTATION_VALUE>{escape(label)}</ANNOTATION_VALUE>"
            body += (
                f'<ANNOTATION><{tag} ANNOTATION_ID="a{count}" {link}>{value}</{tag}></ANNOTATION>\n'
            )
        body += "</TIER>\n"
    order = "".join(f'<TIME_SLOT TIME_SLOT_ID="ts{i}" {v}/>\n' for i, v in enumerate(slots, 1))
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<ANNOTATION_DOCUMENT FORMAT="3.0" VERSION="3.0"
 xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
 xsi:noNamespaceSchemaLocation="http://www.mpi.nl/tools/elan/EAFv3.0.xsd">
<HEADER TIME_UNITS="milliseconds">{media}</HEADER>
<TIME_ORDER>{order}</TIME_ORDER>{body}</ANNOTATION_DOCUMENT>"""


def elan(data, folder):
    (root := folder / "source").mkdir()
    for video, steps in data.steps.items():
        timed = [(s, *(round(1000 * frame / data.fps) for frame in span)) for s, *span in steps]
        (root / f"{video}.eaf").write_text(eaf({"default": [], "steps": timed}))
    return [root, *data.extras(folder)]


def region(label, first, last, tag="steps"):
    value = {"ranges": [{"start": first, "end": last}], "timelinelabels": [label]}
    return {"type": "timelinelabels", "from_name": tag, "to_name": "video", "value": value}


def label_studio(data, folder):
    tasks = [
        {
            "id": number,
            "project": 1,
            "data": {"video": f"/data/upload/1/0a1b2c3d-{video}.mp4"},
            "annotations": [{"result": [region(s, first + 1, last) for s, first, last in steps]}],
        }
        for number, (video, steps) in enumerate(data.steps.items())
    ]
    (folder / "export.json").write_text(json.dumps(tasks, indent=1))
    return [folder / "export.json", "--fps", data.fps, *data.extras(folder)]


def _table(data, scale):
    rows = [
        (f"{video}.mp4", step, round(scale * first), round(scale * last))
        for video, steps in data.steps.items()
        for step, first, last in steps
    ]
    names = {"video": "File", "step": "narration", "start": "from", "end": "to"}
    return [tuple(names.values()), *rows], [f"--column={k}={v}" for k, v in names.items()]


def frames_csv(data, folder):
    rows, flags = _table(data, 1)
    source = write_csv(folder / "labels.csv", rows)
    return [source, *flags, "--unit", "frames", "--fps", data.fps, *data.extras(folder)]


def workbook(data, folder):
    (rows, flags), book = _table(data, 1000 / data.fps), openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell in book.active["B"]:
        cell.data_type = "s"  # openpyxl would take "=mix" for a formula
    book.save(folder / "labels.xlsx")
    return [folder / "labels.xlsx", *flags, "--unit", "milliseconds", *data.extras(folder)]


WRITERS = [ms_tcn, elan, label_studio, frames_csv, workbook]
