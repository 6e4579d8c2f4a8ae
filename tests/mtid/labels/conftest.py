import csv
import shutil

import pytest


@pytest.fixture
def convert(cli, tmp_path):
    """Convert to tmp_path/out. A refusal must leave nothing there."""

    def call(*arguments):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        result = cli("mtid", "convert", *arguments, "--out", tmp_path / "out")
        assert (tmp_path / "out").exists() == (result.status == 0)
        if result.status == 0:
            rows = csv.reader((tmp_path / "out/steps.csv").read_text("utf-8-sig").splitlines())
            result.steps = [(r[0], r[2], float(r[3]), float(r[4])) for r in list(rows)[1:]]
        return result

    return call
