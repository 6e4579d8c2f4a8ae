"""What the cells of a table mean: names, times, splits, errors and formulas."""

import csv
import datetime
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtid.data.catalog import Video, set_aside
from mtid.labels.names import clean_name
from mtid.labels.reader import COLUMNS, Options, Row
from mtid.labels.steps_csv import read_steps, steps_file
from mtid.labels.tables import csv_bytes
from mtid_runtime.errors import DataError
from tests.factories import labels, write_dataset
from tests.mtid.labels.label_tools import write_csv

HEADER = ["video", "step", "start", "end"]


@pytest.fixture
def read(tmp_path):
    def call(header, *rows, workbook=False):
        if not workbook:
            return read_steps(write_csv(tmp_path / "a.csv", [header, *rows]), Options()).rows
        book = openpyxl.Workbook()
        for row in [header, *rows]:
            book.active.append(row)
        book.save(tmp_path / "a.xlsx")
        return read_steps(tmp_path / "a.xlsx", Options()).rows

    return call


@pytest.fixture(params=["step", "task"])
def names(request, read):
    def call(*spellings):
        rows = [(n, name, name, 0, 1) for n, name in enumerate(spellings)]
        return {getattr(row, request.param) for row in read(COLUMNS[:5], *rows)}

    return call


@pytest.mark.parametrize(
    "spellings",
    [
        ("pour water", "pour_water", "Pour Water", "pour-water", "PourWater", "pour water."),
        (
            "pour water",
            "pour, water!",
            "pour - water",
            "(pour) water",
            "pour/water",
            '"pour water"',
        ),
        ("don't stir", "don\u2019t stir", "dont stir"),
        ("step 2", "Step2", "step_2", "step (2)", "step 2."),
        ("move -x", "move_-x", "Move \u2212X"),
        ("café", "cafÃ©"),
        ("水を注ぐ", "水を注ぐ。"),
    ],
)
def test_spellings_of_one_name(names, spellings):
    assert names(*spellings, spellings[0]) == {spellings[0]}
    assert names(*spellings) == names(*reversed(spellings))


@pytest.mark.parametrize(
    "spellings",
    [
        ("add 1/2 cup", "add 12 cup", "add 1.2 cup", "add 1 2 cup"),
        ("move +x", "move -x", "move x"),
        ("jog x+", "jog x-"),
        ("1.5", "15", ".15", "-15"),
        ("turn ←", "turn →"),
        ("press *", "press #"),
        ("take pot", "take pod"),
        ("Maße", "Masse"),
        ("कल", "काल"),
    ],
)
def test_names_that_stay_apart(names, spellings):
    assert names(*spellings) == set(spellings)


@pytest.mark.parametrize(
    "pair",
    [
        ("turn-90", "turn 90"),
        ("R'", "R"),
        ("r", "R"),
        ("1,5 l", "1.5 l"),
        ("C#", "C"),
        ("a *", "a"),
    ],
)
def test_names_that_may_be_one(names, pair):
    with pytest.raises(DataError, match=r"line \d: .* on line \d .* Spell them alike"):
        names(*pair)


@pytest.mark.parametrize("column", range(len(COLUMNS)))
@pytest.mark.parametrize(
    "error",
    [
        "#N/A",
        "#NAME?",
        "#DIV/0!",
        "#NV",
        "#¡VALOR!",
        "#N/D!",
        "#ЗНАЧ!",
        "#HIÁNYZIK",
        "#スピル!",
        "Err:502",
        "#####",
    ],
)
def test_an_error_in_any_column_that_is_read(read, column, error):
    row = ["a", "tea", "cut", 0, 1, "train", "Ada", "b", "#REF!"]
    assert len(read([*COLUMNS, "notes"], row)) == 1
    row[column] = error
    with pytest.raises(DataError, match=f"line 2: .* error, in the column '{COLUMNS[column]}'"):
        read([*COLUMNS, "notes"], row)


def test_a_workbooks_error_and_names_that_are_none(read, names):
    with pytest.raises(DataError, match="line 2: '#NUM!' is a spreadsheet's error"):
        read(HEADER, ["a", "#NUM!", 0, 1], workbook=True)
    with pytest.raises(DataError, match="'split' has formulas whose values were not saved"):
        read([*HEADER, "split"], ["a", "cut", 0, 1, "=Sheet2!A1"], workbook=True)
    assert read([*HEADER, "split"], ["a", "cut", 0, 1], workbook=True)[0].split is None
    assert len(names("#2", "#stir!", "#A", "room:501", "N/A", "Größe ändern", "óþægilegt")) == 7


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        ("5:35 23:59 25:35:00 75:10:00", [335, 1439, 1535, 4510]),  # as Excel saves them
        ("05:35:00 23:59:00 25:35:00 75:10:00", [335, 1439, 1535, 4510]),
        ("5:35 25:35:00 1:02:00 1:02:03", [335, 1535, 3720, 3723]),
        ("0:01:00 0:02:00 59:10 1:00:00", [60, 120, 3550, 3600]),
        ("5:35 7:10:00", "'7:10:00' is ambiguous"),
        ("00:05:35.5 12:10:00 12:10:00 25:35:00", "'12:10:00' is ambiguous"),
        ("950 990 1.020 1.100", "line 3: '1.020' is ambiguous"),
        ("5 1.020", "line 2: '1.020' is ambiguous"),
        ("5 20 1,020 1,100", "line 3: '1,020' is ambiguous"),
        ("950.5 990 1.020 1.100", [950.5, 990, 1.02, 1.1]),
        ("0 1.125 1.125 7.375", [0, 1.125, 1.125, 7.375]),
        ("1.125 5", [1.125, 5]),
        ("5 45.125", [5, 45.125]),
    ],
)
def test_times_in_the_light_of_the_others(read, times, seconds):
    cells = times.split()
    rows = [("a", "cut", *span) for span in zip(cells[::2], cells[1::2], strict=True)]
    if isinstance(seconds, str):
        with pytest.raises(DataError, match=seconds):
            read(HEADER, *rows)
    else:
        assert [time for row in read(HEADER, *rows) for time in (row.start, row.end)] == seconds


def test_times_that_are_certain(read, tmp_path):
    assert read(HEADER, ["a", "cut", 1, 2.125], workbook=True)[0].end == 2.125
    for late in (datetime.timedelta(hours=25, minutes=35), datetime.datetime(1900, 1, 1, 1, 35)):
        assert read(HEADER, ["a", "cut", "5:35", late], workbook=True)[0].end == 1535
    (tmp_path / "b.csv").write_bytes(steps_file([Row(tmp_path, "", "a", "", "cut", 1, 2.125)]))
    assert read_steps(tmp_path / "b.csv", Options()).rows[0].end == 2.125


@pytest.mark.parametrize(
    ("columns", "splits"),
    [
        ({"subset": "training testing"}, ["train", "test"]),
        ({"Teil": "Train Val"}, ["train", "val"]),
        ({"split": " ", "Data split": "test train"}, ["test", "train"]),
        ({"is_test": "FALSE TRUE"}, ["train", "test"]),
        ({"train": "1 0"}, ["train", "test"]),
        ({"split": "train test", "subset": "test train"}, ["train", "test"]),
        ({"folder": "x y", "subject": "1 2", "vehicle": "train bus"}, [None, None]),
        ({"fold": "1 2", "cv_fold": "fold0 fold3"}, [None, None]),
        ({"fold": "train test"}, ["train", "test"]),
        ({"fold": "0 -1"}, "'fold' seems to hold the split, but has '-1', '0'"),
        ({"fold": "0 0 0 0 1"}, "'fold' seems to hold the split"),
        ({"is_val": "0 1", "is_valid": "1 0", "evaluation": "1 0"}, ["train", "val"]),
        ({"usage": "tr te"}, "'usage' seems to hold the split"),
        ({"fold": "3 "}, "'fold' seems to hold the split"),
        ({"partition": "0 1"}, "'partition' seems to hold the split, but has '0', '1'"),
        ({"subset": "k l m n o"}, [None] * 5),
        ({"subset": "k l m n test"}, "'subset' seems to hold the split"),
        ({"set": "train holdout"}, "'set' seems to hold the split"),
        ({"role": " test"}, "'role' seems to hold the split"),
        ({"subset": "train #N/A"}, "'subset' seems to hold the split, but has '#n/a'"),
        ({"split1": "train test", "split2": "test train"}, "'split1' and 'split2' hold different"),
    ],
)
def test_the_split_under_another_title(read, columns, splits):
    cells = zip("abcde", *(values.split(" ") for values in columns.values()), strict=False)
    table = [[*HEADER, *columns], *([video, "cut", 0, 1, *rest] for video, *rest in cells)]
    if isinstance(splits, str):
        with pytest.raises(DataError, match=splits):
            read(*table)
    else:
        assert [row.split for row in read(*table)] == splits


def test_columns_that_vary_within_a_video_are_left_alone(read):
    rows = [("a", "cut", 0, 1, "test", "prepare"), ("a", "stir", 1, 2, "", "cook")]
    found = read([*HEADER, "notes", "activity"], *rows)
    assert {(row.task, row.split) for row in found} == {("", None)}


@given(st.text('x3=+-@,;|\t" (', min_size=1, max_size=8))
def test_no_separator_makes_a_formula(name):
    content = csv_bytes([["a", name, 1], [name, name]]).decode()
    for delimiter in ",;|\t":
        rows = csv.reader(io.StringIO(content), delimiter=delimiter)
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for row in rows for cell in row)
    assert clean_name(next(csv.reader(io.StringIO(content)))[1]) == clean_name(name)


def test_formulas_after_a_space():
    assert csv_bytes([["x;=3+3", "x =3", "a -f(1)", "move -x"]]) == (
        b"\"x;'=3+3\",x '=3,a '-f(1),move -x\n"
    )


def test_model_labelled_steps_are_counted(cli, tmp_path):
    header, *rows = labels({"a": "pqrst", "b": "pqrst"}, b="test").splitlines()
    marked = [f"{row},{'Model v2' * (n > 3)}" for n, row in enumerate(rows)]
    write_dataset(tmp_path, "\n".join([f"{header},labelled_by", *marked]))
    write_dataset(tmp_path, (tmp_path / "steps.csv").read_text(), seconds=36, videos="b")
    counts = cli("mtid", "data", tmp_path, "--json").json["model_labelled"]
    assert counts == {"steps": 6, "videos": 2, "test_videos": 1}
    said = cli("mtid", "data", tmp_path).out
    assert "Model-labelled: 6 of 10 steps, in 2 of 2 videos" in said and "test split has" in said


def test_a_seeded_split_tests_on_peoples_labels():
    videos = [Video(str(n), 0, None, tuple, model_labelled=int(n > 9)) for n in range(100)]
    assert set_aside(videos, 0.3, 0) == set_aside(videos[:10], 0.3, 0)
    assert len(set_aside(videos[10:], 0.3, 0)) == 27
