"""Refuse labels that contradict each other, and notice those that are probably slips."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from mtid.labels.reader import Row, Split
from mtid.labels.spellings import ungarbled
from mtid_runtime.errors import DataError, MtidWarning

_EXAMPLES = 5
_LONGEST_TYPED_NAME = 200


def number_names(rows: Iterable[Row], column: str) -> dict[str, int]:
    """Ids by sorted name."""
    return {name: i for i, name in enumerate(sorted({getattr(row, column) for row in rows}))}


def check_video(name: str, rows: list[Row], has_split: bool) -> Split | None:
    """Check that a video's rows agree with each other, and return its split."""
    anchor = next((row for row in rows if row.split), rows[0])
    if has_split and not anchor.split:
        raise DataError(
            f"{anchor.where}: video {name!r} has no split, though others do. "
            "Write train, val or test for every video, or for none."
        )
    viewing = next((row for row in rows if row.view_of), anchor)
    seen: dict[tuple[str, float, float], Row] = {}
    for row in rows:
        if row.task != anchor.task or row.split not in (None, anchor.split):
            column = "task" if row.task != anchor.task else "split"
            raise DataError(
                f"{row.where}: video {name!r} has {column} {getattr(row, column)!r}, but "
                f"{getattr(anchor, column)!r} on {anchor.seen_from(row)}. A video has one {column}."
            )
        if row.view_of not in ("", viewing.view_of):
            raise DataError(
                f"{row.where}: video {name!r} is a view of {row.view_of!r}, but of "
                f"{viewing.view_of!r} on {viewing.seen_from(row)}. Give all its cameras one name."
            )
        earlier = seen.setdefault((row.step, row.start, row.end), row)
        if earlier is not row:
            raise DataError(f"{row.where} repeats {earlier.seen_from(row)}. Remove one.")
    return anchor.split


def label_doubts(videos: Collection[list[Row]]) -> list[MtidWarning]:
    """What looks like a slip in the labels, which are given as each video's rows."""
    tiers, single = [], []
    for rows in videos:
        if overlap := _second_tier(rows):
            tiers.append(overlap)
        else:
            single.append(rows)
    found = {
        "Steps overlap through much of a video, as two tiers of labels would. Keep one": tiers,
        "A step covers several others. Check its times": _covering_steps(single),
        "A step is named almost like another. Check its spelling": list(
            _misspelt([row for rows in videos for row in rows], "step")
        ),
        "A task is named almost like another. Check its spelling": list(
            _misspelt([rows[0] for rows in videos], "task")
        ),
        "A name looks damaged. Type it again": list(_damaged(videos)),
    }
    return [MtidWarning(_listed(problem, cases)) for problem, cases in found.items() if cases]


def _listed(problem: str, cases: list[str]) -> str:
    more = [f"and {len(cases) - _EXAMPLES} more"] if cases[_EXAMPLES:] else []
    return "\n  ".join([f"{problem}:", *cases[:_EXAMPLES], *more])


def _second_tier(rows: list[Row]) -> str | None:
    """Where overlaps start, if they add half again to the labelled time. No one step decides it."""
    longest = max(rows, key=lambda row: row.end - row.start)
    rest = sorted((row for row in rows if row is not longest), key=lambda row: row.start)
    labelled, overlaps, latest = 0.0, [], None
    for row in rest:
        labelled += row.end - row.start
        if latest is not None and row.start < latest.end:
            overlaps.append((min(row.end, latest.end) - row.start, row, latest))
        if latest is None or row.end > latest.end:
            latest = row
    if len(overlaps) < 2 or 3 * sum(seconds for seconds, _, _ in overlaps) <= labelled:
        return None
    _, row, other = overlaps[0]
    return f"{row.where}: {row.step!r} overlaps {other.step!r} on {other.seen_from(row)}"


def _covering_steps(videos: list[list[Row]]) -> list[str]:
    covering = []
    for rows in videos:
        middles = sorted((row.start + row.end) / 2 for row in rows)
        for row in rows:
            others = bisect_left(middles, row.end) - bisect_right(middles, row.start) - 1
            if others > 0:
                covering.append((row, others))
    # Where steps often run side by side, only a misplaced decimal point stands out.
    small = sum(others < 3 for _, others in covering)
    habit = small >= max(5, 2 * (len(covering) - small))
    return [
        f"{row.where}: {row.step!r}, from {row.start:g} to {row.end:g} s, covers {others} others"
        for row, others in covering
        if (others >= 2 and 0 < 10 * row.start <= row.end) or (others >= 3 and not habit)
    ]


def _misspelt(rows: list[Row], column: str) -> Iterator[str]:
    counts = Counter(getattr(row, column) for row in rows)
    common: dict[int, str] = {}
    for name, count in counts.most_common():
        for key in _typo_keys(name) if count >= 3 else ():
            common.setdefault(key, name)
    first = {getattr(row, column): row for row in reversed(rows)}
    for name, count in counts.items():
        keys = _typo_keys(name) if count <= 3 else ()
        like = max((common[k] for k in keys if k in common), key=counts.__getitem__, default=name)
        if counts[like] >= (3 if count == 1 else 5) * count:
            yield f"{first[name].where}: {name!r} ({count}×) is like {like!r} ({counts[like]}×)"


def _damaged(videos: Iterable[list[Row]]) -> Iterator[str]:
    first: dict[str, Row] = {}
    for rows in videos:
        first.setdefault(rows[0].task, rows[0])
        for row in rows:
            first.setdefault(row.step, row)
    for name, row in first.items():
        if (meant := ungarbled(name)) != name:
            yield f"{row.where}: {name!r} is {meant!r} in the wrong encoding"


def _typo_keys(name: str) -> list[int]:
    """Names share a key if one slip of the keyboard parts them, and their numbers are the same."""
    if len(name) > _LONGEST_TYPED_NAME:
        return []
    plain = unicodedata.normalize("NFKD", name.casefold())
    # A lone letter, as in "part B", tells steps apart as a number does.
    marks = tuple(re.findall(r"\d+|(?<![^\W_])[a-z]$", plain))
    letters = re.sub(r"[\W\d_]", "", plain)
    shorter = [letters[:i] + letters[i + 1 :] for i in range(len(letters))]
    return [hash((marks, form)) for form in (letters, *(f for f in shorter if len(f) >= 3))]
