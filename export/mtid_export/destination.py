"""Decide whether a bundle may replace what is at its path."""

import re
from pathlib import Path
from typing import get_args

from mtid_runtime.bundle import MANIFEST
from mtid_runtime.bundle.manifest import FORMAT, GraphName
from mtid_runtime.core.atomic import check_output, starts_with
from mtid_runtime.core.precisions import TABLE
from mtid_runtime.errors import OutputError

_GRAPH = rf"({'|'.join(get_args(GraphName))})\.({'|'.join(TABLE)})"
_OUR_FILES = re.compile(
    rf"manifest\.json|selftest\.npz|{_GRAPH}(\.cpu)?\.onnx(\.data)?"
    rf"|engines(/({_GRAPH}\.(json|\w+\.engine)|timing\.\w+\.cache|\..*\.partial(/.*)?))?"
)


def check_bundle_output(out: Path) -> None:
    """Allow a new path, an empty folder, or a bundle that holds only our files."""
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
