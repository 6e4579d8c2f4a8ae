"""What `mtid eval` refuses to score, and how it shows the errors of what it does score."""

import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from mtid.checkpoint import load_checkpoint, load_model, save_checkpoint
from mtid.evaluation.evaluate import evaluate
from mtid.evaluation.matching import load_for_model
from mtid.evaluation.metrics import calibration
from mtid.evaluation.predictions import Plans, Predictions
from mtid.evaluation.report import breakdown
from mtid.evaluation.report.order import END, START, task_order
from mtid.guide.model import Guide
from mtid.models.base import UNRECORDED
from mtid.training.trainer import train
from tests.factories import QUICK_TRAINING, copy_of

SCRIPT, FORMULA = '</title><script>alert("$x$")</script> {{ 7*7 }}', "=1+1, 好"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text.strip())

    def says(self, words):
        return any(words in text for text in self.texts)


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def steps_of(row, whose):
    return [row[f"{whose}_step_{position}"] for position in (1, 2, 3)]


@pytest.fixture(scope="module")
def data(recordings, tmp_path_factory):
    """`recordings` with awkward names, and the last three takes of each task as its test split."""
    folder = copy_of(recordings, tmp_path_factory.mktemp("awkward"))
    names = {"pour water": SCRIPT, "fill kettle": FORMULA, "Make coffee": "@<i>coffee"}
    rows = [
        {key: names.get(value, value) for key, value in row.items()}
        | {"split": "test" if int(row["video"][-2:]) >= 7 else "train"}
        for row in read_rows(folder / "steps.csv")
    ]
    write_rows(folder / "steps.csv", rows)
    return folder


@pytest.fixture(scope="module")
def barely_trained(data, made_once):
    """A planner that is mostly wrong, beside a guide that is mostly right."""

    def fill(folder):
        train(data, 3, folder / "model.pt", preset="tiny", settings=QUICK_TRAINING, train_steps=2)
        train(data, 3, folder / "guide.pt", model="guide")

    return made_once("barely trained", fill) / "model.pt"


@pytest.fixture(scope="module")
def guide_alone(barely_trained):
    return barely_trained.with_name("guide.pt")


@pytest.fixture
def run_eval(cli, barely_trained, data):
    def call(*flags, ckpt=barely_trained, data=data):
        return cli("mtid", "eval", "--ckpt", ckpt, "--data", data, "--ddim-steps", 1, *flags)

    return call


def altered(path, out, **changes):
    checkpoint = load_checkpoint(path)
    model = checkpoint.model
    model.attach(**{"guide": model.guide, "trained_on": model.trained_on} | changes)
    save_checkpoint(checkpoint, out)
    return out


def test_training_videos_are_refused_under_any_name(run_eval, barely_trained, data, tmp_path):
    leaky = copy_of(data, tmp_path)
    rows = read_rows(leaky / "steps.csv")
    features = np.load(leaky / "features/coffee-00.npy")
    np.save(leaky / "features/new.npy", np.asfortranarray(features, np.float64))
    again = [row | {"video": "new", "split": "test"} for row in rows if row["video"] == "coffee-00"]
    write_rows(leaky / "steps.csv", [row for row in rows if row["video"] != "coffee-00"] + again)
    assert run_eval(data=leaky).refused("1 of the 10", "'new'", "--allow-trained-videos")
    old = altered(barely_trained, tmp_path / "old.pt", trained_on=None)
    assert run_eval("--compare", barely_trained, ckpt=old, data=leaky).refused(barely_trained)

    page = tmp_path / "report.html"
    allowed = run_eval("--allow-trained-videos", "--json", "--report", page, data=leaky)
    assert allowed.json["trained_videos"] == 1 and "trained on 1 of the 10" in allowed.err
    assert Page(page).says("trained on 1 of these 10")


def test_a_holdout_that_training_did_not_have_is_refused(run_eval):
    assert run_eval("--set", "data.holdout=0.3").refused("trained on 6 of the 6")


@pytest.mark.parametrize("record", [None, (UNRECORDED, "0123456789abcdef")])
def test_an_incomplete_record_is_named(run_eval, barely_trained, tmp_path, record):
    outcome = run_eval("--json", ckpt=altered(barely_trained, tmp_path / "m.pt", trained_on=record))
    assert outcome.json["trained_videos"] is None and "cannot be checked" in outcome.err


def test_another_window_is_named(run_eval, guide_alone):
    other = ("--set", "data.window=pdpp")
    assert "before window and is evaluated with pdpp" in run_eval(*other).err
    assert run_eval(*other, "--compare", guide_alone).refused("its window is before, not pdpp")


def test_the_predictions_give_the_scores_that_are_printed(run_eval, barely_trained, data, tmp_path):
    outcome = run_eval("--json", "--predictions", path := tmp_path / "p.csv")
    scores, rows = outcome.json, read_rows(path)
    assert (len(rows), scores["trained_videos"]) == (scores["windows"], 0)
    assert "Warning" not in outcome.err
    assert scores["sr"] < 30 < scores["guide"]["sr"]
    for whose, result in (("predicted", scores), ("guide", scores["guide"])):
        right = np.array([np.equal(steps_of(row, whose), steps_of(row, "true")) for row in rows])
        tasks = [row[f"{whose}_task"] == row["true_task"] for row in rows]
        found = 100 * np.array([right.all(axis=1).mean(), right.mean(), np.mean(tasks)])
        assert found == pytest.approx([result[key] for key in ("sr", "macc", "task_accuracy")])

    labels = [row for row in read_rows(data / "steps.csv") if row["video"] == "coffee-07"][:3]
    index, first = next((i, row) for i, row in enumerate(rows) if row["video"] == "coffee-07")
    assert (first["start"], first["end"]) == (labels[0]["start"], labels[2]["end"])
    assert (first["true_task"], first["true_step_1"]) == ("'@<i>coffee", f"'{FORMULA}")
    model = load_model(barely_trained)
    test = load_for_model(data, model.problem, model.config.data, ["test"]).windows["test"]
    route = model.guide.route(test.start[index], test.goal[index], length=3)
    assert [step.lstrip("'") for step in steps_of(first, "guide")] == route.steps
    assert float(first["guide_confidence"]) == pytest.approx(route.confidence, abs=1e-3)


def test_the_report_is_one_page_in_which_names_stay_text(run_eval, tmp_path):
    scores = run_eval("--json", "--closed-loop", "--report", path := tmp_path / "r.html").json
    page = Page(path)
    assert {SCRIPT, FORMULA, "@<i>coffee", "coffee-09", "done alone"} <= set(page.texts)
    assert not page.tags & {"script", "link", "img", "iframe"}
    links = {value for name, value in page.attributes if name.endswith(("href", "src"))}
    assert links <= {f"#{value}" for name, value in page.attributes if name == "id"}
    for result in (scores, scores["guide"], *scores["baselines"].values()):
        low, high = result["intervals"]["sr"]
        assert f"{result['sr']:.1f} [{low:.1f}, {high:.1f}]" in page.texts


def test_a_guide_alone_has_one_row_and_the_same_routes(run_eval, guide_alone, tmp_path):
    beside = run_eval("--json", "--compare", guide_alone).json
    assert beside["baselines"][str(guide_alone)] | {"name": "Guide"} == beside["guide"]
    alone = run_eval("--closed-loop", "--report", tmp_path / "r.html", ckpt=guide_alone).out
    assert alone.partition("Closed loop")[0].count("[") == 3 * 3  # itself and two baselines
    assert "done alone" in alone and "Threshold" in alone
    assert Page(tmp_path / "r.html").texts.count("Planner") == 1  # the heading, and no lane


@pytest.mark.parametrize("samples", [1, 3])
def test_a_checkpoint_compared_with_itself_has_one_task_accuracy(
    guide_alone, data, monkeypatch, samples
):
    """A plan's task is its route's, also where the logits favour another."""
    plan = Guide.plan

    def with_other_logits(*arguments):
        return [replace(p, task_logits=-p.task_logits) for p in plan(*arguments)]

    monkeypatch.setattr(Guide, "plan", with_other_logits)
    found = evaluate(guide_alone, data, compare=[guide_alone], samples=samples)
    assert found.baselines[str(guide_alone)] == found.model
    assert found.model.task_accuracy > 90 and (found.model.uncertainty is None) == (samples == 1)


def test_without_a_guide_all_but_the_closed_loop_works(run_eval, barely_trained, tmp_path):
    bare = altered(barely_trained, tmp_path / "m.pt", guide=None)
    assert run_eval("--closed-loop", ckpt=bare).refused("mtid guide --ckpt")
    files = ("--predictions", tmp_path / "p.csv", "--report", tmp_path / "r.html")
    assert run_eval(*files, "--json", ckpt=bare).json["guide"] is None
    assert list(read_rows(tmp_path / "p.csv")[0])[-1] == "right"
    assert Page(tmp_path / "r.html").says("as the training split has it")
    assert run_eval(*files, ckpt=bare).status == 0  # its own files may be replaced


def test_other_files_are_never_replaced(run_eval, data, tmp_path):
    for flag, name in (("--predictions", "steps.csv"), ("--report", "notes.html")):
        shutil.copyfile(data / "steps.csv", tmp_path / name)
        assert run_eval(flag, tmp_path / name, ckpt="missing.pt").refused(name)
        assert (tmp_path / name).read_bytes() == (data / "steps.csv").read_bytes()


def test_the_json_keeps_its_first_keys(guide_alone, data):
    report = json.loads(json.dumps(evaluate(guide_alone, data).to_json(), allow_nan=False))
    scores = "name sr macc miou intervals error_by_position sub_chains task_accuracy uncertainty"
    assert {*scores.split(), "baselines", "windows", "videos", "split"} <= set(report)
    assert list(report["baselines"]) == ["random", "retrieval"]


def test_one_planted_confusion_shows_in_every_breakdown(guide_alone, data):
    model = load_model(guide_alone)
    dataset = load_for_model(data, model.problem, model.config.data, ["test"])
    test = dataset.windows["test"]
    soil, stir = map(model.problem.steps.index, ("add soil", "stir"))
    plans = Plans(np.where(test.steps == soil, stir, test.steps), test.task)
    predictions = Predictions(dataset, model.problem, plans, None, None)
    times = int((test.steps == soil).sum())
    assert breakdown.confusions(predictions) == [(soil, stir, times)]
    assert breakdown.by_step(predictions)[0] == breakdown.StepErrors(soil, times, 0, 0, stir)
    worst, *others = breakdown.by_task(predictions)
    assert model.problem.tasks[worst.task] == "Repot a plant"
    assert [task.scores.sr for task in others] == [100, 100]
    moments = [moment for video in breakdown.by_video(predictions) for moment in video.moments]
    assert [(m.step, m.planned) for m in moments if m.planned != [m.step]] == [(soil, [stir])] * 3


def test_a_tasks_order_on_a_worked_example():
    order = task_order([[7, 5, 9], [7, 5, 9], [7, 9, 5], [7, 5, 9]])
    assert order.rows == [START, 7, 5, 9, END]
    assert {(arc.source, arc.target): arc.share for arc in order.arcs} == {
        (0, 1): 1,
        **dict.fromkeys([(1, 2), (2, 3), (3, 4)], 0.75),
        **dict.fromkeys([(1, 3), (3, 2), (2, 4)], 0.25),
    }
    assert len(task_order([[7, 5, 9]] * 9 + [[7, 9, 5]]).arcs) == 4
    scattered = task_order([[0, step] for step in range(1, 10)])
    assert sum(arc.source == 1 for arc in scattered.arcs) == 1


def test_calibration_on_a_worked_example():
    found = calibration(np.array([0.12, 0.18, 0.9, 1.0]), np.array([False, True, False, True]))
    assert (found.confidence, found.surest_quarter_sr) == (pytest.approx(55), 100)
    assert [(b.low, b.windows, round(b.confidence), b.sr) for b in found.bins] == [
        (10, 2, 15, 50),
        (90, 2, 95, 50),
    ]
