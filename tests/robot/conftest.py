import pytest

from mtid.features.extraction import extract_features
from mtid.training.trainer import train
from mtid_export.export import export_bundle
from mtid_runtime import Planner
from mtid_runtime.bundle import Bundle
from tests.robot.blocks import ORDER
from tests.videos import render_procedure, write_rows


@pytest.fixture(scope="session")
def blocks_bundle(encoder, made_once):
    """A guide alone, with the small encoder, that has learnt the rendered videos."""

    def fill(folder):
        rows = render_procedure(folder / "videos", [ORDER], takes=5)
        extract_features(folder / "videos", folder / "data", str(encoder))
        write_rows(folder / "data/steps.csv", rows)
        train(
            folder / "data",
            3,
            folder / "blocks.pt",
            model="guide",
            settings={"data.window": "before"},
        )
        export_bundle(folder / "blocks.pt", precisions=("fp32",))

    return Bundle.open(made_once("blocks", fill) / "blocks.bundle")


@pytest.fixture(scope="session")
def planner(blocks_bundle):
    with Planner.load(blocks_bundle.root, "onnxruntime", threads=1) as loaded:
        yield loaded
