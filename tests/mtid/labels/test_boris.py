import openpyxl
import pytest

from tests.mtid.labels.label_tools import write_csv

# The observation plays a.mp4 for 100 s, then b.mp4.
EVENTS = [("cut", 1.8, 20.0), ("stir", 90.0, 112.5), ("pour", 120.125, 130.0)]
STEPS = [
    ("a", "cut", 1.8, 20),
    ("a", "stir", 90, 100),
    ("b", "stir", 0, 12.5),
    ("b", "pour", 20.125, 30),
]
COLUMNS = ["video=Media file name", "step=Behavior", "start=Start (s)", "end=Stop (s)"]


def about(offset, name):
    return {
        "Observation id": name,
        "Source": "player #1:C:/films/a.mp4;C:/films/b.mp4|player #2:C:/films/side.mp4",
        "Time offset (s)": offset,
        "Media duration (s)": "100.000;50.000|150.000",
        "Subject": "Ada",
    }


def media(time):
    return f"C:/films/{'ab'[time >= 100]}.mp4"


def aggregated(offset=0, name="one", events=EVENTS):
    return [
        about(offset, name)
        | {"Behavior": step, "Behavior type": "STATE", "Media file name": media(start)}
        | {"Start (s)": f"{start + offset:.3f}", "Stop (s)": f"{end + offset:.3f}"}
        for step, start, end in events
    ]


def tabular(offset=0, name="one", events=EVENTS):
    return [
        about(offset, name)
        | {"Behavior": step, "Behavior type": kind}
        | {"Time": f"{time + offset:.3f}", "Media file name": media(time)}
        for step, *times in events
        for kind, time in zip(("START", "STOP"), times, strict=True)
    ]


def lines(rows, without=()):
    titles = [title for title in rows[0] if title not in without]
    return [titles, *([row[title] for title in titles] for row in rows)]


@pytest.fixture
def run(convert, tmp_path):
    return lambda table, *flags: convert(write_csv(tmp_path / "events.csv", table), *flags)


@pytest.mark.parametrize("offset", [0, 30, -10])
@pytest.mark.parametrize("export", [aggregated, tabular])
def test_each_file_gets_its_own_times(run, export, offset):
    assert run(lines(export(offset))).steps == STEPS


def test_decimal_commas(run):
    header, *rows = lines(aggregated())
    rows = [[*row[:-2], *(time.replace(".", ",") for time in row[-2:])] for row in rows]
    assert run([header, *rows]).steps == STEPS


def test_columns_that_are_named(run):
    table = lines([row | {"dish": "tea", "subset": "train"} for row in aggregated()])
    result = run(table, *(f"--column={c}" for c in [*COLUMNS, "task=dish"]), "--json")
    assert result.steps == STEPS and result.json["task_names"] == ["tea"]
    assert run(table, "--column=video=Observation id").steps == [("one", *e) for e in EVENTS]


def test_older_exports_have_no_durations(run):
    def older(events, *files):
        above = [["Observation id", "one"], [], ["Media file(s)"]]
        above += [*(["Player #1", media(start)] for start in files), ["Time offset (s)", "5.0"]]
        above += [["independent variables"], ["variable", "value"], ["task", "tea"], []]
        rows = [
            [row["Time"], row["Media file name"], row["Behavior"], row["Behavior type"]]
            for row in tabular(5, events=events)
        ]
        return run([*above, ["Time", "Media file path", "Behavior", "Status"], *rows], "--json")

    result = older(EVENTS[:1], 0)
    assert result.steps == STEPS[:1] and result.json["task_names"] == ["tea"]
    assert older(EVENTS[2:], 0, 100).refused("several media files", "Export it again")
    assert older(EVENTS[:2], 0, 100).refused("several media files")
    bare = lines(aggregated(), without=("Source", "Media duration (s)"))
    assert run(bare).refused("'one' has several media files")
    assert run(bare[:2]).steps == STEPS[:1]


def test_a_sheet_for_each_observation(convert, tmp_path):
    book = openpyxl.Workbook()
    for name, events in {"one": EVENTS[:1], "two": EVENTS[1:]}.items():
        sheet = book.create_sheet(name)
        for line in lines(tabular(name=name, events=events)):
            sheet.append(line)
    book.save(tmp_path / "events.xlsx")
    assert convert(tmp_path / "events.xlsx").steps == STEPS


def test_what_cannot_be_read_is_named(run):
    rows = tabular()
    assert run(lines(rows[:-1])).refused("line 6: 'pour' starts, but never stops")
    assert run(lines(rows[1:])).refused("line 2: 'cut' stops, but has not started")
    assert run(lines(rows + tabular(name="two"))).refused("'one'", "'two'", "both label")
    assert run(lines(aggregated(events=[("cut", 1.7e9, 1.8e9)]))).refused("creation date")
    rows[0]["Subject"] = rows[1]["Subject"] = "Bo"
    assert run(lines(rows), "--tier=Bo").steps == STEPS[:1]
    assert run(lines(rows), "--tier=Cy").refused("'Ada', 'Bo'")
