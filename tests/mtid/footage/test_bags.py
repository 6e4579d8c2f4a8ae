import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from mcap.writer import CompressionType, IndexType, Writer

from mtid.features.sources import find_sources
from mtid_bench.robot_files import picture_bytes, serialised, write_bag, write_lossless_video
from mtid_runtime.errors import InputError, MissingExtraError, MtidWarning
from tests.factories import snapshot
from tests.mtid.footage.clocks import EPOCH, SECOND, clock, in_order, recorded, said, shown, steps

pytestmark = pytest.mark.filterwarnings("error::mtid_runtime.errors.MtidWarning")

FOUR_SECONDS = [5, 15, 25, 35]


def write_mcap(path, messages, ros1=False, **options):
    """A lone file, whose schemas have no definitions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer, channels = Writer(file, **{"chunk_size": 4000} | options), {}
        writer.start()
        for time, topic, content in messages:
            kind, data = serialised(content, ros1)
            if topic not in channels:
                schema = writer.register_schema(
                    kind.replace("/msg/", "/") if ros1 else kind, "", b""
                )
                channels[topic] = writer.register_channel(topic, "ros1" if ros1 else "cdr", schema)
            writer.add_message(channels[topic], time, data, publish_time=0)
        writer.finish()
    return path


def write_split(folder, parts, metadata=True):
    names = [f"older name_{number}.mcap" for number in range(len(parts))]
    for name, messages in zip(names, parts, strict=True):
        write_mcap(folder / name, messages)
    if metadata:
        listed = "".join(f"\n    - older name/{name}" for name in names)
        text = f"rosbag2_bagfile_information:\n  relative_file_paths:{listed}\n"
        (folder / "metadata.yaml").write_text(text)
    return folder


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def test_every_kind_of_bag_gives_the_rows_of_the_video(cli, encoder, tmp_path):
    folder, frames = tmp_path / "takes #1?", clock(43)
    raw, packed = recorded(frames), recorded(map(picture_bytes, frames))
    write_lossless_video(folder / "video.mp4", frames, 10)
    for compression in ("", "bz2", "lz4"):
        write_bag(folder / f"ros1 {compression}.bag", "ros1", raw, compression)
    for kind in ("sqlite3", "mcap"):
        for compression in ("", "file", "message"):
            made = write_bag(tmp_path / "made", kind, raw, compression)
            made.rename(folder / f"{kind} {compression}.bag")
    write_bag(folder / "png.bag", "ros1", packed)
    write_mcap(folder / "day 2/ros1.mcap", raw, ros1=True)
    write_mcap(folder / "no chunks.mcap", raw, use_chunking=False)
    shuffled = [raw[n] for n in np.random.default_rng(0).permutation(len(raw))]
    write_mcap(folder / "no index.mcap", shuffled, index_types=IndexType.NONE)
    write_split(folder / "split", [packed[n : n + 4] for n in range(0, 43, 4)])
    out = tmp_path / "out"
    report = cli("mtid", "features", folder, "--out", out, "--encoder", encoder, "--json").json
    assert len(report["extracted"]) == 15 and not report["skipped"]
    assert {"split", "day 2/ros1", "mcap file.bag", "ros1 lz4"} < set(report["extracted"])
    expected = np.load(out / "features/video.npy")
    assert len(np.unique(expected, axis=0)) == 5
    for name in report["extracted"]:
        np.testing.assert_array_equal(np.load(out / f"features/{name}.npy"), expected, name)
    assert not cli("mtid", "features", folder, "--out", out, "--json").json["extracted"]


@pytest.mark.parametrize("kind", ["ros1", "sqlite3", "mcap"])
def test_labels_and_rows_count_from_the_first_message_of_any_topic(cli, tmp_path, kind):
    bag = write_bag(
        tmp_path / ("run.bag" if kind == "ros1" else "run"),
        kind,
        in_order(
            said((0, "up"), (7.5, "down"), topic="/log"),
            recorded(clock(40, first=100), start=2),
            said((1, "reach"), (3, "grasp"), (4.5, " "), (5, "lift")),
        ),
    )
    assert shown(bag) == {"run": [100, 100, 105, 115, 125, 135]}
    assert cli("mtid", "convert", bag, "--out", tmp_path / "out", "--topic", "steps").status == 0
    assert steps(tmp_path / "out", "video", "step", "start", "end") == [
        ("run", "reach", 1, 3),
        ("run", "grasp", 3, 4.5),
        ("run", "lift", 5, 7.5),
    ]


@pytest.mark.parametrize(
    ("strings", "expected"),
    [
        ([(0, "a"), (3, "a"), (6, "b"), (6.1, "b"), (7, "c"), (8, "d")], [0, 3, 6, 7, 8]),
        ([(0, "a"), (2, "a"), (4, "b"), (6, "b"), (8, "c")], [0, 4, 8]),
    ],
    ids=["a step done twice", "a timer"],
)
def test_a_repeated_string(cli, tmp_path, strings, expected):
    write_mcap(tmp_path / "bags/a.mcap", said(*strings, (9, "")))
    cli("mtid", "convert", tmp_path / "bags", "--out", tmp_path / "out", "--topic", "/steps")
    assert [start for (start,) in steps(tmp_path / "out", "start")] == expected


def test_the_topic_of_steps_is_never_guessed(cli, tmp_path):
    write_mcap(tmp_path / "bags/a.mcap", said((0, "<robot/>"), topic="/robot_description"))
    convert = ("mtid", "convert", tmp_path / "bags", "--out", tmp_path / "out")
    assert cli(*convert).refused("--topic", "/robot_description")
    assert cli(*convert, "--topic", "/steps").refused("a.mcap", "/robot_description")
    (tmp_path / "bags/labels.csv").write_text("video,step,start,end\na,pour,0,1")
    assert cli(*convert).status == 0 and steps(tmp_path / "out", "step") == [("pour",)]


def test_a_bag_without_strings_is_not_asked_for_a_topic(cli, tmp_path):
    write_mcap(tmp_path / "a.mcap", recorded(clock(10)))
    outcome = cli("mtid", "convert", tmp_path / "a.mcap", "--out", tmp_path / "out")
    assert outcome.refused("no topic of strings", "mtid features") and "--topic" not in outcome.err


def test_one_bag_labels_its_video_among_those_of_a_folder(cli, encoder, tmp_path):
    labels = said((4, "a"), (8, "b"), (12, "c"))
    bag = write_mcap(tmp_path / "bags/day/a.mcap", in_order(recorded(clock(160)), labels))
    cli("mtid", "features", tmp_path / "bags", "--out", tmp_path / "out", "--encoder", encoder)
    assert cli("mtid", "convert", bag, "--out", tmp_path / "out", "--topic", "/steps").status == 0
    assert set(steps(tmp_path / "out", "video")) == {("day/a",)}


def test_a_topic_is_chosen_only_if_the_others_hold_depths(tmp_path):
    depth, left = recorded([np.ones((4, 4), np.float32)], "/depth"), recorded(clock(40), "/left")
    one = write_mcap(tmp_path / "one.mcap", in_order(depth, left))
    assert shown(one) == {"one": FOUR_SECONDS}
    with pytest.raises(InputError, match=r"one\.mcap.*/depth.*depths"):
        shown(one, topic="/depth")
    write_mcap(tmp_path / "two.mcap", in_order(left, recorded(clock(10, 50), "/right")))
    with pytest.raises(InputError, match=r"two\.mcap.*/left, /right.*--topic"):
        shown(tmp_path)
    (lacking,) = find_sources(tmp_path, topic="/right").skipped
    assert lacking.video == "one" and "/left" in lacking.reason


def test_another_topic_is_extracted_again(cli, encoder, tmp_path):
    both = in_order(recorded(clock(10), "/left"), recorded(clock(10, 50), "/right"))
    command = ("mtid", "features", write_mcap(tmp_path / "a.mcap", both), "--out", tmp_path / "out")
    for topic in ("/left", "/right"):
        assert cli(*command, "--encoder", encoder, "--topic", topic, "--json").json["extracted"]


def test_a_gap_freezes_the_picture_and_shifts_nothing(tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", recorded(clock(10)) + recorded(clock(10, 50), start=5))
    with pytest.warns(MtidWarning, match=r"gap without frames from 0\.9 s to 5\.0 s"):
        assert shown(bag) == {"a": [5, 9, 9, 9, 9, 55]}


def test_a_clock_that_was_set_during_the_recording_is_refused(tmp_path):
    bag = write_mcap(tmp_path / "a.mcap", [(0, "/log", "up"), *recorded(clock(10))])
    with pytest.raises(InputError, match=r"a\.mcap lasts .* hours"):
        shown(bag)


def test_a_damaged_frame_leaves_the_one_before_on_show(tmp_path):
    frames = [picture_bytes(frame) for frame in clock(40)]
    frames[0], frames[15] = frames[0][:50], frames[15][:50]
    with pytest.warns(MtidWarning, match="damaged frames"):
        assert shown(write_mcap(tmp_path / "a.mcap", recorded(frames))) == {"a": [5, 14, 25, 35]}
    with pytest.raises(InputError, match="most frames"):
        shown(write_mcap(tmp_path / "a.mcap", recorded(frames[:2] + frames[:1] * 38)))


@pytest.mark.parametrize("options", [{}, {"use_chunking": False}])
def test_a_cut_mcap_is_read_as_far_as_it_goes(tmp_path, options):
    plain = {"compression": CompressionType.NONE, "enable_crcs": False}
    cut(write_mcap(tmp_path / "a.mcap", recorded(clock(60)), **plain | options), 0.66)
    with pytest.warns(MtidWarning, match=r"a\.mcap was cut off") as warned:
        assert shown(tmp_path)["a"][:4] == FOUR_SECONDS
    assert len(warned) == 1


def test_bags_that_cannot_be_read_are_named(tmp_path):
    messages = recorded(clock(40))
    cut(write_bag(tmp_path / "a.bag", "ros1", messages), 0.6)
    cut(write_bag(tmp_path / "b", "sqlite3", messages) / "b.db3", 0.6)
    (write_split(tmp_path / "c", [messages[:9], messages[9:]]) / "older name_1.mcap").unlink()
    (tmp_path / "d.mcap").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "e.bag").write_bytes(bytes(range(256)))
    write_mcap(tmp_path / "f.mcap", said((0, "only words")))
    write_mcap(tmp_path / "good.mcap", messages)
    reasons = {entry.video: entry.reason for entry in find_sources(tmp_path).skipped}
    expected = ["rosbag reindex", "b.db3 is cut off", "_1.mcap is missing", "LFS", "not a ROS bag"]
    for name, words in zip("abcdef", [*expected, "/steps (std_msgs/msg/String)"], strict=True):
        assert words in reasons.pop(name)
    assert not reasons


def test_without_metadata_parts_are_told_from_takes(tmp_path):
    messages = recorded(clock(40))
    write_split(tmp_path / "killed", [messages[:9], messages[9:]], metadata=False)
    (tmp_path / "killed/older name_2.mcap").touch()
    write_split(tmp_path / "takes", [messages, recorded(clock(10), start=60)], metadata=False)
    with pytest.warns(MtidWarning, match="killed.* cut off"):
        assert shown(tmp_path) == {
            "killed": FOUR_SECONDS,
            "takes/older name_0": FOUR_SECONDS,
            "takes/older name_1": [5],
        }


def test_what_a_killed_recorder_left_in_its_log_is_read(tmp_path):
    messages = recorded(clock(40))
    live = write_bag(tmp_path / "live", "sqlite3", messages[:10]) / "live.db3"
    (killed := tmp_path / "run").mkdir()
    with closing(sqlite3.connect(live)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        rows = [(time, serialised(frame, False)[1]) for time, _, frame in messages[10:]]
        database.executemany(
            "INSERT INTO messages (topic_id, timestamp, data) VALUES (1, ?, ?)", rows
        )
        database.commit()
        for suffix in ("", "-wal"):
            shutil.copy(f"{live}{suffix}", killed / f"run_0.db3{suffix}")
    before = snapshot(killed)
    with pytest.warns(MtidWarning, match=r"no usable metadata\.yaml"):
        assert shown(killed) == {"run": FOUR_SECONDS}
    assert snapshot(killed) == before


def test_a_simulated_clock_may_start_at_zero(tmp_path):
    messages = [(time - EPOCH, topic, frame) for time, topic, frame in recorded(clock(4), fps=1)]
    assert messages[1][0] == SECOND
    assert shown(write_mcap(tmp_path / "a.mcap", messages)) == {"a": [0, 1, 2, 3]}


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    bag = write_mcap(tmp_path / "a.mcap", recorded(clock(1)))
    monkeypatch.setitem(sys.modules, "mcap.reader", None)
    with pytest.raises(MissingExtraError, match=r"\[robot-data\]"):
        shown(bag)


def test_the_samples_of_other_recorders(shared):
    def frames(name, topic=None):
        (source,) = find_sources(shared / "data/bags" / name, topic=topic).named.values()
        return [(time, frame()) for time, frame in source.frames(224)]

    ((_, picture),) = frames("jpeg.bag")
    assert picture.std() > 10
    assert [(t, f.shape) for t, f in frames("ros2_sqlite")] == [(t, (2, 2, 3)) for t in range(3)]
    for name in ("mono.bag", "mono_ros1.mcap"):
        with pytest.raises(InputError, match="several image topics") as refusal:
            frames(name)
    topics = str(refusal.value).split(": ")[1].split(". ")[0].split(", ")
    for topic, count in zip(topics, (4, 3), strict=True):
        ros1, mcap = (
            [f for _, f in frames(name, topic)] for name in ("mono.bag", "mono_ros1.mcap")
        )
        assert np.shape(ros1) == (count, 260, 346, 3)
        np.testing.assert_array_equal(ros1, mcap)
