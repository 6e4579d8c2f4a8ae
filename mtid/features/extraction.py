"""Write the features of videos, LeRobot episodes and bags into a dataset's folder."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mtid.data.catalog import Skipped
from mtid.data.recordings import Description, read_description, steps_files
from mtid.features.encoders import DEFAULT_ENCODER, Encoder, load_encoder
from mtid.features.source import Source, VideoFile
from mtid.features.sources import find_sources, none_readable
from mtid.features.stamps import Stamp, read_stamp, write_stamped
from mtid.labels.steps_csv import template
from mtid_runtime.core.arrays import Floats
from mtid_runtime.core.atomic import check_output, write_bytes
from mtid_runtime.core.progress import log, progress
from mtid_runtime.errors import InputError, MtidWarning, OutputError
from mtid_runtime.vision.videos import READER_VERSION


@dataclass(frozen=True)
class Extraction:
    encoder: str
    width: int
    extracted: list[str] = field(default_factory=list)
    reused: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


def extract_features(
    videos: str | Path,
    out: str | Path,
    encoder: str | None = None,
    *,
    camera: str | None = None,
    topic: str | None = None,
    fps: float | None = None,
) -> Extraction:
    """Write the recordings format to `out`. Run again, it does only what is out of date.

    That is new or changed videos, and those whose rows an older reader may have misread.
    `encoder` defaults to the one that `out` already uses, else to DINOv2-small. `camera`, `topic`
    and `fps` are as for `find_sources`.
    """
    videos, out = Path(videos), Path(out)
    ours = [out / name for name in ("features", "dataset.json", "steps.csv")]
    sources = find_sources(videos, camera=camera, topic=topic, fps=fps, without=ours)
    check_output(out, _may_extend, "a folder of features")
    stamps = _stamps(out)
    _check_collections(sources.named, stamps, out)
    model = _encoder_of(out, encoder)

    report = Extraction(model.spec.source, model.spec.width, skipped=sources.skipped)
    older = {name for name, stamp in stamps.items() if stamp.reader < READER_VERSION}
    if again := older & sources.named.keys():
        log.info("Extracting again what an older reader may have misread: %d videos.", len(again))
    try:
        with progress("Extracting features", len(sources.named)) as advance:
            for name, source in sources.named.items():
                advance(0, note=name)
                target = out / "features" / f"{name}.npy"
                try:
                    stamp = _extract(source, target, stamps.get(name), model, fps)
                except InputError as error:
                    reason = str(error)
                    if name in stamps and stamps[name].camera == source.camera:
                        reason += f" Its earlier features stay in use until you delete {target}."
                    report.skipped.append(Skipped(name, reason))
                else:
                    (report.reused if stamp is stamps.get(name) else report.extracted).append(name)
                    stamps[name] = stamp
                advance()
    finally:
        if report.extracted:
            _set_aside_other_cameras(sources.named, stamps, out)
        _record_aspects(out, stamps)
    if not report.extracted and not report.reused:
        failed = sorted(report.skipped, key=lambda entry: entry.video not in sources.named)
        raise none_readable(videos, failed)
    if left := sorted(older - sources.named.keys()):
        warnings.warn(
            f"An older reader may have misread {len(left)} videos in {out}, such as {left[0]}, "
            f"which are not in {videos}. Run `mtid features` on their folder too.",
            MtidWarning,
            stacklevel=2,
        )
    if not steps_files(out):
        write_bytes(out / "steps.csv", template(sorted(report.extracted + report.reused)))
    return report


def video_features(path: Path, encoder: Encoder) -> Floats:
    """A row for each second of a video file, (seconds, width)."""
    return VideoFile(path).features(encoder.spec.preprocessing, encoder.encode)


def _encoder_of(out: Path, asked: str | None) -> Encoder:
    """The encoder, which `out` names from now on."""
    recorded = read_description(out).encoder
    if asked is None and recorded is not None:
        model = load_encoder(recorded.source, recorded.revision)
    else:
        model = load_encoder(asked or DEFAULT_ENCODER)
    if recorded is None:
        _write_description(out, Description(1, model.spec))
    elif not recorded.same_features(model.spec):
        raise OutputError(
            f"{out} holds features from another encoder or preprocessing ({recorded.source}), so "
            "it was left alone. Choose another --out."
        )
    return model


def _extract(
    source: Source, target: Path, old: Stamp | None, encoder: Encoder, fps: float | None
) -> Stamp:
    """Write `target` and give its stamp, or give `old` if that is up to date."""
    new = Stamp.of(source)
    if old and old.same_frames(new) and (None in (fps, old.assumed_fps) or fps == old.assumed_fps):
        return old
    features = source.features(encoder.spec.preprocessing, encoder.encode)
    aspects = tuple(sorted(source.aspects))
    new = dataclasses.replace(new, aspects=aspects, assumed_fps=source.assumed_fps)
    write_stamped(target, features, new)
    return new


def _stamps(out: Path) -> dict[str, Stamp]:
    folder = out / "features"
    return {
        file.relative_to(folder).with_suffix("").as_posix(): stamp
        for file in folder.rglob("*.npy")
        if file.parent.suffix != ".partial" and (stamp := read_stamp(file))
    }


def _check_collections(sources: Mapping[str, Source], stamps: dict[str, Stamp], out: Path) -> None:
    """Every dataset has an episode 0, and one's rows must not end up under another's steps."""
    for name, source in sources.items():
        if (old := stamps.get(name)) and old.collection not in ("", source.collection):
            with suppress(InputError):  # it is listed as skipped later
                if Stamp.of(source).size != old.size:  # else it has only moved
                    raise OutputError(
                        f"{out} holds {name} of another dataset, {old.collection}, so it was left "
                        "alone. Choose another --out. To join datasets, put them into one folder "
                        "and give that."
                    )


def _set_aside_other_cameras(
    sources: Mapping[str, Source], stamps: dict[str, Stamp], out: Path
) -> None:
    """After a change of camera, the rows that could not follow must not be trained on."""
    left = [n for n, s in sources.items() if n in stamps and stamps[n].camera != s.camera]
    for name in left:
        (out / f"features/{name}.npy").replace(out / f"features/{name}.npy.previous")
    if left:
        log.info("Rows of the earlier camera are now named .npy.previous: %d videos.", len(left))


def _record_aspects(out: Path, stamps: Mapping[str, Stamp]) -> None:
    """They are copied from the stamps, so the next run makes up for one that was killed."""
    description = read_description(out)
    known = {name: stamp.aspects for name, stamp in stamps.items() if stamp.aspects}
    if (aspects := {**description.aspects, **known}) != description.aspects:
        _write_description(out, dataclasses.replace(description, aspects=aspects))


def _write_description(out: Path, description: Description) -> None:
    plain = dataclasses.asdict(description)
    write_bytes(out / "dataset.json", json.dumps(plain, indent=1).encode())


def _may_extend(out: Path) -> bool:
    """Whether nothing in `out` would be overwritten, or mixed with other features."""
    if not out.is_dir():
        return False
    if (out / "dataset.json").exists():
        return read_description(out).encoder is not None
    return not any(out.glob("features/*"))
