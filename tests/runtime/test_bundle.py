import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtid_runtime import Planner
from mtid_runtime.bundle import read_manifest
from mtid_runtime.errors import BundleError
from tests.factories import copy_of, flip_byte


@pytest.fixture
def root(bundle, tmp_path):
    return copy_of(bundle.root, tmp_path)


@pytest.mark.parametrize(
    "name", ["manifest.json", "selftest.npz", "denoise.fp32.onnx", "classifier.fp16.onnx"]
)
@pytest.mark.parametrize("damage", [flip_byte, lambda path: os.truncate(path, 200), os.unlink])
def test_a_damaged_file_is_refused_by_name(root, name, damage):
    damage(root / name)
    with pytest.raises(BundleError, match=name):
        Planner.load(root)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 3', '"format_version": 4', "version 4.*Upgrade"),
        ('"step 3"', '"step 9"', "altered"),
        ('"denoise.fp32.onnx"', '"../model.pt"', "outside the bundle"),
        ('"selftest.npz"', '"/selftest.npz"', "outside the bundle"),
    ],
)
def test_an_edited_manifest_is_refused(root, old, new, message):
    path = root / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(BundleError, match=message):
        Planner.load(root)


def test_a_link_out_of_the_bundle_is_not_followed(root, tmp_path):
    (root / "selftest.npz").rename(tmp_path / "elsewhere")
    (root / "selftest.npz").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(BundleError, match="outside the bundle"):
        Planner.load(root)


def test_an_oversized_or_bottomless_manifest_is_refused(root):
    os.truncate(root / "manifest.json", 64 * 2**20 + 1)
    with pytest.raises(BundleError, match="64 MiB"):
        Planner.load(root)
    (root / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(BundleError, match="not JSON"):
        Planner.load(root)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=4,
)


@given(st.data(), JSON, st.booleans())
def test_a_fuzzed_manifest_is_refused_or_unchanged(camera_bundle, tmp_path, data, value, delete):
    content = node = json.loads((camera_bundle.root / "manifest.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    node.pop(key) if delete else node.__setitem__(key, value)
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    try:
        assert read_manifest(tmp_path) == camera_bundle.manifest
    except BundleError as error:
        assert "manifest.json" in str(error)
