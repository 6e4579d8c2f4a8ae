import pytest

from mtid.checkpoint import load_model
from mtid.config import DataConfig
from mtid.data.dataset import load_dataset
from mtid.data.windows import observe
from mtid.guide.examples import boundary_rows
from mtid.training.trainer import train
from mtid_bench.synthetic import write_recordings
from mtid_export.export import export_bundle
from mtid_runtime import Planner
from mtid_runtime.bundle import Bundle


class Take:
    """A held-out video: `starts[i]` is seen before step i, and `goals[i]` at its end."""

    def __init__(self, video, dataset):
        self.task = dataset.catalog.tasks[video.task]
        self.steps = [dataset.catalog.steps[step.id] for step in video.steps]
        rows = boundary_rows(video, dataset.window)
        self.starts, self.goals = (observe(video.features, part) for part in rows)


@pytest.fixture(scope="session")
def kitchen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kitchen") / "recordings"
    write_recordings(folder, videos_per_task=10, width=32)
    return load_dataset(folder, 3, DataConfig("pdpp"))  # so that a view tells the next step


@pytest.fixture(scope="session")
def guide_file(kitchen, made_once):
    """With its bundle beside it."""

    def fill(folder):
        settings = {"data.window": kitchen.window}
        train(kitchen.catalog.root, 3, folder / "guide.pt", model="guide", settings=settings)
        export_bundle(folder / "guide.pt")

    return made_once("kitchen guide", fill) / "guide.pt"


@pytest.fixture(scope="session")
def guide(guide_file):
    return load_model(guide_file).guide


@pytest.fixture(scope="session")
def guide_bundle(guide_file):
    return Bundle.open(guide_file.with_suffix(".bundle"))


@pytest.fixture(scope="session")
def router(guide_bundle):
    """A planner of that guide alone."""
    with Planner.load(guide_bundle.root, "onnxruntime") as planner:
        yield planner


@pytest.fixture(scope="session")
def takes(kitchen):
    return [Take(video, kitchen) for video in kitchen.read_videos("test")]


@pytest.fixture(scope="session")
def tea(takes):
    """Fill kettle, boil water and fetch cup in some order, add tea bag, pour water, stir."""
    return next(take for take in takes if take.task == "Make tea")
