"""Fit a guide to a dataset's training videos.

Groups of videos are held out in turn, so that the weights and the confidence are learnt from
evidence as poor as that of a new video. The guide itself then uses every video.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mtid.config import GuideConfig
from mtid.data.dataset import Dataset
from mtid.guide.calibration import calibrate
from mtid.guide.examples import Examples, fit_embedding, read_examples
from mtid.guide.familiarity import fit_familiarity
from mtid.guide.following import Fold, fit_follower
from mtid.guide.looks import Space
from mtid.guide.model import Guide, Heads
from mtid.guide.prototypes import fit_prototypes, name_likeness
from mtid.guide.regression import Regression
from mtid.guide.weighing import HeldOut, fit_weights
from mtid_runtime.bundle.graph_learning import learn_graphs
from mtid_runtime.bundle.knowledge import Knowledge
from mtid_runtime.bundle.task_graph import TaskGraph
from mtid_runtime.core.arrays import Ints
from mtid_runtime.routing.evidence import FAMILIARITY_WIDTH, Evidence
from mtid_runtime.routing.order import Order
from mtid_runtime.routing.scoring import Scoring

_NEVER = -1  # the fold of a task's only video
_MAX_READOUT = 2**21  # landmarks × steps
_MAX_BOUNDARIES = 4000  # that are held out
_MAX_CELLS = 200_000  # those boundaries × the steps of the largest task


@torch.no_grad()
def fit_guide(
    dataset: Dataset,
    config: GuideConfig,
    seed: int = 0,
    names: tuple[tuple[str, ...], tuple[str, ...]] | None = None,
    given: Mapping[int, TaskGraph] | None = None,
) -> Guide:
    """Reads only the training split. The same data, settings and seed give the same guide.

    `names` are the tasks and the steps, for a dataset that was renumbered to a model's ids.
    `given` has graphs by task id. The other tasks' are learnt.
    """
    stream = np.random.RandomState(divmod(seed, 2**32))
    tasks, steps = names or (dataset.catalog.tasks, dataset.catalog.steps)
    embedding = fit_embedding(dataset, config.components)
    videos = read_examples(dataset, embedding, config)
    _, firsts, groups = np.unique(dataset.footage("train"), return_index=True, return_inverse=True)
    footage = firsts[groups]
    folds = _assign_folds(videos, footage, config.folds, stream)

    owners = np.repeat(np.arange(len(videos)), [len(video.unshifted) for video in videos])
    picked = np.sort(
        stream.permutation(len(owners))[: min(config.landmarks, _MAX_READOUT // len(steps))]
    )
    landmarks = torch.cat([video.unshifted for video in videos])[picked].T.contiguous()
    regression = Regression(
        videos, folds.tolist(), landmarks, (len(tasks), len(steps)), config.ridge
    )

    alike = name_likeness(steps)

    def fit_heads(videos: Sequence[Examples], readout: Tensor) -> Heads:
        return Heads(len(tasks), landmarks, readout, *fit_prototypes(videos, len(tasks), alike))

    held_out, orders = [], {}
    examined = _examined(videos, folds, stream)
    for fold in np.unique(folds[examined]).tolist():
        others = [videos[index] for index in np.flatnonzero(folds != fold)]
        sequences = _sequences(others, len(tasks))
        orders[fold] = order = Order(sequences, len(steps), learn_graphs(sequences, given))
        readout = regression.readout(fold, torch.from_numpy(folds[owners[picked]] != fold))
        heads = fit_heads(others, readout)
        held_out += [_hold_out(videos[i], order, heads) for i in examined[folds[examined] == fold]]
    weights = calibrate(held_out, fit_weights(held_out, stream), stream)

    familiar = fit_familiarity(dataset, embedding, footage, config.landmarks, stream)
    sequences = _sequences(videos, len(tasks))
    knowledge = Knowledge(
        tasks,
        steps,
        sequences,
        learn_graphs(sequences, given),
        weights,
        familiar.min_likeness,
        familiar.log_sizes,
    )
    heads = fit_heads(videos, regression.readout())
    follower = fit_follower(
        dataset.read_videos("train"),
        [video.labels for video in videos],
        [Fold(Scoring(order, weights), folds == fold) for fold, order in orders.items()],
        stream.permutation(examined).tolist(),
        alike.numpy(),
        Space(embedding.mean.numpy(), embedding.axes.numpy(), familiar.directions.numpy()),
        len(tasks),
    )
    return Guide(knowledge, embedding, heads, familiar.directions, follower)


def _assign_folds(
    videos: Sequence[Examples], footage: Ints, folds: int, stream: np.random.RandomState
) -> Ints:
    """Deal each task's videos to the folds in turn, so that no fold takes all of a task.

    `footage` has the index of each video's first copy, whose fold it shares.
    """
    tasks, assigned = np.array([video.task for video in videos]), np.full(len(videos), _NEVER)
    counts = Counter(task for task, _ in set(zip(tasks, footage, strict=True)))
    shuffled = [i for i in stream.permutation(len(videos)) if footage[i] == i]
    dealt = sorted((i for i in shuffled if counts[tasks[i]] > 1), key=lambda i: tasks[i])
    assigned[dealt] = np.arange(len(dealt)) % folds
    for task in counts:  # its videos may be copies of other tasks', and so all in one fold
        if len(set(assigned[own := footage[tasks == task]])) == 1:
            assigned[own] = _NEVER
    return assigned[footage]


def _examined(videos: Sequence[Examples], folds: Ints, stream: np.random.RandomState) -> Ints:
    """The videos whose held-out answers are looked at: all, unless the dataset is large."""
    widest = max(Counter(t for t, _ in {(v.task, s) for v in videos for s in v.steps}).values())
    shuffled = stream.permutation(np.flatnonzero(folds != _NEVER))
    sizes = np.array([len(videos[index].steps) + 1 for index in shuffled])
    return np.sort(shuffled[sizes.cumsum() - sizes < min(_MAX_BOUNDARIES, _MAX_CELLS // widest)])


def _sequences(videos: Sequence[Examples], tasks: int) -> tuple[tuple[tuple[int, ...], ...], ...]:
    return tuple(tuple(v.steps for v in videos if v.task == task) for task in range(tasks))


def _hold_out(video: Examples, order: Order, heads: Heads) -> HeldOut:
    count = len(video.steps) + 1
    values = np.pad(heads(video.unshifted).numpy(), ((0, 0), (0, FAMILIARITY_WIDTH)))
    seen = [Evidence.split(one, order.slots.shape[1] - 1) for one in values]
    return HeldOut(video.task, video.steps, order, seen[:count], seen[count:])
