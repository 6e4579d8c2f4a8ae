import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtid.config import DataConfig
from mtid.data.dataset import load_dataset
from mtid.labels.steps_csv import template
from mtid.text_files import MAX_TEXT_BYTES
from tests.factories import snapshot
from tests.mtid.labels import label_tools as tools
from tests.mtid.labels.label_tools import WRITERS, Recordings, eaf, region


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    (root := tmp_path_factory.mktemp("kitchen") / "features").mkdir()
    rows = [("video", "task", "step", "start", "end", "split")]
    for n, split in enumerate(["train", "train", "val", "test"]):
        np.save(root / f"take {n}", np.random.default_rng(n).normal(size=(100 + n, 9)).cumsum(0))
        for i, step in enumerate(["open", "pour water", "=mix", "café"]):
            rows.append(
                (f"take {n}", "ab"[n % 2], step, 5 * i + n % 2 / 5, 5 * i + 5 - n / 5, split)
            )
    tools.write_csv(root.parent / "steps.csv", rows)
    (root.parent / "dataset.json").write_text('{"fps": 5}')
    return Recordings(root.parent)


def content(root):
    dataset = load_dataset(root, 3, DataConfig(), ["train", "val", "test"])
    windows = [column.tobytes() for w in dataset.windows.values() for column in vars(w).values()]
    return dataset.catalog.tasks, dataset.catalog.steps, dataset.videos, windows


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", ["kitchen", "gtea"])
def test_each_form_converts_back_to_the_same_windows(request, cli, convert, tmp_path, name, writer):
    data = request.getfixturevalue("kitchen" if name == "kitchen" else "shared")
    data = data if name == "kitchen" else Recordings(data / "data/gtea")
    arguments = writer(data, tmp_path)
    before = snapshot(tmp_path)
    result = convert(*arguments)
    assert result.status == 0 and "Warning" not in result.err, result.err
    assert content(tmp_path / "out") == content(data.root)
    assert result.out == cli("mtid", "data", data.root).out
    assert before.items() <= snapshot(tmp_path).items()


def test_files_that_others_wrote(shared, convert):
    epic, names = shared / "data/labels/epic_kitchens.csv", ["video=video_id", "step=narration"]
    assert convert(epic).refused("no column named video", "video_id", "--column")
    flags = [f"--column={c}" for c in [*names, "start=start_timestamp", "end=stop_timestamp"]]
    result = convert(epic, *flags, "--json")
    assert result.steps[1] == ("P01_11", "put down plate", 1.56, 2.45)
    assert len(result.steps) == sum(result.json["step_counts"]) == epic.read_text().count("\n") - 1
    assert result.json["tasks"] == 1
    flags = [f"--column={c}" for c in [*names, "start=start_frame", "end=stop_frame"]]
    assert convert(epic, *flags).refused("in frames", "--fps")
    assert convert(epic, *flags, "--fps", 60).steps[1][2:] == (1.55, 2.45)
    result = convert(shared / "data/labels/label_studio.json")
    assert result.steps == [
        ("opossum_snow_short", "Car", 0, 0.4),
        ("opossum_snow_short", "croquet_ball", 0.16, 0.6),
    ]
    assert "mtid features" in result.out


def test_a_rate_or_unit_is_never_guessed(kitchen, convert, tmp_path):
    source, *flags = tools.frames_csv(kitchen, tmp_path)
    columns, extras = flags[:4], flags[8:]
    assert convert(source, *columns).refused("line 2", "--unit")
    assert convert(source, *columns, "--unit=frames", *extras).refused("--fps")
    wrong = convert(source, *columns, "--unit=seconds", *extras)
    assert wrong.refused("Nothing was written", "in frames, about 5 a second")
    assert convert(*tools.label_studio(kitchen, tmp_path)[:1]).refused("frame rate", "--fps")
    bare = shutil.copytree(kitchen.features, tmp_path / "rows")
    source = tools.elan(kitchen, tmp_path)[0]
    assert convert(source, "--features", bare).refused("--feature-fps")
    for flag in ("--fps", "--feature-fps"):
        assert convert(source, "--features", bare, flag, 5, "--json").json["tasks"] == 1
        assert json.loads((tmp_path / "out/dataset.json").read_text()) == {"fps": 5}
    assert convert(source, "--features", kitchen.root, "--feature-fps", 2).refused("gives 5 rows")
    assert convert(source, "--fps", "nan").refused("--fps must be")
    assert convert(source, "--unit", "frames").refused("--unit does not apply to ELAN")


def test_labels_join_extracted_features_and_are_never_replaced(kitchen, cli, tmp_path):
    source, *_, videos = tools.elan(kitchen, tmp_path)
    out = shutil.copytree(kitchen.root, tmp_path / "out")

    def run(*flags, out=out):
        before = snapshot(tmp_path)
        result = cli("mtid", "convert", source, "--out", out, "--videos", videos, *flags)
        assert result.status == 0 or snapshot(tmp_path) == before
        return result

    assert run().refused("already has labels")
    (out / "steps.csv").write_text("video,task,step,start,end\ntake 0,my task,,,")
    assert run().refused("already has labels")
    (out / "steps.csv").write_bytes(template(kitchen.videos))
    assert run("--features", kitchen.features).refused("already has features")
    assert run(out=source / "inner").refused("never changed")
    assert run(out=videos).refused("left alone")
    assert run().status == 0
    assert content(out) == content(kitchen.root)


def test_the_table_of_videos(kitchen, convert, tmp_path):
    arguments = tools.elan(kitchen, tmp_path)
    table = (tmp_path / "videos.csv").read_text()
    for old, new, message in [
        ("take 3", "take 9", "no row for the video 'take 3'"),
        (",test", ",maybe", "line 5: split is 'maybe'"),
        (",test", ",", "line 5: split is empty"),
        ("take 3", "take 2", "line 5: the video 'take 2.mp4' has another task or split"),
        (table, "video,notes\ntake 0,dark", "no column named task or split"),
        (",a,", ",#REF!,", "line 2: '#REF!' is a spreadsheet's error"),
    ]:
        (tmp_path / "videos.csv").write_text(table.replace(old, new))
        assert convert(*arguments).refused("videos.csv", message)


def test_ms_tcn_as_it_is_passed_around(kitchen, convert, tmp_path):
    root, *flags = tools.ms_tcn(kitchen, tmp_path)
    assert convert(root).refused("--fps")
    assert convert(root, *flags, "--split", 2).refused("train.split2.bundle", "test.split1.bundle")
    assert {step for _, step, *_ in convert(root, *flags, "--ignore=Open").steps} == {
        "pour water",
        "'=mix",
        "café",
    }
    np.save(root / "features/take 0", np.load(kitchen.features / "take 0.npy"))  # time × width
    frames = root / "groundTruth/take 1.txt"
    frames.write_bytes(
        frames.read_text().replace("café", "1").replace("\n", " \r\n").encode("utf-16")
    )
    (root / "groundTruth/.DS_Store").write_bytes(bytes(9))
    assert convert(root, *flags).status == 0
    assert content(tmp_path / "out") == content(kitchen.root)
    (root / "splits/val.split1.bundle").unlink()
    assert "no list of split 1 has them: take 2." in convert(root, *flags).err
    (root / "splits/val.split1.bundle").write_text("take 0.txt")
    assert convert(root, *flags).refused("line 1", "in the train list too")
    shutil.rmtree(root / "splits")
    assert "seeded" in convert(root, *flags, "--json").json["split"]
    frames.write_text("open\nopne\n")
    assert convert(root, *flags).refused("take 1.txt, line 2: 'opne' is not in mapping.txt")


def test_ms_tcn_names_what_it_doubts(kitchen, convert, tmp_path):
    root, *flags = tools.ms_tcn(kitchen, tmp_path)
    (root / "mapping.txt").unlink()
    frames = root / "groundTruth/take 0.txt"
    frames.write_text(frames.read_text().replace("open", "").replace("café", "action_end"))
    (root / "groundTruth/take 1.txt").write_text("background\n" * 101)
    assert convert(root, *flags).refused("take 0, with 75 labels for 100 frames", "--feature-fps")
    result = convert(root, *(flags := [*flags, "--feature-fps=5"]))
    assert "for want of steps: take 1." in result.err and "aligned at their start" in result.err
    assert "action_end" not in {step for _, step, *_ in result.steps}
    assert convert(root, *flags, "--ignore=pour watr").refused("Correct it to 'pour water'")
    assert "No step is named 'idle'" in convert(root, *flags, "--ignore=idle").err
    assert "--ignore" not in convert(root, *flags, "--ignore=action_end").err


def test_linked_folders_are_followed(kitchen, convert, tmp_path):
    source, *flags = tools.elan(kitchen, tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (source / "take 1.eaf").rename(elsewhere / "take 1.eaf")
    (source / "linked").symlink_to(elsewhere)
    (elsewhere / "loop").symlink_to(source)
    (elsewhere / "up").symlink_to(tmp_path)
    assert convert(source, *flags).status == 0
    assert content(tmp_path / "out") == content(kitchen.root)


def test_the_rate_of_features_that_come_later(kitchen, convert, tmp_path):
    source = tools.elan(kitchen, tmp_path)[0]
    assert convert(source).status == 0 and not (tmp_path / "out/dataset.json").exists()
    assert convert(source, "--feature-fps", 5).status == 0
    assert json.loads((tmp_path / "out/dataset.json").read_text()) == {"fps": 5}


@pytest.mark.parametrize(
    ("unit", "times", "seconds"),
    [
        ("milliseconds", ("1,500", "2,000"), (1.5, 2)),
        ("milliseconds", ("1.500", "1.200.000"), (1.5, 1200)),
        ("milliseconds", ("0.5", "1.500"), (0.0005, 0.0015)),
        ("frames", ("1,500", "1,200,000"), (150, 120_000)),
        ("frames", ("500", "1,500"), None),
    ],
)
def test_thousands_separators(convert, tmp_path, unit, times, seconds):
    rows = [("video", "step", "start", "end"), ("a", "pour", *times)]
    result = convert(tools.write_csv(tmp_path / "a.csv", rows), "--unit", unit, "--fps", 10)
    assert result.steps[0][2:] == seconds if seconds else result.refused("'1,500' is ambiguous")


def test_elans_tiers_links_and_offsets(convert, tmp_path):
    file = tmp_path / "session.eaf"
    media = (
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/a.wav" MIME_TYPE="audio/x-wav" TIME_ORIGIN="9"/>'
        '<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/my%20clip.MP4" MIME_TYPE="video/mp4" '
        'TIME_ORIGIN="1500"/>'
    )
    tiers = {"steps": [("cut & peel", 0, 2250), (" ", 3000, 4000)], "German": [("schälen", "a1")]}
    file.write_text(eaf(tiers | {"loose": [("stir", 5000, None)], "loop": [("x", "a5")]}, media))
    assert convert(file).refused("'steps', 'German'", "--tier")
    assert convert(file, "--tier", "step").refused("No tier named 'step'", "'steps'")
    assert convert(file, "--tier", "steps").steps == [("my clip", "cut & peel", 1.5, 3.75)]
    assert convert(file, "--tier", "German").steps == [("my clip", "schälen", 1.5, 3.75)]
    assert convert(file, "--tier", "loose").refused("'stir' has no times")
    assert convert(file, "--tier", "loop").refused("'x' has no times")
    (both := tmp_path / "both").mkdir()
    for name in ("a.eaf", "b.eaf"):
        shutil.copy(file, both / name)
    assert convert(both, "--tier", "steps").refused("both label the video 'my clip'")
    file.write_text(file.read_text()[:-30])
    assert convert(file).refused("cannot be read as an ELAN file", "line")


REGION = region("pour", 26, 50)
DATA = {"video": "/data/local-files/?d=day%201/my%20clip.mp4", "fps": 25}


def webhook(attribute):
    config = f'<View><Video name="video" value="$video" {attribute}/></View>'
    task = {"id": 1, "data": DATA}
    return {"annotation": {"result": [REGION]}, "task": task, "project": {"label_config": config}}


@pytest.mark.parametrize(
    ("export", "flags"),
    [
        (webhook('frameRate="$fps"'), []),
        (webhook('framerate="0.04"'), []),
        ({"result": [REGION], "task": {"data": DATA}}, ["--fps=25"]),
        ([{"url": "s3://b/my clip.mov", "id": 1, "steps": [REGION["value"]]}], ["--fps=25"]),
    ],
)
def test_label_studios_forms(convert, tmp_path, export, flags):
    (tmp_path / "e.json").write_text(json.dumps(export))
    assert convert(tmp_path / "e.json", *flags).steps == [("my clip", "pour", 1, 2)]


@pytest.mark.parametrize(
    ("address", "video"),
    [
        ("/data/upload/3/0a1b2c3d-my_clip_2.mp4", "my clip (2)"),
        ("/storage-data/uploaded/?filepath=upload/3/0a1b2c3d-a_b.mp4", "a_b"),
        ("/data/upload/3/ffffffff-kept.mp4", "ffffffff-kept"),
        ("/tasks/1/resolve/?fileuri=czM6Ly9iL2RheSAxL2MubXA0", "day 1/c"),
        ("https://example.org/day%201/c.mp4?signature=a+b", "day 1/c"),
    ],
)
def test_label_studios_addresses(convert, tmp_path, address, video):
    (tmp_path / "rows/day 1").mkdir(parents=True)
    for name in ("my clip (2)", "a b", "a_b", "ffffffff-kept", "day 1/c", "c"):
        np.save(tmp_path / "rows" / name, np.arange(20).reshape(10, 2))
    result = [region(step, 3 * i + 1, 3 * i + 3) for i, step in enumerate("xyz")]
    tasks = [{"id": 1, "data": {"video": address}, "annotations": [{"result": result}]}]
    (tmp_path / "e.json").write_text(json.dumps([*tasks, {"id": 2, "data": DATA}]))
    converted = convert(
        tmp_path / "e.json", "--fps=1", "--feature-fps=1", "--features", tmp_path / "rows"
    )
    assert converted.steps[0] == (video, "x", 0, 3)
    assert "for want of submitted labels: task 2 of" in converted.err


def test_label_studios_rival_annotations(convert, tmp_path):
    def run(annotations, *flags):
        task = {"id": 7, "data": DATA, "annotations": annotations}
        task["predictions"] = [{"result": [region("guess", 1, 2)]}]
        (tmp_path / "e.json").write_text(json.dumps([task]))
        return convert(tmp_path / "e.json", "--fps=25", *flags)

    one = {"completed_by": 1, "result": [REGION]}
    two = {"completed_by": {"id": 2, "email": "b@example.org"}, "result": [region("stir", 1, 5)]}
    assert run([]).refused("no timeline labels")
    assert run([one, two]).refused("2 annotations that differ", "task 7 by 1", "--annotator")
    assert run([one, two], "--annotator=b@example.org").steps[0][1] == "stir"
    assert run([one, two | {"ground_truth": True}]).steps[0][1] == "stir"
    assert run([one, two | {"was_cancelled": True}]).steps[0][1] == "pour"
    tags = [{"result": [REGION, region("left", 1, 5, "hands")]}]
    assert run(tags).refused("'hands', 'steps'", "--tier")
    assert run(tags, "--tier=hands").steps == [("my clip", "left", 0, 0.2)]
    assert run([{"result": [region("pour", 0, 5)]}]).refused("task 7", "count from 1")


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.eaf"])
def test_a_source_past_the_limit(convert, tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    assert convert(tmp_path / name).refused(name, "more than 64 MiB")


SCRAPS = st.binary(max_size=2) | st.sampled_from([b"null", b"[]", b"-", b"9" * 400, b'"', b"\n"])


@pytest.mark.parametrize("writer", WRITERS)
def test_fuzzed_sources_are_converted_or_refused(kitchen, convert, tmp_path, writer):
    source, *flags = writer(kitchen, tmp_path)
    file = source if source.is_file() else min(source.rglob("take 0.[te]*"))
    original = file.read_bytes()

    @settings(max_examples=settings().max_examples // 5)
    @given(st.integers(0, len(original)), st.integers(0, 3), SCRAPS)
    def check(position, length, scrap):
        file.write_bytes(original[:position] + scrap + original[position + length :])
        result = convert(source, *flags)
        assert result.status == 0 or result.refused(tmp_path)

    check()


def test_elans_labels_belong_to_the_linked_video(kitchen, convert, tmp_path):
    def run(linked):
        media = f'<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/{linked}.mp4" MIME_TYPE="video/mp4"/>'
        steps = [(step, 6000 * i, 6000 * i + 6000) for i, step in enumerate("xyz")]
        (tmp_path / "take 1.eaf").write_text(eaf({"steps": steps}, media))
        return convert(tmp_path / "take 1.eaf", "--features", kitchen.root)

    assert (other := run("take 2")).steps[0][0] == "take 2"
    assert "named like another video" in other.err
    for linked in ("take 1", "Take 1", "renamed since"):
        assert (same := run(linked)).steps[0][0].lower() == "take 1" and "Warning" not in same.err


def test_elan_files_with_labels_on_different_tiers(convert, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "a.eaf").write_text(eaf({"steps": [("cut", 0, 900)], "notes": []}))
    (source / "b.eaf").write_text(eaf({"steps": [], "notes": [("too dark", 0, 900)]}))
    assert convert(source).refused("different tiers", "--tier 'notes,steps'")
    assert len(convert(source, "--tier", "notes,steps").steps) == 2
    assert convert(source, "--tier", "steps").steps == [("a", "cut", 0, 0.9)]
    (source / "b.eaf").write_text(eaf({"Ada's steps": [("cut", 0, 900)]}))
    assert len(convert(source).steps) == 2


def test_a_backup_never_replaces_ms_tcns_labels(kitchen, convert, tmp_path):
    root, *flags = tools.ms_tcn(kitchen, tmp_path)
    frames = root / "groundTruth/take 0.txt"
    frames.with_suffix(".txt~").write_text(frames.read_text().replace("open", "SIL"))
    said = convert(root, *flags).err
    assert content(tmp_path / "out") == content(kitchen.root) and "take 0.txt~" in said
    assert convert(frames.parent, *flags).refused("Give the folder that holds it")
    shutil.rmtree(frames.parent)
    frames.parent.mkdir()
    assert convert(root, *flags).refused(frames.parent, "holds no labels")


def test_a_folder_with_several_kinds_of_file(convert, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "a.txt").write_text("video\tstep\tstart\tend\na\tcut\t0\t5\n")
    assert convert(source).steps == [("a", "cut", 0, 5)]
    (source / "b.csv").write_text("video,step,start,end\nb,cut,0,5\n")
    (source / "c.ods").write_text("")
    assert f"are not read: {source / 'a.txt'}, {source / 'c.ods'}." in convert(source).err
    (source / "d.eaf").write_text(eaf({"steps": [("cut", 0, 5000)]}))
    assert (result := convert(source)).steps == [("d", "cut", 0, 5)] and "b.csv" in result.err


def test_steps_in_a_column_named_task(convert, tmp_path):
    rows = [("video", "Task", "start", "end"), ("a", "cut", 0, 5), ("a", "stir", 5, 8)]
    source = tools.write_csv(tmp_path / "a.csv", rows)
    result = convert(source, "--column=step=task", "--unit=seconds", "--json")
    assert (result.json["task_names"], result.json["step_names"]) == (["task"], ["cut", "stir"])


def test_label_studios_default_rate_is_not_trusted_for_the_features(convert, tmp_path):
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "rows/my clip", np.arange(600).reshape(300, 2))  # 10 s at 30 a second
    result = [region(step, 80 * i + 1, 80 * i + 80) for i, step in enumerate("xyz")]
    (tmp_path / "e.json").write_text(json.dumps({"result": result, "task": {"data": DATA}}))
    arguments = (tmp_path / "e.json", "--fps=25", "--features", tmp_path / "rows")
    assert convert(*arguments).refused("Add --feature-fps")
    assert convert(*arguments, "--feature-fps=30").steps[0] == ("my clip", "x", 0, 3.2)


def test_the_next_step_when_there_are_no_features_yet(kitchen, convert, tmp_path):
    source = tools.elan(kitchen, tmp_path)[0]
    assert "mtid features VIDEO_DIR" in convert(source).out
    advice = convert(source, "--feature-fps", 5).out
    assert "mtid features" not in advice and f"into {tmp_path / 'out/features'}" in advice


def test_bare_numbers_are_seconds_unless_something_says_otherwise(convert, tmp_path):
    def run(end, *flags):
        rows = [("video", "step", "start", "end"), ("a", "cut", 0, end)]
        return convert(tools.write_csv(tmp_path / "a.csv", rows), *flags)

    assert run(90).steps == [("a", "cut", 0, 90)]
    assert run(90, "--fps=30").refused("they count frames", "--unit")
    assert run(4500).refused("75 minutes", "--unit")
    assert run(4500, "--unit=seconds").steps == run("75:00").steps == [("a", "cut", 0, 4500)]


@pytest.mark.parametrize("named", ["session", "front"])
def test_each_camera_of_an_elan_file_gets_the_labels(convert, tmp_path, named):
    def run(paths, *features, file=tmp_path / f"{named}.eaf"):
        media = "".join(
            f'<MEDIA_DESCRIPTOR MEDIA_URL="file:///{path}" MIME_TYPE="unknown" TIME_ORIGIN="{ms}"/>'
            for path, ms in zip(paths, (0, 1000, 5), strict=False)
        )
        steps = [(step, 6000 * i, 6000 * i + 6000) for i, step in enumerate("xyz")]
        file.write_text(eaf({"steps": steps}, media))
        shutil.rmtree(rows := tmp_path / "rows", ignore_errors=True)
        for seed, name in enumerate(features):
            (rows / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(rows / name, np.random.default_rng(seed).normal(size=(20, 4)).cumsum(0))
        result = convert(file, *(["--features", rows, "--feature-fps=1"] if features else []))
        return result if result.status else {v: t for v, step, t, _ in result.steps if step == "y"}

    cameras, alike = ["front.mp4", "side.mp4", "sound.wav"], ["a/clip.mp4", "b/clip.mp4"]
    assert run(cameras) == run(cameras, "front", "side") == {"front": 6, "side": 7}
    assert run(cameras, "side") == {"side": 7}
    assert run(alike, "a/clip", "b/clip") == {"a/clip": 6, "b/clip": 7}
    assert run(alike).refused("a/clip.mp4", "b/clip.mp4", "its own offset")
    assert run(["one.mp4", "two.mp4"], named).refused("'one' and 'two'")


def test_the_cameras_of_an_elan_file_share_a_split(convert, tmp_path):
    for folder in ("labels", "rows"):
        (tmp_path / folder).mkdir()
    stream = np.random.default_rng(0)
    for take in range(6):
        media = ""
        for camera in ("front", "side"):
            media += f'<MEDIA_DESCRIPTOR MEDIA_URL="file:///{camera}{take}.mp4" MIME_TYPE="video"/>'
            np.save(tmp_path / f"rows/{camera}{take}", stream.normal(size=(20, 4)).cumsum(0))
        steps = [(step, 6000 * i, 6000 * i + 6000) for i, step in enumerate("xyz")]
        (tmp_path / f"labels/{take}.eaf").write_text(eaf({"steps": steps}, media))
    flags = tmp_path / "labels", "--features", tmp_path / "rows", "--feature-fps=1"
    assert convert(*flags).status == 0
    for seed in range(5):
        tested = load_dataset(tmp_path / "out", 3, DataConfig(split_seed=seed), ["test"]).videos
        assert len(tested) == 4 and len({name[-1] for name in tested}) == 2

    splits = {"front": "train", "side": "test"}
    parted = [(f"{camera}{take}", splits[camera]) for camera in splits for take in range(6)]
    table = tools.write_csv(tmp_path / "videos.csv", [("video", "split"), *parted])
    assert "'side0' of 'front0' in train" in convert(*flags, "--videos", table).err


def test_each_label_studio_task_has_its_own_rate(convert, tmp_path):
    def run(rates, *flags, key="fps"):
        tasks = [
            {"data": {"video": f"{n}.mp4", key: rate}, "annotations": [{"result": [REGION]}]}
            for n, rate in enumerate(rates)
        ]
        (tmp_path / "e.json").write_text(json.dumps(tasks))
        result = convert(tmp_path / "e.json", *flags)
        return result if result.status else [round(50 / end) for *_, end in result.steps]

    def config(attribute):
        (tmp_path / "c.xml").write_text(webhook(attribute)["project"]["label_config"])
        return f"--label-config={tmp_path / 'c.xml'}"

    assert run([25, "50"]) == run([25, 50], "--fps=25", key="frameRate") == [25, 50]
    assert run([25, None]).refused("--fps")
    assert run([30, 30], "--fps=24").refused("data gives 30", "--label-config")
    assert run([25, 50], config("")) == [24, 24]
    assert run([50, None], config('frameRate="$speed"'), key="speed") == [50, 24]
    assert run([25], config("<")).refused("not XML with a Video tag")


@pytest.mark.parametrize("minimal", [False, True])
def test_label_studios_regions_on_the_sound(convert, tmp_path, minimal):
    def run(*flags, **more):
        data = {"video_url": "/data/upload/1/0a1b2c3d-clip.mp4"}
        value = {"start": 1.5, "end": 4.25, "channel": 0, "labels": ["pour"]} | more
        result = [{"type": "labels", "from_name": "tricks", "to_name": "audio", "value": value}]
        full = {"data": data, "annotations": [{"result": result}]}
        (tmp_path / "e.json").write_text(
            json.dumps([data | {"tricks": [value]} if minimal else full])
        )
        return convert(tmp_path / "e.json", *flags)

    assert run().steps == run("--fps=30").steps == [("clip", "pour", 1.5, 4.25)]
    assert run(labels=["pour", "fast"]).refused("second 1.5", "--ignore")
    assert run("--ignore=fast", labels=["pour", "fast"]).steps == run().steps
    assert run(text="a phrase").refused("no timeline labels")
