import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtid.text_files import read_text
from mtid_runtime.errors import DataError

WESTERN = [
    "take",
    "é",
    "Größe",
    "½ cup",
    "90°",
    "it\u2019s",
    "€",
    "Å",
    "œuf",
    "ÿ",
    "%PDF",
    "\x1b[0m",
]
OTHERS = ["切る", "загрузить", "يصب 🍵", "一", "将水倒入锅中然后加热至沸腾" * 4]
SHAPES = ['{{"fps": 15, "note": "{}"}}', "video,step,start,end\r\n1,{},2.5,3\r\n", "{}\n1;2;3;4;5"]
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
FORMS = [("\ufeff", name) for name in MARKED] + [("", name) for name in [*MARKED[:3], "cp1252"]]


@pytest.mark.parametrize(("mark", "encoding"), FORMS)
@given(data=st.data())
def test_short_files_are_decoded(tmp_path, mark, encoding, data):
    word = data.draw(st.sampled_from(WESTERN + ([] if encoding == "cp1252" else OTHERS)))
    text = data.draw(st.sampled_from(SHAPES)).format(word)
    (tmp_path / "a").write_bytes((mark + text).encode(encoding))
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_a_long_file(tmp_path, encoding):
    (tmp_path / "a").write_bytes(("a,b,1,2\n" * 50_000 + "café\x1a").encode(encoding))
    assert read_text(tmp_path / "a").endswith("2\ncafé")


@pytest.mark.parametrize("content", [bytes(range(256)), bytes(99), b"\xef\xbb\xbfcaf\xe9 au lait"])
def test_what_is_not_text_is_refused(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(DataError, match="is not text"):
        read_text(tmp_path / "a")


def test_a_workbook_under_another_name_is_refused(tmp_path):
    openpyxl.Workbook().save(tmp_path / "steps.csv")
    (tmp_path / "old.csv").write_bytes(
        b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1".ljust(512, b"\0")
    )  # .xls
    for name in ("steps.csv", "old.csv"):
        with pytest.raises(DataError, match="choose CSV UTF-8"):
            read_text(tmp_path / name)
