"""Recordings that could be misread without a word: each is read rightly, or the cause is named."""

import contextlib
import csv
import datetime
import io
import json

import numpy as np
import openpyxl
import pytest

from mtid.config import DataConfig
from mtid.data.catalog import Step, UnusableVideo
from mtid.data.layouts import read_catalog
from mtid.data.plausibility import FeatureFit
from mtid.labels.steps_csv import template
from mtid.labels.tables import csv_bytes
from mtid.text_files import MAX_TEXT_BYTES
from mtid_runtime.errors import DataError
from tests.factories import copy_of

STEPS = ("open", "take", "pour", "stir", "close")
HEADER = ["video", "task", "step", "start", "end", "split"]


def labels(scale=1):
    return [
        [video, "tea", step, scale * (20 * i + 8.5), scale * (20 * i + 20), split]
        for video, split in {"a": "train", "b": "train", "c": "train", "clip": "test"}.items()
        for i, step in enumerate(STEPS)
    ]


def write(root, rows=None, header=HEADER, fps=1, width=16, lengths=(100, 101, 103, 102)):
    """Four videos whose features drift slowly, as those of real ones do."""
    (root / "features").mkdir(exist_ok=True)
    (root / "steps.csv").write_bytes(csv_bytes([header, *(rows or labels())]))
    for seed, (video, seconds) in enumerate(zip(["a", "b", "c", "clip"], lengths, strict=True)):
        noise = np.random.default_rng(seed).standard_normal((seconds * fps, width))
        np.save(root / "features" / video, noise.cumsum(axis=0))
    return root


def transpose(root, pattern="*"):
    for path in root.glob(f"features/{pattern}"):
        np.save(path, np.load(path).T)


@pytest.fixture
def said(cli, tmp_path):
    return lambda: cli("mtid", "data", tmp_path).err


@pytest.fixture
def windows(cli, tmp_path):
    def read():
        result = cli("mtid", "data", tmp_path, "--out", tmp_path / "w.npz")
        assert result.status == 0 and "Warning" not in result.err, result.err
        return {key: value.tolist() for key, value in np.load(tmp_path / "w.npz").items()}

    return read


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({}, "*"),
        ({"width": 128}, "*"),
        ({"width": 512, "lengths": [100] * 4}, "*"),
        ({"width": 104, "lengths": [100] * 4}, "*"),
        ({"width": 128}, "a.npy"),
        ({"width": 128}, "c.npy"),
        ({}, "b.npy"),
    ],
)
def test_transposed_features(tmp_path, cli, said, options, pattern):
    write(tmp_path, **options)
    assert "Warning" not in said()
    transpose(tmp_path, pattern)
    result = cli("mtid", "data", tmp_path)
    assert result.refused("look transposed") and "one encoder" not in result.err


@pytest.mark.parametrize(
    ("real", "description", "scale", "words"),
    [
        (15, {"frame_rate": 15}, 1, ["'frame_rate' is not known", "about 15 rows a second"]),
        (30, {"fps": 15}, 1, ["about 30 rows a second, not 15"]),
        (3, {}, 1, ["about 3 rows a second, not 1", '"partly_labelled": true']),
        (15, {"fps": 30}, 1, ["about 15 rows a second, not 30"]),
        (1, {"fps": 3}, 1, ["about 1 rows a second, not 3"]),
        (1, {}, 1000, ["in milliseconds"]),
        (1, {}, 30, ["in frames, about 30 a second"]),
        (3, {"fps": 3}, 3, ["in frames, about 3 a second"]),
        (1, {}, 1 / 60, ["in minutes"]),
        (1, {"partly_labelled": True}, 1 / 60, ["in minutes"]),
        (1, {"partly_labelled": True}, 30, ["in frames"]),
    ],
)
def test_a_wrong_rate_or_unit(tmp_path, cli, real, description, scale, words):
    write(tmp_path, labels(scale), fps=real)
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    out = tmp_path / "m.pt"
    for command in (["data", tmp_path], ["train", "--data", tmp_path, "--out", out]):
        result = cli("mtid", *command)
        assert result.refused() and all(word in result.err for word in words), result.err
    assert not out.exists()


def test_labels_that_really_stop_early_can_say_so(tmp_path, cli, windows):
    write(tmp_path, lengths=(300, 900, 250, 400))
    result = cli("mtid", "data", tmp_path)
    assert result.refused("cover little")
    (tmp_path / "dataset.json").write_text(result.err[result.err.index("{") :])
    assert len(windows()["steps"]) == 3


def test_long_steps_in_minutes_on_features_whose_rate_is_certain():
    def mismatch(end, partly_labelled=False):
        fit, rows = FeatureFit(1, partly_labelled, extracted=True), np.ones((1800, 16))
        fit.add("a", None, rows, [Step(n, n * end / 3, (n + 1) * end / 3) for n in range(3)])
        return fit.mismatch()

    assert "in minutes" in mismatch(29)
    assert mismatch(29, partly_labelled=True) is mismatch(300) is None


def test_some_videos_at_another_rate_or_under_each_others_names():
    def mismatch(*stretches, count=10):
        fit = FeatureFit(1, False, False)
        for n, stretch in enumerate([*stretches, *[1] * (count - len(stretches))]):
            end, rows = 100 + 17 * n, np.ones((int(stretch * (102 + 17 * n)), 16))
            with contextlib.suppress(UnusableVideo):
                fit.add(str(n), None, rows, [Step(0, 0, end)])
        return fit.mismatch()

    assert "3 of the 10 videos seem to have 2 times the rows" in mismatch(2, 2, 2)
    assert "5 of the 10 videos seem to have 3 times the rows" in mismatch(*[3] * 5)
    assert "long after their features in 3 of 10" in mismatch(0.5, 0.8, 0.7, 1.4)
    assert mismatch(2, 2) is mismatch(1.8, 2.4, 3, 7) is mismatch(0.5, 0.8) is None
    run_on = np.tile([1, 1, 1.1, 1, 1.35], 8)
    assert mismatch(*run_on) is None and "about 1.2 rows" in mismatch(*1.2 * run_on)


def test_a_rate_that_is_a_little_off_or_off_in_one_split(tmp_path, cli):
    def outcome(length_of):
        rows = []
        for n, step in enumerate((10, 14, 20, 26, 31, 40, 12, 22, 33)):
            split = "train" if n < 6 else "test"
            rows += [[n, "tea", s, step * i, step * (i + 1), split] for i, s in enumerate(STEPS)]
            noise = np.random.default_rng(n).standard_normal((int(length_of(5 * step, split)), 16))
            np.save(tmp_path / f"features/{n}", noise.cumsum(axis=0))
        (tmp_path / "steps.csv").write_bytes(csv_bytes([HEADER, *rows]))
        return cli("mtid", "data", tmp_path)

    (tmp_path / "features").mkdir()
    assert not outcome(lambda end, _: end + 20).status
    assert outcome(lambda end, _: 1.2 * end).refused("83% of each", "about 1.2 rows a second")
    tripled = outcome(lambda end, split: end * (3 if split == "test" else 1))
    assert tripled.refused("3 of the 9 videos", "3 times the rows a second")
    slower = outcome(lambda end, split: end * (1.8 if split == "test" else 1))
    assert slower.refused("in the test split")


def test_a_video_whose_features_are_cut_short_is_skipped(tmp_path, cli):
    write(tmp_path, lengths=(100, 90, 103, 102))
    [skipped] = cli("mtid", "data", tmp_path, "--json").json["skipped"]
    assert skipped == {"video": "b", "reason": "features end at 90 s, but steps at 100 s"}


def test_an_unknown_key_is_named(tmp_path, said):
    (write(tmp_path) / "dataset.json").write_text('{"camera": "left"}')
    assert "'camera' is not known" in said() and "Error" not in said()


@pytest.mark.parametrize(
    ("row", "column", "value", "words"),
    [
        (4, 3, 8.85, "line 6: 'close', from 8.85 to 100 s, covers 4 others"),
        (4, 3, 28.5, "line 6: 'close', from 28.5 to 100 s, covers 3 others"),
        (0, 4, 100, "line 2: 'open', from 8.5 to 100 s, covers 4 others"),
        (4, 2, "closee", "line 6: 'closee' (1×) is like 'close' (3×)"),
        (4, 2, "colse", "line 6: 'colse' (1×) is like 'close' (3×)"),
        (4, 2, "close.", None),
        (4, 2, "close 2", None),
        (4, 2, "serve", None),
        (4, 3, 75, None),
    ],
)
def test_a_slip_in_one_cell(tmp_path, said, row, column, value, words):
    rows = labels()
    rows[row][column] = value
    write(tmp_path, rows)
    assert words in said() if words else "Warning" not in said()


def test_two_tiers_and_the_counts_of_steps(tmp_path, cli):
    hands = [["a", "tea", hand, 25 * i, 25 * i + 25, "train"] for i, hand in enumerate("lrlr")]
    result = cli("mtid", "data", write(tmp_path, labels() + hands), "--json")
    assert "two tiers" in result.err and "line 3: 'take' overlaps 'r' on line 23" in result.err
    counts = dict(zip(result.json["step_names"], result.json["step_counts"], strict=True))
    assert counts == dict.fromkeys(STEPS, 4) | {"l": 2, "r": 2}
    assert "4  close\n" in cli("mtid", "data", tmp_path).out


def test_real_overlaps_are_normal(shared):
    doubts = read_catalog(shared / "data/cooking", DataConfig()).doubts()
    assert len(doubts) == 1 and "chat masala" in str(doubts[0])  # for chaat masala


def test_constant_features_are_skipped(tmp_path, cli):
    np.save(write(tmp_path) / "features/a", np.zeros((100, 16)))
    np.save(tmp_path / "features/b", np.tile(np.arange(16), (100, 1)))
    skipped = cli("mtid", "data", tmp_path, "--json").json["skipped"]
    assert [entry["reason"] for entry in skipped] == ["a.npy is all zero", "b.npy is constant"]


@pytest.mark.parametrize("name", ["clip.npz", "clip.mp4.npy", "Clip.npy", "CLIP.MOV.NPY"])
def test_feature_files_under_other_names(tmp_path, windows, name):
    file = write(tmp_path) / "features/clip.npy"
    clean = windows()
    if name.endswith("npz"):
        np.savez_compressed(file.with_name(name), times=np.arange(102), rows=np.load(file))
        file.unlink()
    else:
        file.rename(file.with_name(name))
    assert windows() == clean


@pytest.mark.parametrize(
    ("video", "file"),
    [("x/y", "x_y.npy"), ("A", "a.npy"), ("7", "007.npy"), ("z", "z.pt"), ("z", "day 1/z.npy")],
)
def test_a_near_miss_is_named_and_never_read(tmp_path, cli, video, file):
    write(tmp_path, labels() + [[video, *row[1:]] for row in labels()[:5]])
    (target := tmp_path / "features" / file).parent.mkdir(exist_ok=True)
    target.write_bytes((tmp_path / "features/b.npy").read_bytes())
    [skipped] = cli("mtid", "data", tmp_path, "--json").json["skipped"]
    assert skipped["video"] == video and f"there is features/{file}" in skipped["reason"]


def test_features_in_a_linked_folder(tmp_path, windows):
    write(tmp_path)
    clean = windows()
    write(tmp_path, [[row[0].replace("clip", "day/clip"), *row[1:]] for row in labels()])
    (tmp_path / "disk").mkdir()
    (tmp_path / "features/clip.npy").rename(tmp_path / "disk/clip.npy")
    (tmp_path / "features/day").symlink_to(tmp_path / "disk")
    assert windows() == clean


def test_an_archive_of_several_matrices_is_skipped(tmp_path, cli):
    (write(tmp_path) / "features/a.npy").unlink()
    np.savez(tmp_path / "features/a", rgb=np.eye(100, 16), flow=np.eye(100, 16))
    assert "a.npz holds rgb (100, 16), flow" in cli("mtid", "data", tmp_path).out


def test_the_table_under_other_names(tmp_path, windows, said):
    write(tmp_path)
    clean = windows()
    (tmp_path / "steps.csv").rename(tmp_path / "Steps.CSV")
    assert windows() == clean
    (tmp_path / "Steps.CSV").rename(tmp_path / "steps (1).csv")
    assert "There is steps (1).csv" in said()

    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Labels")
    for row in [["My kitchen"], [], HEADER, *labels()]:
        sheet.append(row)
    sheet["D19"] = datetime.time(0, 0, 8, 500_000)
    sheet["E23"], sheet["E23"].number_format = datetime.time(1, 40), "h:mm"  # as typed: 1:40
    book.save(tmp_path / "steps.xlsx")
    (tmp_path / "steps.csv").write_bytes(template("abc"))
    assert windows() == clean
    write(tmp_path)
    assert windows() == clean
    (tmp_path / "steps.tsv").write_text("clip\tnarration\nthe source\tof steps.csv")
    assert windows() == clean
    write(tmp_path, labels()[1:])
    assert "steps.csv and steps.xlsx hold different steps" in said()
    (tmp_path / "steps.tsv").unlink()
    (tmp_path / "steps.csv").unlink()
    book.copy_worksheet(sheet)
    book.save(tmp_path / "steps.xlsx")
    assert "several sheets: Labels, Labels Copy" in said()
    (tmp_path / "steps.xlsx").write_text("video,task")
    assert "cannot be read as a workbook" in said()


def test_columns_that_are_missing_or_named_otherwise(tmp_path, cli, windows, said):
    write(tmp_path)
    clean = windows()
    write(tmp_path, labels(1000), [*HEADER[:3], "Start (ms)", "End [ms]", "split"])
    assert windows() == clean
    write(tmp_path, [[row[0], *row[2:]] for row in labels()], ["video", *HEADER[2:]])
    assert windows() == clean
    write(tmp_path, [[row[0], "", *row[2:]] for row in labels()])
    assert windows() == clean
    write(tmp_path, header=["video", "Recipe", "step", "start", "end", "role"])
    assert windows() == clean and "from the column 'Recipe'" in said()


def test_a_model_without_tasks_keeps_its_split_beside_a_column_of_recipes(
    recordings, tmp_path, cli
):
    root, model = copy_of(recordings, tmp_path), tmp_path / "m.pt"
    table = (root / "steps.csv").read_text()
    (root / "steps.csv").write_text(table.replace("task", "notes", 1))
    assert not cli("mtid", "train", "--data", root, "--model=guide", "--out", model).status
    score = cli("mtid", "eval", "--ckpt", model, "--data", root, "--json").json
    (root / "steps.csv").write_text(table.replace("task", "recipe", 1))
    assert cli("mtid", "eval", "--ckpt", model, "--data", root, "--json").json == score


def test_the_template_keeps_names_as_text(tmp_path, cli):
    names = ["\t=1+1", "red\x1b[31m", "a;=2", "\u202eevil", "bad\udcff", "-x"]
    content = template(names).decode("utf-8-sig")
    assert content.replace("\n", "").isprintable()
    for delimiter in ",;\t":
        cells = [c for row in csv.reader(io.StringIO(content), delimiter=delimiter) for c in row]
        assert not any(cell.startswith(("=", "-")) for cell in cells)
    (tmp_path / "features").mkdir()
    for name in names:
        np.save(tmp_path / "features" / name, np.eye(3))
    header, *lines = content.splitlines()
    filled = [f"{line[:-4]},t,s,{i},{i + 1}" for line in lines for i in range(3)]
    (tmp_path / "steps.csv").write_text("\n".join([header, *filled]))
    report = cli("mtid", "data", tmp_path, "--json").json
    assert (report["skipped"], sum(report["windows"].values())) == ([], len(names))


@pytest.mark.parametrize("name", ["steps.csv", "dataset.json"])
def test_a_text_file_past_the_limit(tmp_path, said, name):
    with (write(tmp_path) / name).open("ab") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    assert f"{name} holds more than 64 MiB" in said()


def test_too_many_names_can_be_read_but_not_trained(tmp_path, said):
    write(tmp_path, [["a", "t", f"step {i}", i / 60, i / 60, "train"] for i in range(5001)])
    assert "the limit for training is 5,000" in (message := said()) and "Error" not in message
    with pytest.raises(DataError, match="5,001 step names"):
        read_catalog(tmp_path, DataConfig()).check_trainable()
    read_catalog(write(tmp_path), DataConfig()).check_trainable()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("#N/A", "line 2: '#N/A' is a spreadsheet's error"),
        ("#WERT!", "line 2: '#WERT!' is a spreadsheet's error"),
        ("nan", "line 2: 'nan' stands for a missing value"),
        ("cafÃ©", "line 2: 'cafÃ©' is 'café' in the wrong encoding"),
        ("open\u200e", None),
        ("налить".encode("cp1251").decode("cp1252"), "line 2: step 'íàëèòü' looks like another"),
        ("#2", None),
        ("Größe ändern", None),
    ],
)
def test_a_damaged_name(tmp_path, said, name, words):
    rows = labels()
    rows[0][2] = rows[5][2] = name
    write(tmp_path, rows)
    assert words in said() if words else "Warning" not in said()
