"""Copies of a video never straddle a split or a fold, and other takes are not taken for copies."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest

from mtid.config import DataConfig, GuideConfig
from mtid.data.copies import group_copies, sketch
from mtid.data.dataset import load_dataset
from mtid.data.feature_files import average_into_seconds
from mtid.guide import fitting
from mtid.guide.examples import fit_embedding
from mtid.guide.familiarity import fit_familiarity
from mtid_runtime.errors import DataError
from tests.factories import copy_of
from tests.routes.test_familiarity import share_familiar
from tests.videos import performance, write_rows

FPS = 4


def noisy(rows, share=0.01):
    noise = np.random.default_rng(len(rows)).standard_normal(rows.shape)
    return rows + share * np.sqrt(np.square(rows).mean()) * noise


def groups_of(videos, fps=1):
    seconds = (average_into_seconds(np.asarray(rows, np.float32), fps) for rows in videos)
    found = group_copies({f"{n:04}": sketch(rows) for n, rows in enumerate(seconds)})
    return [int(first) for first in found.values()]


def robot_takes(count, noise):
    """One scene, and the same motions at the same times. Only the sensor's noise differs."""
    stream = np.random.default_rng(0)
    motions = stream.standard_normal((8, 40)).repeat(7 * FPS, axis=0) + 3 * stream.normal(size=40)
    return list(motions + noise * stream.standard_normal((count, *motions.shape)))


COPIES = {
    "re-encoded": noisy,
    "badly re-encoded": lambda rows: noisy(1.02 * rows + 0.05, 0.05),
    "float16": lambda rows: rows.astype(np.float16),
    "trimmed": lambda rows: noisy(rows[9 * FPS : -12 * FPS]),
    "trimmed by half a second": lambda rows: noisy(rows[FPS // 2 :]),
    "delayed": lambda rows: noisy(np.vstack([rows[:1].repeat(3 * FPS, axis=0), rows])),
}


@pytest.mark.parametrize("change", COPIES.values(), ids=COPIES)
def test_a_copy_is_found_among_takes_of_the_same_motions(change):
    takes = robot_takes(12, 0.3)
    assert groups_of([*takes, change(takes[7])], FPS) == [*range(12), 7]


def test_many_copies_are_one_group():
    first, second = robot_takes(2, 0.3)
    copies = [noisy(first[cut * FPS :]) for cut in range(6)]
    videos = [second, *copies, *(rows.astype(np.float16) for rows in copies)]
    assert groups_of(videos, FPS) == [0] + [1] * 12


@pytest.mark.parametrize("noise", [0.01, 0.1, 1])
def test_takes_that_differ_only_in_noise_are_not_copies(noise):
    assert groups_of(robot_takes(30, noise), FPS) == [*range(30)]


@pytest.mark.parametrize("name", ["cooking", "gtea-dev"])
def test_real_videos_are_apart_even_in_pieces_and_their_copies_are_found(shared, name):
    videos = [np.load(path).astype(float) for path in sorted(shared.glob(f"data/{name}/*/*.npy"))]
    copies = [noisy(0.6 * rows[3:-5] + 0.4 * rows[4:-4]) for rows in videos]
    assert groups_of(videos + copies) == 2 * [*range(len(videos))]
    pieces = [rows[start : start + 20] for rows in videos for start in range(0, len(rows) - 20, 20)]
    assert groups_of(pieces) == [*range(len(pieces))]


def test_pictures_without_noise_are_copies_only_if_they_stay_the_same():
    def take(order, seed):
        return [frame[::16, ::16].ravel() for frame in performance("stack", order, seed)][::5]

    order, other = ("red", "green", "blue"), ("red", "green", "yellow")
    takes = [*(take(order, seed) for seed in range(6)), take(other, 0)]
    assert groups_of([*takes, noisy(np.array(takes[2], float), 0.005)]) == [*range(7), 2]


def with_copies(recordings, folder, copied, splits=None, keep=True):
    """The recordings with a near copy of each of `copied`, and any `splits` by video."""
    root = copy_of(recordings, folder)
    header, *rows = csv.reader((root / "steps.csv").read_text().splitlines())
    again = [[f"{row[0]} again", *row[1:]] for row in rows if row[0] in copied]
    rows = [row for row in rows if keep or row[0] not in copied] + again
    for name in copied:
        np.save(root / f"features/{name} again.npy", noisy(np.load(root / f"features/{name}.npy")))
    if splits:
        header, rows = [*header, "split"], [[*row, splits.get(row[0], "train")] for row in rows]
    write_rows(root / "steps.csv", [header, *rows])
    return root


@pytest.fixture(scope="module")
def doubled(recordings, tmp_path_factory):
    names = [path.stem for path in recordings.glob("features/*")]
    return with_copies(recordings, tmp_path_factory.mktemp("doubled"), names)


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_seeded_split_keeps_copies_together(recordings, doubled, holdout):
    for split in ("train", "test"):
        once, twice = (
            load_dataset(root, 3, DataConfig(holdout=holdout), [split]).videos
            for root in (recordings, doubled)
        )
        assert set(twice) == {*once, *(f"{name} again" for name in once)}


def test_a_copy_of_a_training_video_is_not_scored(cli, trained, recordings, tmp_path):
    """The original is not in the folder, so only the checkpoint can tell."""
    name = load_dataset(recordings, 3, DataConfig(), ["train"]).videos[0]
    root = with_copies(recordings, tmp_path, [name], {f"{name} again": "test"}, keep=False)
    command = ("mtid", "eval", "--ckpt", trained, "--data", root, "--json")
    assert cli(*command).refused("near copies", f"{name} again", "--allow-trained-videos")
    assert cli(*command, "--allow-trained-videos").json["trained_videos"] == 1


def test_a_given_split_that_parts_copies_is_refused(cli, trained, recordings, tmp_path):
    name = load_dataset(recordings, 3, DataConfig(), ["test"]).videos[0]
    for split, command in {"test": ("eval", "--ckpt"), "val": ("train", "--out")}.items():
        root = with_copies(recordings, tmp_path / split, [name], {f"{name} again": split})
        result = cli("mtid", *command, copy_of(trained, root), "--data", root)
        assert result.refused(f"'{name} again' of '{name}' in train", "same split")


def test_copies_share_a_fold_and_vouch_for_nothing(recordings, doubled, monkeypatch):
    seen, fit_weights = [], fitting.fit_weights
    assign = fitting._assign_folds
    monkeypatch.setattr(fitting, "_assign_folds", lambda *a: seen.append(assign(*a)) or seen[-1])
    monkeypatch.setattr(fitting, "fit_weights", lambda held, stream: fit_weights(held[:2], stream))
    once, twice = (
        fitting.fit_guide(load_dataset(root, 3, DataConfig(), ["train"]), GuideConfig(folds=2))
        for root in (recordings, doubled)
    )
    assert (seen[1][::2] == seen[1][1::2]).all() and set(seen[1]) == {0, 1}
    assert twice.knowledge.min_likeness == pytest.approx(once.knowledge.min_likeness, abs=0.05)


def test_other_cameras_share_a_fold_and_are_all_familiar(recordings, tmp_path):
    """Each video gets a second camera, which sees something else entirely."""
    root = copy_of(recordings, tmp_path)
    header, *rows = csv.reader((root / "steps.csv").read_text().splitlines())
    for path in list(root.glob("features/*")):
        np.save(path.with_stem(f"{path.stem} side"), -np.load(path)[:, ::-1])
    sides = [[f"{row[0]} side", *row[1:], row[0]] for row in rows]
    write_rows(root / "steps.csv", [[*header, "View of"], *rows, *sides])
    dataset = load_dataset(root, 3, DataConfig())
    footage = dataset.footage("train")
    assert footage[::2] == footage[1::2] and len(set(footage)) == len(footage) / 2
    embedding, stream = fit_embedding(dataset, 192), np.random.RandomState(0)
    fit = fit_familiarity(dataset, embedding, np.arange(len(footage)) // 2 * 2, 1536, stream)
    assert share_familiar(embedding, fit, dataset.windows["test"].start) >= 0.95

    write_rows(root / "steps.csv", [[*header, "view_of"], *sides[:2], [*sides[2][:-1], "other"]])
    with pytest.raises(DataError, match=r"line 4: .* is a view of 'other', but of .* on line 2"):
        load_dataset(root, 3, DataConfig())


def test_no_fold_takes_all_of_a_task_through_copies_in_another():
    videos = [SimpleNamespace(task=task) for task in (0, 0, 0, 0, 1, 1, 2, 2)]
    for seed in range(10):
        footage = np.array([0, 1, 2, 3, 0, 1, 6, 6])
        folds = fitting._assign_folds(videos, footage, 2, np.random.RandomState(seed))
        assert (folds == folds[footage]).all() and folds[6] == -1
        assert folds[4] != folds[5] or folds[4] == -1
