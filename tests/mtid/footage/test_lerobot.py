import json
import re
import shlex
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mtid.features.sources import find_sources
from mtid_bench.robot_files import (
    CAMERA,
    picture_bytes,
    write_bag,
    write_lerobot,
    write_lossless_video,
)
from mtid_runtime.errors import InputError
from tests.factories import snapshot
from tests.manual import ROOT
from tests.mtid.footage.clocks import FPS, clock, recorded, shown, steps
from tests.videos import BLOCKS, performance

EPISODES = [clock(33), clock(26, first=100), clock(40, first=200)]
SHOWN = {
    "episode_000000": [5, 15, 25, 32],
    "episode_000001": [105, 115, 125],
    "episode_000002": [205, 215, 225, 235],
}
STEPS = [["reach"] * 10 + ["grasp"] * 12 + ["lift"] * (len(frames) - 22) for frames in EPISODES]
SENTENCES = [[f"tidy {n % 2}"] * len(frames) for n, frames in enumerate(EPISODES)]
SPANS = [
    span
    for end in (3.3, 2.6, 4)
    for span in [("reach", 0, 1), ("grasp", 1, 2.2), ("lift", 2.2, end)]
]
VERSIONS = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


@pytest.fixture
def dataset(tmp_path):
    def write(version="v3.0", tasks=STEPS, name="my dataset", **options):
        return write_lerobot(tmp_path / name, version, EPISODES, tasks, FPS, **options)

    return write


@pytest.fixture
def converted(cli, tmp_path):
    def convert(root, *flags, columns=("step", "start", "end")):
        shutil.rmtree(out := tmp_path / "labels", ignore_errors=True)
        outcome = cli("mtid", "convert", root, "--out", out, *flags)
        assert outcome.status == 0, outcome.err
        return steps(out, *columns)

    return convert


def change_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_rows(folder, change):
    """`change` is given each row of each table, and alters it."""
    for file in folder.rglob("*.parquet"):
        rows = pq.read_table(file).to_pylist()
        for row in rows:
            change(row)
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=20)


def add_subtasks(root):
    def change(row):
        row["subtask_index"] = ["lift", "grasp", "reach"].index(STEPS[2][row["frame_index"]])

    change_rows(root / "data", change)
    names = {"subtask_index": [2, 0, 1], "subtask": ["reach", "lift", "grasp"]}
    pq.write_table(pa.table(names), root / "meta/subtasks.parquet")


def add_language(root):
    def change(row):
        zero = row["timestamp"] - row["frame_index"] / FPS
        entries = [("subtask", name, start) for name, start, _ in SPANS[2::-1]] + [
            ("plan", "1.", 0)
        ]
        row["language_persistent"] = [
            {"style": style, "content": text, "timestamp": zero + start}
            for style, text, start in entries
        ]

    change_rows(root / "data", change)


def add_sarm(root):
    def change(row):
        whole = [("task", 0, 2)]  # what the annotator writes when it is asked for dense steps only
        for prefix, spans in {"dense_": SPANS[6:], "sparse_": whole, "": whole}.items():
            for column, values in zip(
                ("names", "start_times", "end_times"), zip(*spans, strict=True), strict=True
            ):
                row[f"{prefix}subtask_{column}"] = list(values)

    change_rows(root / "meta/episodes", change)


def test_every_version_gives_the_rows_of_the_video(cli, dataset, encoder, tmp_path):
    for index, frames in enumerate(EPISODES):
        write_lossless_video(tmp_path / f"all/mp4/episode_{index:06d}.mp4", frames, FPS)
    for version in ("v2.0", "v2.1", "v3.0"):
        dataset(version, name=f"all/{version}")
        dataset(version, name=f"all/{version} pictures", pictures=True)
    out = tmp_path / "out"
    command = ("mtid", "features", tmp_path / "all", "--out", out, "--encoder", encoder, "--json")
    report = cli(*command).json
    assert len(report["extracted"]) == 21 and not report["skipped"]
    for name in report["extracted"]:
        expected = np.load(out / f"features/mp4/{name.split('/')[1]}.npy")
        np.testing.assert_array_equal(np.load(out / f"features/{name}.npy"), expected, name)
    aspects = json.loads((out / "dataset.json").read_text())["aspects"]
    assert aspects == {name: [1.5] for name in report["extracted"]}
    assert not cli(*command).json["extracted"]


def test_an_episode_may_begin_just_before_a_key_frame_of_an_open_group(dataset):
    root, frames = dataset(), [frame for episode in EPISODES for frame in episode]
    with av.open(str(next(root.rglob("*.mp4"))), "w") as container:
        options = {"crf": "1", "x264-params": "open-gop=1:keyint=12:b-adapt=0:scenecut=0"}
        stream = container.add_stream(
            "libx264rgb", FPS, options, width=24, height=16, pix_fmt="rgb24"
        )
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    sources = find_sources(root).named.values()
    read = [frame().mean((0, 1)) for source in sources for _, frame in source.frames(4)]
    np.testing.assert_allclose(read, np.mean(frames, (1, 2)), atol=0.9)


@pytest.mark.parametrize("add", [add_subtasks, add_language, add_sarm])
def test_each_way_of_storing_steps(dataset, converted, add):
    add(root := dataset(tasks=SENTENCES))
    assert converted(root) == SPANS
    assert converted(root, columns=["task"])[::3] == [("tidy 0",), ("tidy 1",), ("tidy 0",)]


def test_several_tiers_need_a_choice(cli, dataset, converted, tmp_path):
    root = dataset(tasks=[[step.upper() for step in episode] for episode in STEPS])
    add_language(root)
    command = ("mtid", "convert", root, "--out", tmp_path / "out")
    assert cli(*command).refused("language_persistent", "task_index", "--tier")
    assert cli(*command, "--tier", "dense").refused("language_persistent", "task_index")
    assert converted(root, "--tier", "language") == SPANS
    assert converted(root, "--tier", "task_index")[0] == ("REACH", 0, 1)


@VERSIONS
def test_a_sentence_for_each_episode_gives_a_template(cli, dataset, encoder, tmp_path, version):
    root, out = dataset(version, SENTENCES), tmp_path / "out"
    cli("mtid", "features", root, "--out", out, "--encoder", encoder)
    outcome = cli("mtid", "convert", root, "--out", out)
    assert outcome.status == 0 and "no steps" in outcome.out
    expected = [(name, f"tidy {n % 2}", "") for n, name in enumerate(SHOWN)]
    assert steps(out, "video", "task", "step") == expected


def test_splits_count_if_there_are_several(cli, dataset, converted, tmp_path):
    change_info(root := dataset(), splits={"train": "0:2", "validation": "2:3"})
    assert converted(root, columns=["split"])[::3] == [("train",), ("train",), ("val",)]
    change_info(root, splits={"train": "0:3", "test": "2:3"})
    assert cli("mtid", "convert", root, "--out", tmp_path / "out").refused("splits", "episode 2")


@VERSIONS
@pytest.mark.parametrize(
    "change",
    [
        lambda row: row.pop("frame_index"),
        lambda row: row.pop("timestamp"),
        lambda row: row.update(timestamp=row["timestamp"] + 0.1),
        lambda row: row.update(timestamp=row["timestamp"] + 500),
        lambda row: row.update(timestamp=float(np.float32(row["timestamp"] + 1.7e9))),
        lambda row: row.update(timestamp=[row["timestamp"]], task_index=[row["task_index"]]),
    ],
)
def test_untidy_frames_change_nothing(dataset, converted, version, change):
    change_rows((root := dataset(version)) / "data", change)
    assert shown(root) == SHOWN and converted(root) == SPANS


def test_language_is_on_the_clock_of_the_timestamps(dataset, converted):
    root = dataset(tasks=SENTENCES)
    change_rows(root / "data", lambda row: row.update(timestamp=row["timestamp"] + 7))
    add_language(root)
    assert converted(root) == SPANS


def test_timestamps_in_another_unit_are_refused(dataset):
    change_rows((root := dataset()) / "data", lambda r: r.update(timestamp=1000 * r["timestamp"]))
    with pytest.raises(InputError, match="100 s apart"):
        shown(root)


def test_timestamps_point_into_a_video_that_holds_more(dataset):
    root = dataset("v2.1")
    change_rows(root / "data", lambda row: row.update(timestamp=row["timestamp"] + 2))
    for frames, file in zip(EPISODES, sorted(root.rglob("*.mp4")), strict=True):
        write_lossless_video(file, clock(20, 60) + frames + clock(9, 60), FPS)
    assert shown(root) == SHOWN


@VERSIONS
def test_wrong_patterns_and_cameras_without_colour_files(dataset, converted, version):
    root = dataset(version)
    depth = {"dtype": "video", "info": {"video.is_depth_map": True}}
    cameras = {CAMERA: {"dtype": "video"}, "gone": {"dtype": "video"}, "depth": depth}
    change_info(root, features=cameras, data_path="{nothing}.parquet", video_path="v/{video_key}")
    for folder in [*root.glob("data/chunk-000"), *root.glob("videos/**/chunk-000")]:
        folder.rename(folder.with_name("chunk_0"))
    stored = next(root.rglob(CAMERA))
    shutil.copytree(stored, stored.with_name("depth"))
    assert shown(root) == SHOWN and converted(root) == SPANS


@VERSIONS
def test_videos_that_are_listed_as_pictures(dataset, version):
    change_info(root := dataset(version), features={CAMERA: {"dtype": "image"}})
    assert shown(root) == SHOWN


def test_no_episode_gets_the_frames_of_another(cli, dataset, encoder, tmp_path):
    def change(row):
        if row["episode_index"] == 1:  # as if it began a file of its own
            row.update({f"videos/{CAMERA}/from_timestamp": 0, f"videos/{CAMERA}/to_timestamp": 2.6})

    change_rows((root := dataset()) / "meta/episodes", change)
    report = cli("mtid", "features", root, "--out", tmp_path / "o", "--encoder", encoder, "--json")
    assert report.json["extracted"] == ["episode_000002"]
    assert ["the same seconds" in entry["reason"] for entry in report.json["skipped"]] == [True] * 2


def test_several_cameras_need_a_choice_and_never_mix(cli, dataset, encoder, tmp_path):
    root, wrist = dataset("v2.1"), "observation.images.wrist"
    change_info(root, features={name: {"dtype": "video"} for name in (CAMERA, wrist)})
    for name, frames in zip(SHOWN, EPISODES, strict=True):
        write_lossless_video(root / f"videos/chunk-000/{wrist}/{name}.mp4", frames[::-1], FPS)
    for camera in (None, "side"):
        with pytest.raises(InputError, match=f"{CAMERA}, {wrist}"):
            shown(root, camera=camera)
    assert shown(root, camera=CAMERA) == SHOWN
    assert shown(root, camera="wrist")["episode_000000"] == [27, 17, 7, 0]

    (root / f"videos/chunk-000/{wrist}/episode_000001.mp4").unlink()
    for camera in ("top", "wrist"):
        flags = ("--out", tmp_path / "out", "--encoder", encoder, "--camera", camera, "--json")
        report = cli("mtid", "features", root, *flags).json
    in_use = sorted(file.stem for file in (tmp_path / "out/features").glob("*.npy"))
    assert in_use == report["extracted"] == ["episode_000000", "episode_000002"]


@pytest.mark.parametrize("in_table", [True, False])
def test_pictures_in_files_of_their_own(dataset, in_table):
    root = dataset("v2.1", pictures=True)

    def move_out(row):
        episode, frame = row["episode_index"], row["frame_index"]
        path = f"images/{CAMERA}/episode_{episode:06d}/frame_{frame}.png"
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(picture_bytes(EPISODES[episode][frame]))
        del row[CAMERA]
        if in_table:
            row[CAMERA] = {"bytes": None, "path": f"/home/someone/{path}"}

    change_rows(root / "data", move_out)
    assert shown(root) == SHOWN


def test_pictures_across_row_groups(dataset):
    change_rows((root := dataset(pictures=True)) / "data", lambda row: None)
    assert shown(root) == SHOWN


def test_training_on_the_dataset_itself_names_the_commands_that_come_first(cli, dataset, tmp_path):
    outcome = cli("mtid", "train", "--data", dataset("v2.1"), "--out", tmp_path / "a.pt")
    assert outcome.refused("a LeRobot dataset", "mtid convert", "mtid features")


def test_files_that_are_not_there_are_named(cli, dataset, encoder, tmp_path):
    root = dataset("v2.1")
    first, second, third = sorted(root.rglob("*.mp4"))
    first.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    second.unlink()
    write_lossless_video(third, clock(20), FPS)
    outcome = cli("mtid", "features", root, "--out", tmp_path / "out", "--encoder", encoder)
    assert outcome.refused(f"{first} is a Git LFS", f"{second} is missing", f"{third} is truncated")
    (table := root / "data/chunk-000/episode_000001.parquet").unlink()
    outcome = cli("mtid", "convert", root, "--out", tmp_path / "labels")
    assert f"{table} is missing" in outcome.err and len(steps(tmp_path / "labels", "step")) == 6
    change_info(root, codebase_version="v1.6")
    with pytest.raises(InputError, match=r"v1\.6"):
        find_sources(root)


def test_one_dataset_never_replaces_the_episodes_of_another(cli, dataset, encoder, tmp_path):
    flags = ("--out", tmp_path / "out", "--encoder", encoder, "--json")
    cli("mtid", "features", root := dataset(), *flags)
    before = snapshot(tmp_path / "out")
    assert cli("mtid", "features", dataset("v2.1", name="other"), *flags).refused("another dataset")
    assert cli("mtid", "features", root.rename(tmp_path / "moved"), *flags).json["reused"]
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["v21_task_per_frame", "v30_task_per_frame", "v30_language"])
def test_the_samples_that_lerobot_wrote(shared, cli, encoder, tmp_path, name):
    root = shared / "data/lerobot" / name
    commands = [("convert", root), ("features", root, "--encoder", encoder)]
    for out, order in {"one": commands, "other": commands[::-1]}.items():
        for command in order:
            outcome = cli("mtid", *command, "--out", tmp_path / out)
            assert outcome.status == 0, outcome.err
    for file in ("steps.csv", "dataset.json", "features/episode_000001.npy"):
        assert (tmp_path / "one" / file).read_bytes() == (tmp_path / "other" / file).read_bytes()
    second = [0, 3.8, 7.6, 11.6] if "language" in name else [0, 4, 7.8, 11.6]
    assert steps(tmp_path / "one", "step", "start", "end") == [
        (f"{verb} the bottle", *edges[n : n + 2])
        for edges in ([0, 4.4, 8.8, 13.2], second)
        for n, verb in enumerate(["reach", "grasp", "lift"])
    ]
    task = "pick up the bottle" if "language" in name else "task"
    assert set(steps(tmp_path / "one", "task")) == {(task,)}
    reference = shown(root.with_name("v21_task_per_frame"))
    assert [len(rows) for rows in reference.values()] == [14, 12]
    for episode, rows in shown(root).items():
        assert rows == pytest.approx(reference[episode], abs=3)


def test_from_a_dataset_to_a_route_as_the_manual_has_it(cli, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    order = list(BLOCKS)
    takes = [[f[::10, ::10].copy() for f in performance("stack", order, n)][::5] for n in range(9)]
    # A block is seen once it has been laid, which is when the next step begins.
    labels = [f"stack {colour}" for colour in order for _ in range(4)] + ["let go"] * 4
    write_lerobot(tmp_path / "my_dataset", "v3.0", takes[:8], [labels] * 8, fps=1)
    write_lossless_video(tmp_path / "now.mp4", takes[0][:8], 1)
    page = (ROOT / "docs/robot-data.md").read_text("utf-8")
    script = re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1]
    for line in script.replace("reach the bottle", "stack red").splitlines():
        words = shlex.split(line, comments=True)
        extra = {"features": ["--encoder", encoder], "kitchen.bundle": ["--json"]}
        outcome = cli(*words, *extra.get(words[1], []))
        assert outcome.status == 0, outcome.err
    assert outcome.json["steps"] == ["stack green", "stack blue", "stack yellow", "let go"]

    write_bag(tmp_path / "new/bag", "mcap", recorded(takes[8], fps=1))
    write_lerobot(tmp_path / "new/set", "v2.1", takes[8:], [["stack"] * len(labels)], fps=1)
    write_lossless_video(tmp_path / "new/video.mp4", takes[8], 1)
    for model in ("kitchen.bundle", "kitchen.pt"):
        followed = cli("mtid", "follow", model, "new", "--json").json["videos"]
        assert {one["video"]: [s["step"] for s in one["segments"]] for one in followed} == {
            name: list(dict.fromkeys(labels)) for name in ("bag", "set/episode_000000", "video")
        }
