"""`mtid follow`, and the rows that it writes."""

import csv
import json

import numpy as np
import pytest

from mtid.config import DataConfig
from mtid.data.dataset import load_dataset
from mtid.features.encoders import load_encoder
from mtid.features.extraction import extract_features
from mtid.following.inputs import Finder
from mtid.following.label_file import LabelFile
from mtid.following.trained import Trained
from mtid.labels.reader import MODEL, Options, Row
from mtid.labels.steps_csv import read_steps
from mtid_runtime.errors import OutputError
from tests.factories import copy_of
from tests.test_commands import run_without
from tests.test_manual import STORED
from tests.videos import plain, write_video


@pytest.fixture
def follow(cli, guide_bundle):
    return lambda *arguments: cli("mtid", "follow", guide_bundle.root, *arguments)


@pytest.fixture(scope="module")
def video(kitchen):
    tea = kitchen.catalog.tasks.index("Make tea")
    return next(video for video in kitchen.read_videos("test") if video.task == tea)


def saved(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, rows)
    return path


def test_the_timeline_has_the_steps_and_names_those_never_seen(follow, video, kitchen, tmp_path):
    names = [kitchen.catalog.steps[step.id] for step in video.steps]
    (whole,) = follow(saved(tmp_path / "a.npy", video.features), "--json").json["videos"]
    assert (whole["video"], whole["task"], whole["unseen"]) == ("a", "Make tea", [])
    assert [segment["step"] for segment in whole["segments"]] == names
    starts = [segment["start"] for segment in whole["segments"]]
    assert starts == pytest.approx([step.start for step in video.steps], abs=2)

    cut = saved(tmp_path / "$b$.npy", video.features[: int(video.steps[-1].start)])
    for _ in range(2):  # its own plot may be replaced
        outcome = follow(cut, "--task", "Make tea", "--plot", tmp_path / "t.svg")
        assert outcome.out.partition("never seen:")[2].split() == ["stir"]
    assert "never seen" in (tmp_path / "t.svg").read_text()
    assert follow(cut, "--task", "Make toast").refused("'Make tea'")


def test_a_checkpoint_follows_as_its_bundle_does(cli, follow, guide_file, video, tmp_path):
    source = saved(tmp_path / "a.npy", video.features)
    assert cli("mtid", "follow", guide_file, source, "--json").json == follow(source, "--json").json
    for old in ("model.pt", "model.bundle"):
        assert cli("mtid", "follow", STORED / old, source).refused("mtid guide --ckpt")


def test_a_bundle_labels_a_dataset_without_the_training_extra(guide_bundle, video, tmp_path):
    saved(tmp_path / "features/café.npy", video.features)
    (tmp_path / "dataset.json").write_text(json.dumps({"fps": 1}))
    (steps := tmp_path / "steps.csv").write_text("video,task,step,start,end\ncafé,,,,\n", "utf-8")
    arguments = ["follow", guide_bundle.root, tmp_path, "--out", steps]
    assert "pour water" in run_without(["torch", "onnx"], "mtid", arguments).stdout
    assert "pour water" in steps.read_text("utf-8")


def test_features_are_read_at_their_own_rate(follow, video, tmp_path):
    expected = follow(saved(tmp_path / "a.npy", video.features), "--json").json
    fast = video.features.repeat(5, axis=0)
    inside = saved(tmp_path / "set/features/day 1/a.npy", fast)
    (tmp_path / "set/dataset.json").write_text(json.dumps({"fps": 5}))
    loose = saved(tmp_path / "loose/a.npy", fast)
    assert follow(loose).refused("--feature-fps")
    assert follow(loose.parent, "--feature-fps", 5, "--json").json == expected
    expected["videos"][0]["video"] = "day 1/a"
    assert follow(inside, "--json").json == follow(tmp_path / "set", "--json").json == expected
    assert follow(loose, tmp_path / "a.npy").refused("would both be the video 'a'")
    assert follow(saved(tmp_path / "t.npy", video.features.T)).refused("transposed")


def test_a_video_gets_the_rows_and_the_name_of_its_features(guide, encoder, tmp_path):
    (tmp_path / "videos/day 1").mkdir(parents=True)
    write_video(tmp_path / "videos/day 1/a.mp4", [plain(6 * level) for level in range(40)])
    extract_features(tmp_path / "videos", tmp_path / "set", str(encoder))
    model = load_encoder(str(encoder))
    finder = Finder(
        Trained(guide.following, (), model.spec.width, model.spec, lambda: model.encode)
    )
    (footage,), (stored,) = (finder.find([tmp_path / name])[0] for name in ("videos", "set"))
    assert footage.name == stored.name == "day 1/a" and footage.is_footage
    np.testing.assert_array_equal(footage.read(), stored.read())


def test_a_dataset_gains_rows_for_its_unlabelled_videos(cli, follow, kitchen, video, tmp_path):
    data = copy_of(kitchen.catalog.root, tmp_path)
    lines = (labels := data / "steps.csv").read_text().splitlines(keepends=True)
    labels.write_text("".join(line for line in lines if not line.startswith(video.name)))
    before = read_steps(labels, Options()).rows
    saved(data / "features/noise.npy", 9 * np.random.default_rng(0).normal(size=(30, 32)))
    (data / "features/damaged.npy").write_bytes(b"no")

    report = follow(data, "--out", labels, "--json").json
    reasons = {entry["video"]: entry["reason"] for entry in report["skipped"]}
    assert report["rows_written"] == len(video.steps) and video.name not in reasons
    assert "unlike the training" in reasons["noise"] and "damaged.npy" in reasons["damaged"]
    assert read_steps(labels, Options()).rows[: len(before)] == before
    counted = cli("mtid", "data", data, "--json").json["model_labelled"]
    assert (counted["steps"], counted["videos"]) == (len(video.steps), 1)
    assert video.name in [one.name for one in load_dataset(data, 3, DataConfig()).usable["train"]]

    labels.write_text(corrected := labels.read_text().removesuffix("model\n") + "Ann\n")
    again = follow(data / f"features/{video.name}.npy", "--out", labels)
    assert "already has its steps" in again.out and labels.read_text() == corrected


def test_a_new_file_has_model_in_every_row(follow, video, tmp_path):
    source = saved(tmp_path / "=a.npy", video.features)
    assert follow(source, "--out", tmp_path / "new/steps.csv").status == 0
    with (tmp_path / "new/steps.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {(r["video"], r["task"], r["labelled_by"]) for r in rows} == {("'=a", "Make tea", MODEL)}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            'Día 1\r\nNote;End (ms);Start (ms);Step;Video;Subset\r\n"x\ny";2500;0;cut;a;test',
            "Día 1\r\nNote;End (ms);Start (ms);Step;Video;Subset;labelled_by\r\n"
            '"x\ny";2500;0;cut;a;test\r\n;9000;4000;"pour; stir";b;train;model\r\n',
        ),
        (
            "video\ttask\tstep\tstart\tend\tsplit\nb.mp4\tTea\t\t\t\tval\nc\t\t\t\t\t\n",
            "video\ttask\tstep\tstart\tend\tsplit\tlabelled_by\nc\t\t\t\t\t\n"
            'b\tTea\t"pour; stir"\t4\t9\tval\tmodel\n',
        ),
    ],
)
def test_rows_are_added_in_the_files_own_layout(tmp_path, before, after):
    (path := tmp_path / "steps.csv").write_bytes(before.encode("utf-16"))
    LabelFile(path).add([Row(path, "", "b", "Tea", "pour; stir", 4, 9, labelled_by=MODEL)])
    assert path.read_bytes().decode("utf-8-sig") == after


def test_no_other_file_is_replaced_or_hidden(follow, video, tmp_path):
    (notes := tmp_path / "notes.csv").write_text("milk,eggs\n")
    source = saved(tmp_path / "a.npy", video.features)
    assert follow(source, "--out", notes).refused(notes, "left alone")
    assert notes.read_text() == "milk,eggs\n"
    (tmp_path / "steps.tsv").write_text("video\tstep\tstart\tend\na\tcut\t0\t2\n")
    with pytest.raises(OutputError, match=r"steps\.tsv holds this dataset's steps"):
        LabelFile(tmp_path / "steps.csv")
