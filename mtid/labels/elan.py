"""ELAN's `.eaf` files, one for each recording, read by pympi."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mtid.labels.names import KnownVideos, clean_name, loose_name, without_suffix
from mtid.labels.reader import Format, Labels, Options, Row, warn, warn_of
from mtid.text_files import check_size
from mtid_runtime.core.extras import require
from mtid_runtime.errors import DataError, InputError

_AUDIO_SUFFIXES = (".wav", ".mp3", ".m4a", ".aac", ".flac", ".wma", ".aif", ".aiff")


def _read(files: list[Path], options: Options, videos: KnownVideos) -> Labels:
    rows, unlabelled, all_tiers, file_of_video = [], [], set(), dict[str, Path]()
    labels_on: dict[str, set[str]] = defaultdict(set)
    for file in files:
        document = _parse(file)
        labelled = [tier for tier in document.tiers if any(_annotations(document, tier))]
        all_tiers.update(labelled)
        if (tier := _tier(file, labelled, options.tier)) is None:
            unlabelled.append(file)
            continue
        cameras = _videos(file, document, videos)
        view_of = min(cameras) if len(cameras) > 1 else ""
        for video, origin in cameras.items():
            if (other := file_of_video.setdefault(video, file)) != file:
                raise DataError(f"{other} and {file} both label the video {video!r}. Keep one.")
            for key, label in _annotations(document, tier):
                start, end = ((origin + ms) / 1000 for ms in _times(file, document, key, label))
                place = f"the label at {start:g} s"
                rows.append(Row(file, place, video, "", label, start, end, view_of=view_of))
                labels_on[tier].add(label)
    if not rows and all_tiers:
        raise InputError(
            f"No tier named {options.tier!r} has labels. Those that do are "
            f"{', '.join(map(repr, sorted(all_tiers)))}."
        )
    if options.tier is None:
        _check_tiers_agree(labels_on)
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


def _tier(file: Path, labelled: list[str], chosen: str | None) -> str | None:
    """The file's tier of steps. `chosen` is a name, or several with commas between them."""
    if chosen is not None:
        names = [name.strip() for name in chosen.split(",")]
        exact = [tier for tier in labelled if tier.strip() == chosen.strip()]
        labelled = exact or [tier for tier in labelled if tier.strip() in names]
    if len(labelled) > 1:
        raise InputError(
            f"{file} has labels on several tiers: {', '.join(map(repr, labelled))}. "
            "Choose one with --tier."
        )
    return next(iter(labelled), None)


def _check_tiers_agree(labels_on: dict[str, set[str]]) -> None:
    """Tiers with different names are one tier if they share labels, as those of two people do."""
    tiers_with = Counter(label for labels in labels_on.values() for label in labels)
    for tier, labels in sorted(labels_on.items()) if len(labels_on) > 1 else ():
        if all(tiers_with[label] == 1 for label in labels):
            names = ",".join(sorted(labels_on)[:10])
            raise InputError(
                f"The files have their labels on different tiers, and {tier!r} shares none with "
                f"the others. Choose one with --tier, or read them all with --tier {names!r}."
            )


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


def _videos(file: Path, document: Any, videos: KnownVideos) -> dict[str, int]:
    """The videos that get the labels, each with the millisecond at which ELAN's timeline starts."""
    linked = _linked(file, document, videos)
    own = videos.name_in(clean_name(without_suffix(file.with_suffix("").as_posix())))
    chosen = {name: origin for name, origin in linked.items() if name in videos}
    if own in videos and not chosen:  # the video was renamed
        if len(set(linked.values())) > 1:
            raise DataError(
                f"{file} links {' and '.join(map(repr, linked))}, each with its own offset, and "
                f"only {own!r} has features. Name the features after the video that they are of."
            )
        return {own: next(iter(linked.values()), 0)}
    chosen = chosen or linked or {own: 0}
    if own in videos and loose_name(own) not in map(loose_name, chosen):
        warn(
            f"{file} is named like another video than the one that it links to. Its labels go to "
            f"the linked one, {next(iter(chosen))!r}."
        )
    return chosen


def _linked(file: Path, document: Any, videos: KnownVideos) -> dict[str, int]:
    """The offset of each linked video."""
    linked, paths = dict[str, int](), dict[str, str]()
    for media in document.media_descriptors:
        path = clean_name(unquote(media.get("MEDIA_URL", ""))).replace("\\", "/")
        if media.get("MIME_TYPE", "").startswith("audio") or path.lower().endswith(_AUDIO_SUFFIXES):
            continue
        if not (origin := media.get("TIME_ORIGIN", "0")).isdecimal():
            raise DataError(f"{file}: the offset of {path} is {origin!r}, not milliseconds.")
        if name := videos.name_in(without_suffix(path)):
            other = paths.setdefault(name, path)
            if linked.setdefault(name, int(origin)) != int(origin):
                raise DataError(
                    f"{file} links {other} and {path}, each with its own offset, and both would be "
                    f"the video {name!r}. Give --features with a subfolder for each camera."
                )
    return linked
