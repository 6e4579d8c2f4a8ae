"""Recognise a dataset from its folder."""

import re
from pathlib import Path

from mtid.config import DataConfig
from mtid.data.benchmarks import coin, niv
from mtid.data.benchmarks.crosstask import read_crosstask
from mtid.data.catalog import Catalog
from mtid.data.recordings import read_recordings, steps_files
from mtid.footage.bags import bag_stem
from mtid.footage.lerobot import is_dataset
from mtid_runtime.errors import DataError
from mtid_runtime.vision.media import USUAL_VIDEO_SUFFIXES

DataSource = str | Path | Catalog

_LIKE_LABELS = re.compile(r"^steps?\b|^groundtruth$|\.([ct]sv|xls.?|ods|eaf|json)$", re.IGNORECASE)


def read_catalog(source: DataSource, config: DataConfig) -> Catalog:
    """Read the names and the list of videos. No feature file is opened."""
    if isinstance(source, Catalog):
        return source
    root = Path(source)

    def holds(*names: str) -> bool:
        return any((root / name).exists() for name in names)

    if holds("steps.csv"):
        return read_recordings(root)
    if holds("crosstask_release"):
        return read_crosstask(root, config)
    if holds(coin.TRAIN_LIST, coin.TEST_LIST, coin.ANNOTATIONS):
        return coin.read_coin(root)
    if holds(niv.TRAIN_LIST, niv.TEST_LIST) or niv.unlisted_videos(root):
        return niv.read_niv(root)
    if steps_files(root):
        return read_recordings(root)
    raise DataError(
        f"{root} {'holds no dataset' if root.is_dir() else 'is not a folder'}. Expected a folder "
        f"with steps.csv (recordings), crosstask_release/ (CrossTask), {coin.TRAIN_LIST} or "
        f"{coin.ANNOTATIONS} (COIN), or {niv.TRAIN_LIST} (NIV).{_near_miss(root)}"
    )


def _near_miss(root: Path) -> str:
    if root.is_file():
        return " Give its folder, or give a file of labels to `mtid convert`."
    if inner := next(root.glob("*/steps.csv"), None):
        return f" There is one in {inner.parent}."
    if is_dataset(root):
        return " This is a LeRobot dataset: give it to `mtid convert` and `mtid features` first."
    entries = sorted(root.glob("*"), key=lambda path: ("step" not in path.name.lower(), path))
    for path in entries:
        if _LIKE_LABELS.search(path.name) and path.name.lower() != "dataset.json":
            return (
                f" There is {path.name}: if it holds the labels, save them as steps.csv or give "
                "them to `mtid convert`."
            )
    for path in entries:
        if bag_stem(path) or path.suffix.lower() in USUAL_VIDEO_SUFFIXES:
            return f" There is {path.name}: `mtid features` makes a dataset of videos or bags."
    return ""
