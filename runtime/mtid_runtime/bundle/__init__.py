"""Open a bundle, refusing one that is damaged, and write its manifest."""

import dataclasses
import hashlib
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mtid_runtime.bundle.follower import StoredFollower, restore_follower
from mtid_runtime.bundle.manifest import FORMAT, FORMAT_VERSION, GraphName, Manifest
from mtid_runtime.bundle.migrations import migrate_manifest
from mtid_runtime.core.arrays import NPY_ERRORS
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.limits import MAX_MANIFEST_BYTES
from mtid_runtime.core.precisions import Precision
from mtid_runtime.core.records import from_plain
from mtid_runtime.errors import BundleError, InputError

MANIFEST = "manifest.json"
SELFTEST = "selftest.npz"
FOLLOWER = "follower.npz"
ENGINES = "engines"

_FIX = "Copy the bundle again, or export it again with mtid-export."


@dataclass(frozen=True)
class Bundle:
    root: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path) -> "Bundle":
        """Read the manifest and check every file that it lists against its checksum."""
        bundle = cls(Path(path), read_manifest(Path(path)))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(bundle._check_file, bundle.manifest.files))
        return bundle

    def graph_path(self, graph: GraphName, precision: Precision) -> Path:
        return self.root / self.manifest.graphs[graph].files[precision].path

    def graph_paths(self, precision: Precision) -> dict[GraphName, Path]:
        return {graph: self.graph_path(graph, precision) for graph in self.manifest.graphs}

    def graph_checksum(self, graph: GraphName, precision: Precision) -> str:
        """Of the `.onnx` file, and of the weights beside it if it is too large to hold them."""
        path, files = self.manifest.graphs[graph].files[precision].path, self.manifest.files
        return "+".join(files[name].sha256 for name in (path, f"{path}.data") if name in files)

    def choose_precision(self, asked: str | None, preferred: tuple[Precision, ...]) -> Precision:
        """The precision asked for, else the first preferred one that the bundle has."""
        held = self.manifest.precisions
        for precision in preferred:
            if precision in held and asked in (None, precision):
                return precision
        if asked is not None and asked not in preferred:
            raise InputError(f"This back end runs {' or '.join(preferred)}, not {asked!r}.")
        raise InputError(
            f"{self.root} has no {asked or preferred[0]} graphs, only {', '.join(held)}. "
            f"Export it again with --precision {asked or preferred[0]}."
        )

    def read_follower(self) -> StoredFollower | None:
        manifest, path = self.manifest, self.root / FOLLOWER
        if manifest.follower is None or manifest.guide is None:
            return None
        try:
            with np.load(path) as arrays:
                return restore_follower(
                    manifest.follower, arrays, manifest.guide, manifest.observation_dim
                )
        except (OSError, zipfile.BadZipFile, *NPY_ERRORS) as error:
            raise BundleError(f"{path}: {error}. {_FIX}") from None

    def _check_file(self, name: str) -> None:
        path, stored = self.root / name, self.manifest.files[name]
        if path.is_symlink() and not path.resolve().is_relative_to(self.root.resolve()):
            raise BundleError(f"{path} is a link that leads outside the bundle. {_FIX}")
        try:
            if not path.is_file():
                raise BundleError(f"{path} is missing. {_FIX}")
            if path.stat().st_size != stored.bytes or sha256_of(path) != stored.sha256:
                raise BundleError(f"{path} is truncated or altered: its checksum is wrong. {_FIX}")
        except OSError as error:
            raise BundleError(f"Cannot read {path}: {error.strerror}.") from None


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    plain = _read_json(root, path)
    if not isinstance(plain, dict) or plain.get("format") != FORMAT:
        raise BundleError(f"{path} is not the manifest of an MTID bundle. {_FIX}")
    if (version := plain.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise BundleError(
            f"{path} has format version {version!r}, and this release reads versions "
            f"up to {FORMAT_VERSION}. Upgrade MTID to open a newer one."
        )
    stored_checksum = plain.pop("checksum", None)
    fields = {key: value for key, value in plain.items() if not key.startswith("format")}
    try:
        manifest = from_plain(Manifest, migrate_manifest(fields, plain["format_version"]))
        _check_complete(manifest)
    except ValueError as error:
        raise BundleError(f"{path}: {str(error).rstrip('.')}. {_FIX}") from None
    if stored_checksum != _checksum(plain):
        raise BundleError(f"{path} was altered: its checksum is wrong. {_FIX}")
    return manifest


def write_manifest(root: Path, manifest: Manifest) -> None:
    plain = {"format": FORMAT, "format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    text = json.dumps({**plain, "checksum": _checksum(plain)}, indent=1, allow_nan=False)
    (root / MANIFEST).write_text(text + "\n", encoding="ascii")


def _read_json(root: Path, path: Path) -> Any:
    try:
        if not path.is_file():
            what = f"it has no {MANIFEST}" if root.is_dir() else "it is not a folder"
            raise BundleError(f"{root} is not a bundle: {what}. Make one with mtid-export.")
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise BundleError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB. {_FIX}")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BundleError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is truncated or not JSON ({error}). {_FIX}") from None


def _check_complete(manifest: Manifest) -> None:
    needed = {SELFTEST, FOLLOWER} if manifest.follower else {SELFTEST}
    for name, graph in manifest.graphs.items():
        if not graph.files or not set(graph.files) == set(manifest.verification):
            raise ValueError(f"graphs.{name} must have a file for each verified precision")
        needed |= {path for file in graph.files.values() for path in file.paths}
    if unlisted := needed - set(manifest.files):
        raise ValueError(f"files has no checksum for {', '.join(sorted(unlisted))}")


def _checksum(plain: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
