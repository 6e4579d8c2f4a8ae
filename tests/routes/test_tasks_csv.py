"""`tasks.csv` as people write it, `mtid tasks`, and which graphs a new guide gets."""

import csv
import dataclasses

import openpyxl
import pytest

from mtid.checkpoint import load_model
from mtid.tasks.giving import given_graphs, warn_of_contradictions
from mtid.tasks.listing import list_tasks, write_tasks
from mtid.tasks.reading import read_tasks
from mtid_runtime.bundle.graph_learning import learn_graphs
from mtid_runtime.bundle.task_graph import GraphStep, TaskGraph
from mtid_runtime.errors import DataError, MtidWarning
from tests.factories import QUICK_TRAINING, copy_of, set_flags
from tests.routes.test_graph_learning import DOUBTFUL
from tests.routes.test_promises import router_of

TASKS, STEPS = ("Tea", "Toast"), ("=boil", "café, hot", "pour", "stir")
HEADER = "task,step,needs,times\n"
CLEAN = HEADER + 'Tea,pour,=boil,\nTea,pour,"café, hot",2\nTea,=boil,,\nTea,"café, hot",,0\n'
TEA = TaskGraph((GraphStep(0), GraphStep(1, 0), GraphStep(2, 2, (0, 1))), given=True)
# No video stirs twice, and half of them boil the water before they fetch the cup.
RULES = HEADER + "Make tea,boil water,fetch cup,\nMake tea,stir,boil water,2\n"


@pytest.fixture
def file(tmp_path):
    def write(text, encoding="utf-8", name="tasks.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def with_graphs(guide, path):
    known = guide.knowledge
    given = read_tasks(path, known.tasks, known.steps)
    return dataclasses.replace(known, graphs=learn_graphs(known.sequences, given))


def given_tasks(checkpoint):
    return [task.task for task in list_tasks(load_model(checkpoint).guide.knowledge) if task.given]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace(",2", ",2.00E+00"), "utf-8"),
        (CLEAN.replace("café, hot", "Café_hot."), "utf-8"),
        (CLEAN.replace("\n", "\r\n").upper(), "utf-16"),
        (CLEAN.replace("=boil", "'=boil").replace("é", "e\u0301") + CLEAN, "utf-8-sig"),
        (
            "Our jobs\n\nTimes;Needs;Step;Task;Note\n2,0;=boil; pour ;Tea\n2x;café, hot;pour;Tea\n"
            ";;;;\n0;-;café, hot;Tea\n",
            "cp1252",
        ),
    ],
)
def test_every_form_gives_the_same_graph(file, text, encoding):
    assert read_tasks(file(text, encoding), TASKS, STEPS) == {0: TEA}


def test_a_workbook_gives_it_too(tmp_path):
    book = openpyxl.Workbook()
    for row in csv.reader(CLEAN.replace("=", "'=").splitlines()):
        book.active.append([int(cell) if cell.isdigit() else cell or None for cell in row])
    book.save(tmp_path / "tasks.xlsx")
    assert read_tasks(tmp_path / "tasks.xlsx", TASKS, STEPS) == {0: TEA}


def test_the_only_task_needs_no_name_and_a_name_means_the_tasks_own_step(file):
    graphs = read_tasks(file("step,needs\nb,a\n"), ["task"], ["a", "b", "a"], [(1, 2)])
    assert graphs[0].needs == {1: (2,), 2: ()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "Tea,stirr,,", "line 6: unknown step 'stirr'. The closest in the dataset: 'stir'"),
        (CLEAN + "Tee,stir,,", "line 6: unknown task 'Tee'"),
        (CLEAN + "Tea,stir,pour; =boil,", "line 6: .* a row of its own"),
        (CLEAN + ",stir,,", "line 6: task is empty, and the dataset has 2 tasks"),
        (CLEAN + "Tea,,pour,", "line 6: step is empty"),
        (CLEAN + "Tea,pour,stir,1", "line 6: times is 1 for 'pour', but 2 on line 3"),
        *((f"{CLEAN}Tea,stir,,{n}", f"line 6: times is '{n}'") for n in (-1, 1.5, "no", 1001)),
        (CLEAN + "Tea,stir,stir,", "line 6: the needs form a cycle"),
        (
            CLEAN + "Tea,stir,pour,\nToast,pour,stir,\nTea,=boil,stir,",
            r"line 8: .*'=boil' needs 'stir' \(line 8\), .*\(line 6\), .*'=boil' \(line 2\)\.",
        ),
        ("task,step,requires\nTea,stir,pour", "line 1: no column named needs"),
        ("task,step,needs,also\nTea,stir,pour,=boil", "'also' holds names of steps"),
        ("task,step,needs,repeat\nTea,stir,,2", "'repeat' would not be read"),
        ("task,step,needs,times,optional\nTea,stir,,1,yes", "'optional' would not be read"),
        (CLEAN + 'Tea,stir,,"1,000"', "line 6: times is '1,000'"),
    ],
)
def test_a_mistake_is_refused_with_its_line(file, text, message):
    with pytest.raises(DataError, match=message):
        read_tasks(file(text), TASKS, STEPS)


def test_the_recipes_of_cooking_read(shared):
    with (shared / "data/cooking/steps.csv").open(encoding="utf-8") as labels:
        rows = list(csv.DictReader(labels))
    names = (sorted({row[column] for row in rows}) for column in ("task", "step"))
    graphs = read_tasks(shared / "data/cooking-tasks.csv", *names)
    assert len(graphs) == 8 and max(max(g.times.values()) for g in graphs.values()) == 3


def test_a_checkpoint_and_its_bundle_show_the_same_graphs(cli, guide_file, guide_bundle):
    shown = cli("mtid", "tasks", guide_file, "--json").json
    assert shown == cli("mtid", "tasks", guide_bundle.root, "--json").json
    tea = next(task for task in shown["tasks"] if task["task"] == "Make tea")
    need = {"step": "pour water", "videos_in_order": 7, "videos_with_both": 7}
    stir = {"step": "stir", "times": 1, "videos_with_step": 7, "needs": [need], "may_need": []}
    assert tea["steps"][-1] == stir
    lines = [line.split() for line in cli("mtid", "tasks", guide_bundle.root).out.splitlines()]
    assert ["stir", "1", "7", "pour", "water", "7", "of", "7"] in lines


def test_a_doubtful_need_is_shown_but_not_written(cli, monkeypatch, tmp_path):
    known = router_of([DOUBTFUL], steps=8).knowledge
    monkeypatch.setattr("mtid.cli.tasks._knowledge", lambda _: known)
    shown = cli("mtid", "tasks", "X.pt", "--out", out := tmp_path / "tasks.csv").out
    assert ["perhaps:", "1", "8", "of", "10"] in [line.split() for line in shown.splitlines()]
    given = read_tasks(out, known.tasks, known.steps)[0]
    assert given.needs == known.graphs[0].needs and not any(given.may_need.values())


def test_what_is_written_round_trips_and_stays_text(guide, tmp_path):
    odd = {"stir": '=1+1, "好"', "serve": "-", "fetch cup": "none", "pour water": "a;b\x1b"}
    known = guide.knowledge
    known = dataclasses.replace(known, steps=tuple(odd.get(name, name) for name in known.steps))
    write_tasks(list_tasks(known), path := tmp_path / "tasks.csv")
    with path.open(encoding="utf-8-sig", newline="") as written:
        assert not any(cell.startswith(("=", "-")) for row in csv.reader(written) for cell in row)
    given = read_tasks(path, known.tasks, known.steps)
    assert [graph.steps for graph in given.values()] == [graph.steps for graph in known.graphs]
    again = dataclasses.replace(known, graphs=tuple(given.values()))
    write_tasks(list_tasks(again), tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_bytes() == path.read_bytes()


def test_only_an_unedited_file_is_replaced(cli, guide, guide_bundle, file, tmp_path):
    write_tasks(list_tasks(with_graphs(guide, file(RULES))), out := tmp_path / "out.csv")
    other = out.read_bytes()
    assert cli("mtid", "tasks", guide_bundle.root, "--out", out).status == 0
    assert out.read_bytes() != other
    out.write_bytes(edited := out.read_bytes().replace(b",1,", b",2,", 1))
    assert cli("mtid", "tasks", guide_bundle.root, "--out", out).refused(out, "left alone")
    assert out.read_bytes() == edited


def test_a_given_graph_is_obeyed_and_outlasts_a_resume_and_a_new_guide(
    cli, kitchen, tea, file, tmp_path
):
    data, out = kitchen.catalog.root, tmp_path / "m.pt"
    small = QUICK_TRAINING | {"guide.folds": 2, "guide.landmarks": 32}
    train = ("mtid", "train", "--data", data, "--out", out, "--preset", "tiny", *set_flags(small))
    assert cli(*train, "--train-steps", 1, "--tasks", file(RULES)).status == 0
    assert cli(*train, "--train-steps", 2, "--resume").status == 0
    refitted = cli("mtid", "guide", "--ckpt", out, "--data", data, "--out", out)
    assert "Keeping the graph that was given for 'Make tea'" in refitted.err
    assert given_tasks(out) == ["Make tea"]
    steps = load_model(out).guide.route(tea.starts[0], done=[], task="Make tea").steps
    assert steps.count("stir") == 2 and steps.index("fetch cup") < steps.index("boil water")


def test_a_bad_file_beside_the_steps_stops_training_at_once(cli, kitchen, guide_file, tmp_path):
    data = copy_of(kitchen.catalog.root, tmp_path)
    (data / "Tasks.CSV").write_text(RULES + "Make tea,fetch cup,stir,\n")
    for command in (["train"], ["guide", "--ckpt", guide_file]):
        outcome = cli("mtid", *command, "--data", data, "--out", tmp_path / "m.pt")
        assert outcome.refused("Tasks.CSV, line 4", "cycle") and "as recordings" not in outcome.err


def test_a_file_that_displaces_a_given_graph_says_so(guide, kitchen, file, tmp_path):
    earlier, names = with_graphs(guide, file(RULES)), kitchen.catalog
    assert given_graphs(None, tmp_path, names, earlier) == {1: earlier.graphs[1]}
    with pytest.warns(MtidWarning, match="replaces the graph given earlier for 'Make tea'"):
        given_graphs(file(RULES[:-2] + "3", name="new.csv"), tmp_path, names, earlier)
    with pytest.warns(MtidWarning, match="leaves out 'Make tea'"):
        assert given_graphs(file(HEADER, name="tasks.tsv"), tmp_path, names, earlier) == {}
    with pytest.raises(DataError, match=r"tasks\.csv and tasks\.tsv, which differ"):
        given_graphs(None, tmp_path, names, earlier)


def test_fine_tuning_carries_a_graph_over_by_name(guide, kitchen, file):
    earlier = with_graphs(guide, file(RULES))
    other = dataclasses.replace(kitchen.catalog, tasks=("Make tea",), steps=("stir", "fetch cup"))
    with pytest.warns(MtidWarning, match="requires 'boil water', which this dataset lacks"):
        graphs = given_graphs(None, other.root, other, earlier)
    assert graphs == {0: TaskGraph((GraphStep(0, 2, (1,)), GraphStep(1)), given=True)}


def test_a_graph_that_the_videos_contradict_is_named(guide, file):
    swapped = file(HEADER + "Make tea,pour water,stir,\nMake tea,add soil,,\n")
    with pytest.warns(MtidWarning) as caught:
        warn_of_contradictions(with_graphs(guide, swapped))
    for words in ("'fill kettle' is left out", "'add soil' is required, and no video"):
        assert words in str(caught[0].message)
    write_tasks(list_tasks(guide.knowledge), whole := swapped.with_name("whole.csv"))
    turned = whole.read_text().replace("step,needs", "needs,step").replace(",,1", ",serve,1")
    rows = [row for row in turned.splitlines() if "serve" not in row and "coffee" not in row]
    with pytest.warns(MtidWarning, match="'fill kettle' needs 'boil water', but comes first in 7"):
        warn_of_contradictions(with_graphs(guide, file("\n".join(rows))))
