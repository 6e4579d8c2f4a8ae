"""A bundle is replaced by one from other weights only on request."""

from pathlib import Path

import pytest

from mtid.checkpoint import load_checkpoint, save_checkpoint
from mtid_runtime.bundle import Bundle
from tests.factories import copy_of, exported, random_model, snapshot

STORED = Path(__file__).parents[1] / "stored"
QUICK = ("--precision", "fp32", "--ddim-steps", 1)


def test_other_weights_need_force_and_the_same_ones_do_not(cli, tmp_path):
    root, path = exported(tmp_path, random_model("skip-plan")).root, tmp_path / "model.pt"
    same, before = load_checkpoint(path), snapshot(root)
    same.model.attach(None, ("0123456789abcdef",))
    save_checkpoint(random_model("skip-plan", seed=1), path)
    assert cli("mtid-export", "--ckpt", path, *QUICK).refused(root, "other weights", "--force")
    assert snapshot(root) == before

    save_checkpoint(same, tmp_path / "saved again.pt")
    assert not cli(
        "mtid-export", "--ckpt", tmp_path / "saved again.pt", "--out", root, *QUICK
    ).status
    assert not cli("mtid-export", "--ckpt", path, *QUICK, "--force").status
    assert Bundle.open(root).manifest.source.checkpoint == "model.pt"


@pytest.mark.parametrize(("own", "other"), [("format-1", "format-2"), ("format-2", "format-1")])
def test_an_older_bundle_knows_its_checkpoint(cli, tmp_path, own, other):
    flags = ("--out", copy_of(STORED / own / "model.bundle", tmp_path), *QUICK)
    assert cli("mtid-export", "--ckpt", STORED / other / "model.pt", *flags).refused("--force")
    assert not cli("mtid-export", "--ckpt", STORED / own / "model.pt", *flags).status
