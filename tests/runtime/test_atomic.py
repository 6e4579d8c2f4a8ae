import pytest

from mtid_runtime.core import atomic
from mtid_runtime.errors import OutputError


def publish_folder(path, name):
    with atomic.publish(path) as draft:
        draft.mkdir()
        (draft / name).touch()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    publish_folder(tmp_path / "out", "old")
    publish_folder(tmp_path / "out", "new")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "new"]


@pytest.mark.parametrize(
    ("raised", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, OutputError)]
)
def test_a_failure_leaves_only_what_was_there(tmp_path, raised, seen):
    atomic.write_bytes(tmp_path / "out", b"old")
    with pytest.raises(seen), atomic.publish(tmp_path / "out") as draft:
        draft.write_bytes(b"half")
        raise raised
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_abandoned_drafts_are_removed_and_live_ones_are_not(tmp_path):
    (tmp_path / ".out[1].dead.partial").mkdir()
    with atomic.publish(tmp_path / "out[1]") as draft:
        draft.write_bytes(b"slow")
        atomic.write_bytes(tmp_path / "out[1]", b"fast")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"slow"]
