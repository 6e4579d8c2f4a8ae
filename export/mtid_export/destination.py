"""Decide whether a bundle may replace what is at its path."""

import hashlib
import json
import re
from pathlib import Path
from typing import get_args

from mtid.models.base import PlannerModel
from mtid_runtime.bundle import MANIFEST
from mtid_runtime.bundle.manifest import FORMAT, GraphName, Source
from mtid_runtime.core.atomic import check_output, starts_with
from mtid_runtime.core.precisions import TABLE
from mtid_runtime.errors import OutputError

_GRAPH = rf"({'|'.join(get_args(GraphName))})\.({'|'.join(TABLE)})"
_OUR_FILES = re.compile(
    rf"manifest\.json|(selftest|follower)\.npz|{_GRAPH}(\.cpu)?\.onnx(\.data)?"
    rf"|engines(/({_GRAPH}\.(json|\w+\.engine)|timing\.\w+\.cache|\..*\.partial(/.*)?))?"
)


def weights_sha256(model: PlannerModel) -> str:
    """The same for a checkpoint that was only saved again."""
    digest = hashlib.sha256()
    for network in filter(None, (model, model.guide)):
        for name, tensor in sorted(network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def check_bundle_output(out: Path, source: Source, force: bool) -> None:
    """Allow a new path, an empty folder, or a bundle that holds only our files.

    Without `force`, that bundle must be from the weights of `source`.
    """
    has_manifest = starts_with(FORMAT.encode(), within=64)

    def is_ours(path: Path) -> bool:
        return path.is_dir() and (has_manifest(path / MANIFEST) or not any(path.iterdir()))

    check_output(out, is_ours, "a bundle")
    for path in out.rglob("*"):
        if not _OUR_FILES.fullmatch(path.relative_to(out).as_posix()):
            raise OutputError(
                f"{path} was not written by MTID and would be lost, so {out} was left alone. "
                "Move it out of the bundle, or choose another path."
            )
    if not force and (other := _other_source(out, source)):
        raise OutputError(
            f"{out} was exported from other weights ({other}, as it was then), so it was left "
            "alone. Choose another --out, or replace it with --force."
        )


def _other_source(out: Path, source: Source) -> str | None:
    """Only `source` is read, so that a bundle of any format can answer."""
    try:
        stored = json.loads((out / MANIFEST).read_bytes())["source"]
        same = any(stored.get(key) == vars(source)[key] for key in ("sha256", "weights_sha256"))
        return None if same else str(stored["checkpoint"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None  # there is no bundle, or none that anything could load
