import os

import pytest
import torch

from mtid.checkpoint import load_checkpoint, save_checkpoint
from mtid_runtime.errors import CheckpointError
from tests.factories import flip_byte


@pytest.fixture
def path(checkpoint, tmp_path):
    save_checkpoint(checkpoint, tmp_path / "m.pt")
    return tmp_path / "m.pt"


def test_a_checkpoint_comes_back_whole_and_is_plain(checkpoint, path):
    loaded = load_checkpoint(path)
    assert (loaded.model.config, loaded.model.problem) == (
        checkpoint.model.config,
        checkpoint.model.problem,
    )
    torch.testing.assert_close(
        loaded.model.state_dict(), checkpoint.model.state_dict(), rtol=0, atol=0
    )
    assert torch.load(path, weights_only=True)["format_version"] == 3


@pytest.mark.parametrize("position", [0, 70, 5000, None, -200, -73, -68, -1])
def test_any_altered_byte_is_noticed(path, position):
    flip_byte(path, position)
    with pytest.raises(CheckpointError, match=r"m\.pt"):
        load_checkpoint(path)


def test_another_kind_of_file_is_not_called_damaged(tmp_path):
    (table := tmp_path / "tasks.csv").write_text("task,step,needs\n")
    with pytest.raises(CheckpointError, match=r"tasks\.csv is not a checkpoint"):
        load_checkpoint(table)


@pytest.mark.parametrize("length", [0, 100, -500, -71, -30, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=r"m\.pt is truncated"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "version 4.*Upgrade"),
        ({"format": 1}, "mtid import"),
        ({"weights": {}}, "altered"),
    ],
)
def test_other_contents_are_refused(path, change, message):
    torch.save(torch.load(path) | change, path)
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(path)


def test_code_in_a_checkpoint_is_not_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"weights": Payload()}, tmp_path / "m.pt")
    with pytest.raises(CheckpointError, match="Nothing was executed"):
        load_checkpoint(tmp_path / "m.pt")
    assert not (tmp_path / "executed").exists()
