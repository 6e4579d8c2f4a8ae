"""ELAN's `.eaf` files, one for each video, read by pympi."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mtid.labels.names import KnownVideos, clean_name, loose_name, without_suffix
from mtid.labels.reader import Format, Labels, Options, Row, warn, warn_of
from mtid.text_files import check_size
from mtid_runtime.core.extras import require
from mtid_runtime.errors import DataError, InputError


def _read(files: list[Path], options: Options, videos: KnownVideos) -> Labels:
    rows, unlabelled, all_tiers, file_of_video = [], [], set(), dict[str, Path]()
    for file in files:
        document = _parse(file)
        labelled = [tier for tier in document.tiers if any(_annotations(document, tier))]
        all_tiers.update(labelled)
        if options.tier is None and len(labelled) > 1:
            raise InputError(
                f"{file} has labels on several tiers: {', '.join(map(repr, labelled))}. "
                "Choose one with --tier."
            )
        wanted = [t for t in labelled if options.tier is None or t.strip() == options.tier.strip()]
        if not wanted:
            unlabelled.append(file)
            continue
        video, origin = _video(file, document, videos)
        if (other := file_of_video.setdefault(video, file)) != file:
            raise DataError(f"{other} and {file} both label the video {video!r}. Keep one.")
        for key, label in _annotations(document, wanted[0]):
            start, end = ((origin + ms) / 1000 for ms in _times(file, document, key, label))
            rows.append(Row(file, f"the label at {start:g} s", video, "", label, start, end))
    if not rows and all_tiers:
        raise InputError(
            f"No tier named {options.tier!r} has labels. Those that do are "
            f"{', '.join(map(repr, sorted(all_tiers)))}."
        )
    if options.tier is None and len(all_tiers) > 1:
        warn(
            "The files have their labels on different tiers, and all are read as steps: "
            f"{', '.join(map(repr, sorted(all_tiers)[:10]))}. To read only one, add --tier."
        )
    warn_of("Left out, for want of labels on the tier", unlabelled)
    return Labels(rows)


FORMAT = Format("ELAN files", "ELAN's .eaf", _read, ("tier",), (".eaf",))


def _parse(file: Path) -> Any:
    pympi = require("pympi")
    check_size(file, file.stat().st_size)
    try:
        document = pympi.Eaf(file, suppress_version_warning=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # pympi raises Exception itself, over the XML parser's error
        cause = f"no {error}" if isinstance(error, KeyError) else error.__context__ or error
        raise DataError(
            f"{file} cannot be read as an ELAN file ({cause}). Open it in ELAN and save it again."
        ) from None
    if (unit := document.header.get("TIME_UNITS", "milliseconds")) != "milliseconds":
        raise DataError(f"{file} has its times in {unit}, and only milliseconds are read.")
    return document


def _annotations(document: Any, tier: str) -> Iterator[tuple[str, str]]:
    """The id and text of each annotation that is not empty."""
    aligned, referring = document.tiers[tier][:2]
    for annotations, position in ((aligned, 2), (referring, 1)):
        for key, fields in annotations.items():
            if label := clean_name(fields[position]):
                yield key, label


def _times(file: Path, document: Any, key: str, label: str) -> tuple[int, int]:
    """Milliseconds. An annotation that refers to another has the times of that one.

    pympi's own look-up fails where the other is on a child tier.
    """
    start = end = None
    for _ in document.tiers:  # a chain is no longer than this, unless it is a loop
        aligned, referring = document.tiers.get(document.annotations.get(key), ({}, {}))[:2]
        if key in aligned:
            start, end = map(document.timeslots.get, aligned[key][:2])
        if key not in referring or referring[key][2]:  # the second part of a subdivision
            break
        key = referring[key][0]
    if start is None or end is None or not 0 <= start <= end:
        raise DataError(
            f"{file}: the label {label!r} has no times of its own, or ends before it starts. "
            "Align it in ELAN, or choose another --tier."
        )
    return start, end


def _video(file: Path, document: Any, videos: KnownVideos) -> tuple[str, int]:
    """The video's name, and the millisecond of it at which ELAN's timeline starts."""
    linked = {}
    for media in document.media_descriptors:
        if not media.get("MIME_TYPE", "").startswith("audio"):
            path = unquote(media.get("MEDIA_URL", "")).replace("\\", "/")
            if not (origin := media.get("TIME_ORIGIN", "0")).isdecimal():
                raise DataError(f"{file}: the offset of {path} is {origin!r}, not milliseconds.")
            linked[videos.name_in(without_suffix(clean_name(path)))] = int(origin)
    linked.pop("", None)
    own = videos.name_in(clean_name(without_suffix(file.with_suffix("").as_posix())))
    known = [name for name in (*linked, own) if name in videos]
    name = own if own in linked else next(iter(known or linked), own)
    if own in known and loose_name(own) != loose_name(name):
        warn(
            f"{file} is named like another video than the one that it links to. Its labels go to "
            f"the linked one, {name!r}."
        )
    return name, linked.get(name, next(iter(linked.values()), 0))
