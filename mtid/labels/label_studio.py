"""Label Studio's JSON, with regions in frames (TimelineLabels) or seconds (Labels on Audio)."""

import base64
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree

from mtid.labels.names import KnownVideos, clean_name, without_suffix
from mtid.labels.reader import Format, Labels, Options, Row, warn_of
from mtid.labels.spellings import name_key
from mtid.text_files import read_json, read_text
from mtid_runtime.core.progress import log
from mtid_runtime.errors import DataError, InputError

_DEFAULT_RATE = 24.0  # of a Video tag without frameRate
_RATE_KEY = re.compile(
    r"(video|clip)?[ _-]?(fps|frame[ _-]?rate|frames[ _-]?per[ _-]?second)", re.I
)
_UPLOAD = re.compile(r"upload/\d+/[0-9a-f]{8}-([^/]+)$")
_WRONG_SHAPE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, SyntaxError)


@dataclass(frozen=True)
class _Annotation:
    """One person's labels for one video. `regions` holds each region's value, by its tag's name."""

    file: Path
    task: str
    data: dict[str, Any]
    config: str | None
    annotator: set[str]
    is_ground_truth: bool
    regions: dict[str, list[dict[str, Any]]]


def _read(files: list[Path], options: Options, known: KnownVideos) -> Labels:
    by_video: dict[str, list[_Annotation]] = {}
    waiting: dict[tuple[Path, str], None] = {}  # the tasks that have given no steps
    rows, rates, file = list[Row](), set(), files[0]
    config = options.label_config and _read_config(options.label_config)
    as_uploaded = _uploaded_names(known)
    try:
        for file in files:
            for found in _annotations(file):
                waiting[file, found.task] = None
                if found.regions and options.annotator in (None, *found.annotator):
                    by_video.setdefault(_video(found, known, as_uploaded), []).append(found)
        tier = _tier(file, by_video, options)
        chosen = {}
        for video, rivals in by_video.items():
            if rivals := [rival for rival in rivals if tier in rival.regions]:
                chosen[video] = _choose(video, rivals)
                for rival in rivals:
                    waiting.pop((rival.file, rival.task), None)
        varies = len({_rate_in_data(annotation) for annotation in chosen.values()} - {None}) > 1
        for video, annotation in chosen.items():
            file, regions = annotation.file, annotation.regions[tier]
            if all("ranges" not in region for region in regions):
                rows += _rows_in_seconds(annotation, video, regions, options.ignore)
                continue
            rates.add(rate := _frame_rate(annotation, config or None, options.fps, varies))
            rows += _rows_in_frames(annotation, video, regions, options.ignore, rate)
    except InputError:
        raise
    except _WRONG_SHAPE as error:
        cause = f"no key {error}" if isinstance(error, KeyError) else error
        raise DataError(
            f"{file} is not laid out as Label Studio's JSON ({cause}). Export the project as JSON."
        ) from None
    warn_of("Left out, for want of submitted labels", [f"{t} of {path}" for path, t in waiting])
    if used := ", ".join(f"{rate:g}" for rate in sorted(rates)):
        overruled = options.fps is not None and rates != {options.fps}
        reason = ", which the source gives in place of --fps" if overruled else ""
        log.info("The labels count %s frames a second%s.", used, reason)
    return Labels(rows)


FORMAT = Format(
    "Label Studio's JSON",
    "Label Studio's .json",
    _read,
    ("tier", "annotator", "label_config"),
    (".json",),
    own_rate=True,
)


def _annotations(file: Path) -> Iterator[_Annotation]:
    content = read_json(file)
    for entry in content if isinstance(content, list) else [content]:
        if "annotation" in entry and "task" in entry:  # a webhook's payload
            task, annotations = entry["task"], [entry["annotation"]]
        elif "result" in entry:  # one annotation, as target storage holds it
            if not isinstance(entry["task"], dict):
                raise ValueError("an annotation without its task, which names the video")
            task, annotations = entry["task"], [entry]
        elif "data" in entry:
            task, annotations = entry, entry.get("annotations", entry.get("completions", []))
        else:  # JSON-MIN has the data, and each tag's regions, side by side
            regions = [
                {"from_name": tag, "value": value}
                for tag, values in entry.items()
                for value in (values if isinstance(values, list) else ())
                if isinstance(value, dict)
            ]
            task = {"id": entry.get("id", "?"), "data": entry}
            annotations = [{"result": regions, "completed_by": entry.get("annotator")}]
        project = entry.get("project")
        config = project.get("label_config") if isinstance(project, dict) else None
        for annotation in annotations or [{"result": []}]:
            tags: dict[str, list[dict[str, Any]]] = {}
            for region in () if annotation.get("was_cancelled") else annotation["result"]:
                if _is_step(region.get("value", {})):
                    tags.setdefault(region.get("from_name", ""), []).append(region["value"])
            who = annotation.get("completed_by")
            names = [who.get("id"), who.get("email")] if isinstance(who, dict) else [who]
            yield _Annotation(
                file,
                f"task {task.get('id', '?')}",
                task["data"],
                config,
                {str(name) for name in names if name is not None},
                bool(annotation.get("ground_truth")),
                tags,
            )


def _is_step(value: dict[str, Any]) -> bool:
    """A stretch of a video or of its sound. Labels on a text count its characters."""
    is_timed = {"start", "end"} <= value.keys() and not {"text", "startOffset"} & value.keys()
    return bool(value.get("timelinelabels") or (is_timed and value.get("labels")))


def _video(annotation: _Annotation, known: KnownVideos, as_uploaded: dict[str, str]) -> str:
    """The name in the video's address, as it was before any upload."""
    data = annotation.data
    paths = {key: _path(value) for key, value in data.items() if isinstance(value, str)}
    videos = [path for path in paths.values() if without_suffix(path) != path]
    if "video" not in paths and len(set(videos)) != 1:
        raise DataError(
            f"{annotation.file}, {annotation.task}: expected one video in its data, or one named "
            f"video, and found {len(videos)}."
        )
    path = without_suffix(paths.get("video") or next(iter(videos), ""))
    name = known.name_in(path)
    if name in known or not (upload := _UPLOAD.search(path)):
        return name
    return upload[1] if upload[1] in known else as_uploaded.get(upload[1], upload[1])


def _path(address: str) -> str:
    """The file that an address means. Those of local and cloud storage carry it in their query."""
    parts = urlsplit(address.replace("\\", "/").replace("#", "%23"))
    query = dict(parse_qsl(parts.query.replace("+", "%2B")))
    if stored := query.get("fileuri"):
        return clean_name(stored if "://" in stored else base64.urlsafe_b64decode(stored).decode())
    return clean_name(query.get("d") or query.get("filepath") or unquote(parts.path))


def _uploaded_names(known: KnownVideos) -> dict[str, str]:
    """Videos by the name that an upload leaves them: underscores for spaces, no punctuation."""
    alike = defaultdict(list)
    for video in known.names:
        alike[re.sub(r"[^-\w.]", "", video.rpartition("/")[2].replace(" ", "_"))].append(video)
    return {name: videos[0] for name, videos in alike.items() if len(videos) == 1}


def _tier(file: Path, by_video: dict[str, list[_Annotation]], options: Options) -> str:
    tags = sorted({tag for rivals in by_video.values() for a in rivals for tag in a.regions})
    if not tags:
        whose = "" if options.annotator is None else f" by annotator {options.annotator}"
        raise DataError(
            f"{file} has no timeline labels{whose}. Only the submitted regions of a TimelineLabels "
            "tag, or of Labels on an Audio tag, are read: not predictions, drafts or other tags."
        )
    if options.tier not in tags and (options.tier is not None or len(tags) > 1):
        raise InputError(
            f"{file} has labels under {', '.join(map(repr, tags))}. Choose one with --tier."
        )
    return options.tier or tags[0]


def _choose(video: str, rivals: list[_Annotation]) -> _Annotation:
    rivals = [rival for rival in rivals if rival.is_ground_truth] or rivals
    if any(rival.regions != rivals[0].regions for rival in rivals):
        who = "; ".join(f"{r.task} by {'/'.join(sorted(r.annotator)) or '?'}" for r in rivals[:5])
        raise InputError(
            f"{rivals[0].file}: the video {video!r} has {len(rivals)} annotations that differ "
            f"({who}). Choose with --annotator, mark one as ground truth, or remove the others. "
            "If they are of videos in different folders, add --features."
        )
    return rivals[0]


def _read_config(path: Path) -> str:
    text = read_text(path)
    with suppress(SyntaxError):
        if _video_tag(text) is not None:
            return text
    raise InputError(
        f"--label-config {path} is not XML with a Video tag. Copy the code of the project's "
        "labeling interface into it."
    )


def _video_tag(config: str) -> dict[str, str] | None:
    """Its attributes, by their names in lower case."""
    for tag in ElementTree.fromstring(config.strip()).iter():
        if tag.tag.lower() == "video":
            return {key.lower(): value for key, value in tag.items()}
    return None


def _frame_rate(
    annotation: _Annotation, config: str | None, given: float | None, varies: bool
) -> float:
    """The rate of the project's Video tag, which an export leaves out.

    A rate in the task's data is the tag's if it says `$fps`, and a mere note if not. Where the
    rate `varies` among the tasks, it is taken for the tag's.
    """
    config = config or annotation.config
    if config and (player := _video_tag(config)) is not None:
        value: Any = player.get("framerate", "")
        if value.startswith("$"):
            keys, value = value[1:].split("."), annotation.data
            for key in keys:
                value = value.get(key) if isinstance(value, dict) else None
        return _as_rate(value) or _DEFAULT_RATE
    own = _rate_in_data(annotation)
    if own and given and not varies and not math.isclose(own, given, rel_tol=0.002):
        raise InputError(
            f"{annotation.file}, {annotation.task}: its data gives {own:g} frames a second, and "
            f"--fps {given:g}. Leave --fps out if the project's Video tag takes its frameRate from "
            "the data. Otherwise give the project's labeling config with --label-config."
        )
    if (rate := own or given) is None:
        raise InputError(
            f"{annotation.file}, {annotation.task} labels frames, and does not hold the project's "
            "frame rate. Add --label-config, or --fps with the frameRate of its Video tag. That is "
            "24 where the tag has none, whatever the video's own rate."
        )
    return rate


def _rate_in_data(annotation: _Annotation) -> float | None:
    groups = [annotation.data, *(v for v in annotation.data.values() if isinstance(v, dict))]
    values = [value for group in groups for key, value in group.items() if _RATE_KEY.fullmatch(key)]
    rates = {rate for value in values if (rate := _as_rate(value))}
    return rates.pop() if len(rates) == 1 else None


def _as_rate(value: object) -> float | None:
    """As the Video tag reads it: below one it is a frame's duration, and text is no rate."""
    with suppress(ValueError):
        if 0 < (rate := float(str(value))) < math.inf:
            return max(rate, 1 / rate)
    return None


def _rows_in_frames(
    annotation: _Annotation,
    video: str,
    regions: list[dict[str, Any]],
    ignore: tuple[str, ...],
    rate: float,
) -> Iterator[Row]:
    for region in regions:
        for span in region["ranges"]:
            first, last = float(span["start"]), float(span["end"])
            place = f"{annotation.task}, frame {first:g}"
            if not 1 <= first <= last < math.inf:
                raise DataError(
                    f"{annotation.file}, {place}: the range ends at frame {last:g}. Frames count "
                    "from 1, and a range cannot end before it starts."
                )
            times = round((first - 1) / rate, 9), round(last / rate, 9)
            for step in _steps(region["timelinelabels"], ignore, f"{annotation.file}, {place}"):
                yield Row(annotation.file, place, video, "", step, *times)


def _rows_in_seconds(
    annotation: _Annotation, video: str, regions: list[dict[str, Any]], ignore: tuple[str, ...]
) -> Iterator[Row]:
    for region in regions:
        start, end = round(float(region["start"]), 9), round(float(region["end"]), 9)
        place = f"{annotation.task}, second {start:g}"
        if not 0 <= start <= end < math.inf:
            raise DataError(
                f"{annotation.file}, {place}: the region ends at {end:g} s. It cannot start before "
                "zero, or end before it starts."
            )
        for step in _steps(region["labels"], ignore, f"{annotation.file}, {place}"):
            yield Row(annotation.file, place, video, "", step, start, end)


def _steps(labels: object, ignore: tuple[str, ...], where: str) -> list[str]:
    """A region's labels, of which at most one is left once `ignore` is applied."""
    names = [clean_name(label) for label in labels] if isinstance(labels, list) else [""]
    dropped = {name_key(name) for name in ignore} if names[1:] else set()
    if not all(names) or sum(name_key(name) not in dropped for name in names) > 1:
        raise DataError(
            f"{where}: expected one label, not {labels!r}. Give each step its own region, or drop "
            "those that are not steps with --ignore."
        )
    return names
