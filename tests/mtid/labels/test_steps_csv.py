import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtid.config import DataConfig
from mtid.data.dataset import load_dataset
from mtid.labels.reader import Labels, Options
from mtid.labels.steps_csv import read_steps, template
from mtid.labels.times import decimal_marks, parse_seconds
from mtid_runtime.errors import DataError
from tests.factories import write_dataset

HEADER = "video,task,step,start,end,split"
ROWS = [
    "a,Café,moudre,1.5,10,train",
    "a,Café,verser,10,61.25,train",
    "a,Café,servir,62,70,train",
    "b,Café,moudre,0,5,test",
    "b,Café,servir,6.5,9,test",
    "b,Café,verser,12,75.5,test",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": EUROPEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "quoted decimal commas": "\n".join(
        '"' + '","'.join(r.split(";")) + '"' for r in EUROPEAN.split()
    ),
    "header case and spaces": CLEAN.replace(HEADER, " Video, TASK ,Step,Start (s),End (s),Split"),
    "spaces": CLEAN.replace(",", " , "),
    "column order": "\n".join(",".join(reversed(row.split(","))) for row in CLEAN.split()),
    "extra columns": "\n".join(f"n{i},{row},note," for i, row in enumerate(CLEAN.split())),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "title": "My kitchen, take 2,,,,\n\n" + CLEAN,
    "mm:ss": CLEAN.replace("61.25", "1:01.25")
    .replace("75.5", "00:01:15.5")
    .replace(",62,", ",01:02,"),
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "rows out of order": "\n".join([HEADER, *reversed(ROWS)]),
    "video suffix": CLEAN.replace("a,C", "a.MP4,C", 2).replace("b,C", "b.mov,C"),
    "decomposed accents": CLEAN.replace("é", "e\u0301", 2),
    "other spellings": CLEAN.replace("b,Café,servir", "b,Café.,Servir"),
    "split under another title": CLEAN.replace("split", "subset"),
    "task under another title": CLEAN.replace("task", "Recipe name"),
    "split in capitals": CLEAN.replace("train", "Train"),
}


def read(folder, content):
    dataset = load_dataset(write_dataset(folder, content, seconds=80), 3, DataConfig())
    windows = {
        split: [c.tolist() for c in vars(w).values()] for split, w in dataset.windows.items()
    }
    return dataset.catalog.tasks, dataset.catalog.steps, windows


def test_the_clean_file(tmp_path):
    tasks, steps, windows = read(tmp_path, CLEAN)
    assert (tasks, steps) == (("Café",), ("moudre", "servir", "verser"))
    assert windows["train"][:3] == [[[0, 0, 1, 1, 2, 2]], [[68, 68, 69, 69, 70, 70]], [[0, 2, 1]]]


@pytest.mark.parametrize("form", FORMS)
def test_spreadsheet_forms_equal_the_clean_file(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", "1,5", "line 2: 7 cells under 6"),
        ("61.25", '"1,250"', "line 3: '1,250' is ambiguous"),
        ("61.25", "soon", "line 3: 'soon' is not a time"),
        ("61.25", "nan", "line 3: 'nan' is not a time"),
        ("61.25", "1:75", "line 3: '1:75' is not a time"),
        ("1.5", "-1", "line 2: '-1' is not a time"),
        (",62,70", ",70,62", "line 4: the step ends"),
        ("a,Café,servir", "a,,servir", "line 4: task is empty"),
        ("a,Café,servir", 'a,Café,"servir', "line 4: a quotation mark"),
        ("a,Café,servir", "a,Thé,servir", "line 4: video 'a' has task"),
        ("70,train", "70,test", "line 4: video 'a' has split"),
        ("70,train", "70,maybe", "line 4: split is 'maybe'"),
        (",test", ",", "line 5: video 'b' has no split"),
        (ROWS[1], ROWS[0], "line 3 repeats line 2"),
        ("start,", "begin,", "line 1: no column named start"),
        ("split", "end", "line 1: two columns"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(DataError, match=f"steps.csv, {message}"):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["1.234"], 1.234),
        (["1,234", "0,5"], 1.234),
        (["1,234.5"], 1234.5),
        (["1.234,5"], 1234.5),
        (["1 234,5 s"], 1234.5),
    ],
)
def test_decimal_marks_are_settled_by_the_whole_file(cells, seconds):
    assert parse_seconds(cells[0], decimal_marks(cells)) == seconds


def test_names_in_any_script(tmp_path):
    names = ["切る", "загрузить", "يصب 🍵"]
    rows = [f"動画 1,お茶,{name},{5 * i},{5 * i + 4}" for i, name in enumerate(names)]
    write_dataset(tmp_path, "\n".join(["video,task,step,start,end", *rows]), 16, videos=["動画 1"])
    dataset = load_dataset(tmp_path, 3, DataConfig())
    assert list(np.array(dataset.catalog.steps)[dataset.windows["train"].steps[0]]) == names


def test_the_template_defuses_formulas_and_reads_back(tmp_path):
    (tmp_path / "steps.csv").write_bytes(content := template(["=1+1", "é, b"]))
    assert b"\n'=1+1," in content
    assert read_steps(tmp_path / "steps.csv", Options()) == Labels([], ["=1+1", "é, b"])


SCRAPS = st.binary(max_size=4) | st.sampled_from(
    [b'"', b",", b"\r", b"\n", b"\0", b"9" * 400, b"e999", b":", b"/"]
)


@pytest.mark.filterwarnings("ignore:Videos skipped")
@given(
    st.sampled_from(sorted(FORMS)),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 5), SCRAPS), max_size=4),
)
def test_fuzzed_files_are_read_or_refused(tmp_path, form, edits):
    content = bytearray(FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode())
    for position, length, scrap in edits:
        content[position : position + length] = scrap
    with contextlib.suppress(DataError):
        tasks, steps, _ = read(tmp_path, bytes(content))
        assert all(tasks) and all(steps)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_an_unclosed_quote_is_told_from_a_note_of_several_lines(tmp_path, ending):
    def rows(note):
        lines = ["video,step,start,end,notes", f"a,cut,0,5,{note}", "a,stir,5,8"]
        (tmp_path / "steps.csv").write_bytes(ending.join(lines).encode())
        return [row.step for row in read_steps(tmp_path / "steps.csv", Options()).rows]

    with pytest.raises(DataError, match="line 2: a quotation mark is not closed"):
        rows('"too dark')
    assert rows('"salt, 2 eggs, oil\nthen mix, wait, serve"') == ["cut", "stir"]


@pytest.mark.parametrize("title", ["labelled_by", "Labeled by"])
def test_who_labelled_a_row_survives_conversion(tmp_path, cli, title):
    marks = ["model", "Model", "Ada", "", "", ""]
    lines = [f"{row},{by}" for row, by in zip([HEADER, *ROWS], [title, *marks], strict=True)]
    source = write_dataset(tmp_path / "in", "\n".join(lines), seconds=80)
    cli("mtid", "convert", source / "steps.csv", "--features", source, "--out", tmp_path / "out")
    rows = read_steps(tmp_path / "out/steps.csv", Options()).rows
    assert [row.labelled_by for row in rows] == marks
    assert [row.is_model_labelled for row in rows] == [True] * 2 + [False] * 4
