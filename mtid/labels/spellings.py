"""Give a step or a task one name, however it is spaced, punctuated or capitalised.

A mark between the words of a name is noise (`pour_water`), or has a meaning (`1/2`, `-x`), or may
be either (`turn-90`). So a name has a strict reading, which keeps the doubtful marks, and a lenient
one. Names with one strict reading are one name. Two that only a doubtful mark parts are refused.
"""

import dataclasses
import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import groupby

from mtid.labels.names import is_spreadsheet_error
from mtid.labels.reader import Row
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError

_PLAIN_MARKS: dict[int, int | str | None] = {
    **{0xFEE0 + code: code for code in range(ord("!"), ord("~") + 1)},  # full width
    **dict.fromkeys([0xAD, *range(0x200C, 0x2010), *range(0x202A, 0x202F), 0x2060]),  # unseen
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    **dict.fromkeys([0xB4, 0x2BC, 0x2018, 0x2019, 0x2032], "'"),
    **dict.fromkeys([0x201C, 0x201D, 0x201E, 0x2033], '"'),
    ord("_"): " ",
}
_LONE_LETTER = re.compile(r"(?<![^\W\d_])[^\W\d_](?![^\W\d_])")
# What Cyrillic, Greek, Chinese or Japanese in a legacy encoding looks like as Windows-1252.
_HIGH = re.escape(bytes(range(0x80, 0x100)).decode("cp1252", "ignore"))
_OTHER_SCRIPT = re.compile(
    rf"(?<![A-Za-z])(?=\S?[À-ÿ])[{_HIGH}]{{4,}}(?![A-Za-z])|(?:[\u0192\u201a]\S){{3}}"
)
_MISSING = ("nan", "NaN", "<NA>")  # as pandas writes it
_SHOWN = 5


def name_key(name: str) -> str:
    """What all the spellings of one name share, as `Pour water.` and `pour_water` do."""
    return _readings(name)[0]


def one_spelling(rows: list[Row]) -> list[Row]:
    """The rows, with each step and task under its commonest spelling."""
    steps, tasks = _respellings(rows, "step"), _respellings(rows, "task")
    return [
        dataclasses.replace(
            row, step=steps.get(row.step, row.step), task=tasks.get(row.task, row.task)
        )
        if row.step in steps or row.task in tasks
        else row
        for row in rows
    ]


def ungarbled(name: str) -> str:
    """The name as it was, if some program took its UTF-8 for Windows-1252."""
    with suppress(UnicodeError):
        return name.encode("cp1252").decode()
    return name


def _respellings(rows: list[Row], column: str) -> dict[str, str]:
    counts = Counter(name for row in rows if (name := getattr(row, column)))
    first = {getattr(row, column): row for row in reversed(rows)}

    def unclear(name: str, other: str) -> DataError:
        return DataError(
            f"{first[name].where}: {column} {name!r} differs from {other!r} on "
            f"{first[other].seen_from(first[name])} only in a mark or a letter's case that may "
            f"have a meaning. Spell them alike if they are one {column}, or tell them apart in "
            "words."
        )

    readings = {name: _readings(name) for name in counts}
    spellings = defaultdict(list)
    for name, (strict, _) in readings.items():
        _check_intact(name, column, first[name])
        spellings[strict].append(name)
    for name, (strict, lenient) in readings.items():
        if lenient != strict and lenient in spellings:
            raise unclear(name, spellings[lenient][0])
    respelt = {}
    for names in spellings.values():
        usual = min(names, key=lambda n: (_is_damaged(n), -counts[n], _ornaments(n), n))
        for name in (name for name in names if name != usual):
            if _lone_letters_lowered(name) == _lone_letters_lowered(usual):  # turn r, turn R
                raise unclear(name, usual)
            respelt[name] = usual
    if respelt:
        pairs = [f"{name!r} as {usual!r}" for name, usual in respelt.items()]
        more = f", and {len(pairs) - _SHOWN} more" if pairs[_SHOWN:] else ""
        log.info("Spellings of one %s are joined: %s%s.", column, ", ".join(pairs[:_SHOWN]), more)
    return respelt


def _check_intact(name: str, column: str, row: Row) -> None:
    if is_spreadsheet_error(name):
        raise DataError(f"{row.where}: {name!r} is a spreadsheet's error. Type the {column} again.")
    if column == "step" and name in _MISSING:
        raise DataError(
            f"{row.where}: {name!r} stands for a missing value. Name the step, or remove the row; "
            "`mtid convert` takes --ignore."
        )
    if ungarbled(name) == name and (run := _OTHER_SCRIPT.search(name)) and len(set(run[0])) > 2:
        raise DataError(
            f"{row.where}: {column} {name!r} looks like another script in the wrong encoding. "
            "Save the file as UTF-8; in a spreadsheet, choose CSV UTF-8."
        )


def _is_damaged(name: str) -> bool:
    return ungarbled(name) != name or not name.isprintable()


def _ornaments(name: str) -> int:
    return sum(not (character.islower() or character == " ") for character in name)


def _lone_letters_lowered(name: str) -> str:
    return _LONE_LETTER.sub(lambda letter: letter[0].lower(), name)


def _readings(name: str) -> tuple[str, str]:
    """The strict and the lenient reading."""
    text = ungarbled(name).translate(_PLAIN_MARKS).lower()
    runs = [(is_word, "".join(run)) for is_word, run in groupby(text, _is_in_word)]
    parts = ["", *(run for _, run in runs), ""]
    pieces = [
        (run, run) if is_word else _gap(parts[place], run, parts[place + 2])
        for place, (is_word, run) in enumerate(runs)
    ]
    return "".join(strict for strict, _ in pieces), "".join(lenient for _, lenient in pieces)


def _is_in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _gap(before: str, gap: str, after: str) -> tuple[str, str]:
    """The two readings of what lies between two words. A word is empty at the name's ends."""
    marks = gap.replace(" ", "")
    if before[-1:].isnumeric() and after[:1].isnumeric():  # 1.5, 1/2 and 1 2 are not 15 or 12
        return marks or " ", {",": ".", "-": " ", ", ": " ", " - ": " "}.get(gap, marks or " ")
    if not marks:
        return "", ""
    # A sign belongs to a number, or to a letter such as an axis.
    left, right = _is_value(before, -1), _is_value(after, 0)
    spaced = ("" if before else " ") + gap + ("" if after else " ")
    if right and (spaced.endswith((" -", " +")) or (spaced.endswith(" .") and after[0].isdigit())):
        return marks, marks
    if left and spaced.startswith(("- ", "+ ")):
        return marks, marks
    may_be_sign = "-" in marks and (
        not (before and after) or right or gap.startswith(" ") != gap.endswith(" ")
    )
    is_prime = left and gap[0] in "'\"" and spaced.endswith(" ")
    stands_alone = not (before and after) and spaced[0] == spaced[-1] == " "  # press *
    is_symbol = any(unicodedata.category(mark)[0] != "P" or mark in "%#@" for mark in marks)
    return (marks if may_be_sign or is_prime or stands_alone or is_symbol else ""), ""


def _is_value(word: str, side: int) -> bool:
    """Whether a word is a lone letter, or has a digit on this side."""
    return bool(word) and (word[side].isdigit() or (len(word) == 1 and word.isascii()))
