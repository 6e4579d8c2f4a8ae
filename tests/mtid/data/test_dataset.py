import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtid.config import DataConfig
from mtid.data.catalog import Step
from mtid.data.dataset import load_dataset
from mtid.data.feature_files import average_into_seconds
from mtid.data.windows import cut_windows, observe
from mtid_runtime.errors import DataError, MtidWarning
from tests.factories import write_dataset


def steps_csv(videos, steps=3):
    rows = [f"{video},task,step {i},{5 * i},{5 * i + 4}" for video in videos for i in range(steps)]
    return "\n".join(["video,task,step,start,end", *rows])


@given(
    st.data(), st.integers(3, 40), st.integers(3, 6), st.sampled_from(["pdpp", "kepp", "before"])
)
def test_windows_of_any_annotation_follow_the_definition(data, rows, horizon, setting):
    step = st.builds(Step, st.integers(0, 9), st.floats(0, rows - 0.01), st.floats(0, rows + 9))
    steps = data.draw(st.lists(step, min_size=horizon, max_size=9))
    windows = cut_windows(np.arange(rows, dtype=np.float32)[:, None], steps, horizon, setting, 0, 0)

    def inside(wanted):
        while wanted[0] < 0 or wanted[-1] >= rows:
            wanted = [row + (1 if wanted[0] < 0 else -1) for row in wanted]
        return wanted

    assert len(windows) == len(steps) - horizon + 1
    for i in range(len(windows)):
        s, e = math.floor(steps[i].start), min(math.ceil(steps[i + horizon - 1].end), rows - 1)
        start = {
            "pdpp": [s, s + 1, s + 2],
            "kepp": [s - 1, s, s + 1],
            "before": [s - 3, s - 2, s - 1],
        }
        goal = [e - 1, e, e + 1] if setting == "kepp" else [e - 2, e - 1, e]
        assert windows.start[i].tolist() == inside(start[setting])
        assert windows.goal[i].tolist() == inside(goal)
        assert windows.steps[i].tolist() == [step.id for step in steps[i : i + horizon]]


@pytest.mark.parametrize(
    ("fps", "expected"),
    [(2, [0.5, 2.5, 4]), (2.5, [1, 3.5]), (0.5, [0, 0, 1, 1, 2, 2, 3, 3, 4, 4])],
)
def test_rows_are_averaged_into_seconds(fps, expected):
    assert average_into_seconds(np.arange(5.0)[:, None], fps)[:, 0].tolist() == expected


def test_unusable_videos_are_skipped_counted_and_listed(tmp_path, cli):
    names = ["a", "missing", "short", "nan", "cut", "flat", "pickled"]
    write_dataset(
        tmp_path,
        steps_csv(names) + "\nbrief,task,step 0,0,4\nblank,,,,",
        videos=["a", "cut", "brief"],
    )
    features = tmp_path / "features"
    np.save(features / "short", np.eye(6, 2))
    np.save(features / "nan", np.full((40, 2), np.nan))
    np.save(features / "flat", np.zeros(40))
    np.save(features / "pickled", np.array([print], object))
    (features / "cut.npy").write_bytes((features / "cut.npy").read_bytes()[:-9])
    report = cli("mtid", "data", tmp_path, "--json").json
    assert sorted(entry["video"] for entry in report["skipped"]) == sorted(
        [*names[1:], "brief", "blank"]
    )
    assert sum(report["windows"].values()) == 1
    with pytest.warns(MtidWarning, match="skipped: 8"):
        load_dataset(tmp_path, 3, DataConfig())
    (features / "a.npy").unlink()
    assert cli("mtid", "data", tmp_path).refused("no usable video", "no feature file")


def test_mixed_widths_and_bad_descriptions_are_errors(tmp_path):
    write_dataset(tmp_path, steps_csv("ab"))
    np.save(tmp_path / "features/b", np.eye(40, 5))
    with pytest.raises(DataError, match="2 wide for a and 5 wide for b"):
        load_dataset(tmp_path, 3, DataConfig())
    for content in ('{"fps": 0}', '{"fps": "fast"}', "[3]", '{"fps": 3,}'):
        (tmp_path / "dataset.json").write_text(content)
        with pytest.raises(DataError, match=r"dataset\.json"):
            load_dataset(tmp_path, 3, DataConfig())


@pytest.mark.parametrize(
    ("seconds", "end", "cause"),
    [(200, 14, "cover little"), (40, 1400, "long after"), (16, 18, None)],
)
def test_times_that_do_not_fit_the_features_are_refused(tmp_path, cli, seconds, end, cause):
    write_dataset(tmp_path, steps_csv("ab").replace(",14", f",{end}"), seconds)
    result = cli("mtid", "data", tmp_path)
    assert result.refused(cause) if cause else not result.status


def test_the_seeded_split_and_the_holdout(recordings):
    def videos(split, **settings):
        dataset = load_dataset(recordings, 3, DataConfig(**settings))
        return {dataset.videos[index] for index in dataset.windows[split].video}

    test = videos("test")
    assert (
        sorted(name.split("-")[0] for name in test) == ["coffee"] * 3 + ["plant"] * 3 + ["tea"] * 3
    )
    assert len(videos("train") - test) == 21
    assert videos("test", split_seed=1) != test
    assert videos("test", holdout=0.3) | videos("train", holdout=0.3) == videos("train")


def test_the_mask_holds_only_steps_seen_in_training(tmp_path):
    rows = [
        f"{v},t,{step},{i},{i},{split}"
        for v, split, steps in [("a", "train", "xyx"), ("b", "test", "xyz")]
        for i, step in enumerate(steps)
    ]
    write_dataset(tmp_path, "\n".join(["video,task,step,start,end,split", *rows]), 3, width=8)
    assert load_dataset(tmp_path, 3, DataConfig()).task_steps() == ((0, 1),)


def test_a_validation_split(tmp_path, cli):
    splits = {"a": "train", "b": "train", "c": "Validation", "d": "val", "e": "test"}
    rows = [f"{v},t,s{i},{9 * i},{9 * i + 8},{s}" for v, s in splits.items() for i in range(3)]
    write_dataset(tmp_path, "\n".join(["video,task,step,start,end,split", *rows]), videos=splits)
    assert cli("mtid", "data", tmp_path, "--json").json["windows"] == {
        "train": 2,
        "val": 2,
        "test": 1,
    }
    held = load_dataset(tmp_path, 3, DataConfig(holdout=0.5), ["val", "test"])
    assert [video.name for video in held.read_videos("val")] == ["c", "d"]
    assert [video.name for video in held.read_videos("test")] in (["a"], ["b"])


def test_videos_are_read_again_with_the_windows_ids(recordings):
    dataset = load_dataset(recordings, 3, DataConfig("pdpp"), ["val", "test"])
    dataset = dataset.renumbered(dataset.task_ids[::-1], dataset.step_ids + 5)
    assert not list(dataset.read_videos("val"))
    test, videos = dataset.windows["test"], list(dataset.read_videos("test"))
    assert len(videos) == 9 and test.steps.min() == 5
    for video in videos:
        own = test.take(test.video == dataset.videos.index(video.name))
        assert own.task[0] == video.task
        assert own.steps[0].tolist() == [step.id for step in video.steps[:3]]
        assert (observe(video.features, int(video.steps[0].start)) == own.start[0]).all()


def test_fingerprints_follow_the_values_alone(tmp_path):
    write_dataset(tmp_path, steps_csv("abcd"), videos="abcd")
    rows = np.arange(40).reshape(20, 2)
    forms = [
        rows,
        np.asfortranarray(rows, ">f8"),
        np.where(rows, rows, -0.0).astype("f2"),
        rows + 1,
    ]
    for name, form in zip("abcd", forms, strict=True):
        np.save(tmp_path / "features" / name, form)
    a, b, c, d = map(load_dataset(tmp_path, 3, DataConfig()).fingerprints.get, "abcd")
    assert a == b == c != d


def test_the_windows_file(recordings, tmp_path, cli):
    out = tmp_path / "my windows.npz"
    for _ in range(2):
        report = cli("mtid", "data", recordings, "--horizon", 4, "--out", out, "--json").json
    assert (report["tasks"], report["observation_dim"], report["windows"]) == (
        3,
        24,
        {"train": 63, "test": 27},
    )
    with np.load(out) as file:
        assert {key: file[key].shape for key in file} == {
            "start": (27, 24),
            "goal": (27, 24),
            "steps": (27, 4),
            "task": (27,),
        }


@pytest.mark.parametrize(("name", "counts"), [("salads", [639, 159]), ("gtea", [352, 118])])
def test_real_recordings(shared, name, counts):
    assert [
        len(w) for w in load_dataset(shared / "data" / name, 3, DataConfig()).windows.values()
    ] == counts


def test_splits_without_a_video_are_named(tmp_path):
    write_dataset(tmp_path, "video,step,start,end,split\na,cut,0,5,test")
    with pytest.raises(DataError, match="no video in the train or val split"):
        load_dataset(tmp_path, 3, DataConfig(), ["train", "val"])
