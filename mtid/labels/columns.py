"""Find the videos' splits and tasks in a table, also where their columns have other titles."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from mtid.labels.reader import Split
from mtid.labels.tables import Table
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Titles are matched in lower case, by their letters alone.
_TASK_TITLE = re.compile(r"(task|recipe|procedure|activity)(s|name|title|label|id)?")
_SPLIT_TITLE = re.compile(
    r"(data|dataset|video|cv|k)?(split|subset|partition|fold|train(val|or)?test)(s|name|type|id)?"
)
_FLAG_TITLE = re.compile(
    r"(?:is|in|for|usefor)?(train|test|hold|held|(?<=[snr])(?:val|eval))"
    r"(?:ing|out|idation|uation)?(?:set|split)?"
)
_YES = {"1", "1.0", "true", "t", "yes", "y", "x"}
_NO = {"0", "0.0", "false", "f", "no", "n", ""}
_TRAINED = re.compile(r"train|(trn?|fit|learn|learning|seen)$")
_HELD_OUT = re.compile(r"test|val|dev|eval|h[eo]ld|unseen|^(te|ts|tst)$")
_FOLD = re.compile(r"(f|fold)?[ _]?\d+(\.0)?")
_LARGEST_FOLD = 0.6  # of the videos
_MOST_SPLITS = 4


def parse_split(cell: str) -> Split | None:
    if cell and cell.lower() not in _SPLITS:
        raise ValueError(f"split is {cell!r}; expected train, val or test")
    return _SPLITS.get(cell.lower())


def adopt_columns(table: Table, videos: list[str], given: Collection[str] = ()) -> None:
    """Fill a missing or empty `split` or `task` from the column that holds it, if there is one.

    `videos` has each record's video. The columns in `given` come from elsewhere.
    """
    for name, find in (("split", _splits), ("task", _tasks)):
        if name not in given and not any(table.column(name)) and (found := find(table, videos)):
            table.fill(name, *found)
            log.info("%s: each video's %s comes from the column %r.", table.path, name, found[0])


def _splits(table: Table, videos: list[str]) -> tuple[str, list[str]] | None:
    readable, unclear = {}, {}
    for title, cells in table.unused():
        cells = [cell.lower() for cell in cells]
        values, letters = set(cells) - {""}, _letters(title)
        kinds = {_SPLITS.get(value) for value in values}
        is_named = _SPLIT_TITLE.fullmatch(letters) is not None
        if values and is_named and None not in kinds:
            readable[title] = [_SPLITS.get(cell, "") for cell in cells]
        elif not values or not _one_a_video(videos, cells):
            continue
        elif None not in kinds and len(kinds) > 1:
            readable[title] = [_SPLITS.get(cell, "") for cell in cells]
        elif (flag := _FLAG_TITLE.fullmatch(letters)) and values <= _YES | _NO:
            marked = {video for video, cell in zip(videos, cells, strict=True) if cell in _YES}
            if 0 < len(marked) < len(set(videos)):
                yes = _SPLITS.get(flag[1], "test")
                no = "test" if yes == "train" else "train"
                readable[title] = [yes if video in marked else no for video in videos]
        elif _are_folds(letters, videos, cells):
            log.info("%s: the column %r names no test videos, and is not used.", table.path, title)
        elif _may_be_splits(videos, cells, is_named or flag is not None):
            unclear[title] = sorted(values)
    if len({tuple(cells) for cells in readable.values()}) > 1:
        raise DataError(
            f"{table.path}: the columns {' and '.join(map(repr, readable))} hold different splits. "
            "Name the one to use split, or choose it with `mtid convert --column split=TITLE`."
        )
    for title, shown in () if readable else unclear.items():
        raise DataError(
            f"{table.path}: the column {title!r} seems to hold the split, but has "
            f"{', '.join(repr(value[:40]) for value in shown[:5])}. Add a column named split, with "
            "train, val or test for every video. If it is no split, rename it."
        )
    return next(iter(readable.items()), None)


def _are_folds(letters: str, videos: list[str], cells: list[str]) -> bool:
    """Whether all videos are dealt into numbered folds, as for cross-validation.

    An empty cell or -1 may mark the test videos, and a fold that has most videos the training ones.
    """
    folds = {v: cell for v, cell in zip(videos, cells, strict=True) if _FOLD.fullmatch(cell)}
    if "fold" not in letters or not _SPLIT_TITLE.fullmatch(letters) or folds.keys() != set(videos):
        return False
    return max(Counter(folds.values()).values()) <= max(
        _LARGEST_FOLD * len(folds), len(folds) / 2 + 1
    )


def _may_be_splits(videos: list[str], cells: list[str], is_named: bool) -> bool:
    """Whether a column could set test videos apart, as 0 and 1 or `train` and `holdout` do."""
    values = set(cells) - {""}
    filled = {video for video, cell in zip(videos, cells, strict=True) if cell}
    if len(values) < 2 and filled == set(videos):
        return False
    if len(values) > _MOST_SPLITS:  # such as a `subset` for each kitchen
        is_marked = any(map(_HELD_OUT.search, values)) or "-1" in values
        return is_named and (is_marked or filled != set(videos))
    if is_named:
        return True
    if any(map(_TRAINED.match, values)):
        return any(map(_HELD_OUT.match, values))
    # A note that says "test" on one row of a video is no split.
    tested = {v for v, cell in zip(videos, cells, strict=True) if _SPLITS.get(cell) == "test"}
    return bool(tested) and all(cell for v, cell in zip(videos, cells, strict=True) if v in tested)


def _tasks(table: Table, videos: list[str]) -> tuple[str, list[str]] | None:
    found = [
        (_TASK_TITLE.pattern.index(named[1]), named[2] == "id", title, cells)
        for title, cells in table.unused()
        if (named := _TASK_TITLE.fullmatch(_letters(title)))
        and _one_a_video(videos, cells)
        and {video for video, cell in zip(videos, cells, strict=True) if cell} == set(videos)
    ]
    if not found:
        return None
    *_, title, cells = min(found)
    task_of = {video: cell for video, cell in zip(videos, cells, strict=True) if cell}
    return title, [task_of[video] for video in videos]


def _one_a_video(videos: list[str], cells: list[str]) -> bool:
    values = defaultdict(set)
    for video, cell in zip(videos, cells, strict=True):
        if cell:
            values[video].add(cell)
    return all(len(own) == 1 for own in values.values())


def _letters(title: str) -> str:
    return re.sub(r"[\W\d_]", "", title.lower())
