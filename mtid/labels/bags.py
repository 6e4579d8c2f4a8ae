"""Steps from a bag's topic of strings. Each names the step that begins; an empty one ends it."""

from itertools import groupby, pairwise
from pathlib import Path

from mtid.footage.bags import Bag
from mtid.footage.folder import find_footage
from mtid.labels.names import KnownVideos, clean_name
from mtid.labels.reader import Format, Labels, Options, Row, warn
from mtid_runtime.core.progress import log
from mtid_runtime.errors import InputError

_STRING = "std_msgs/msg/String"
_ECHO_SECONDS = 1.5  # a step cannot be done and begun again sooner than this

Said = list[tuple[float, str]]


def _find(source: Path) -> list[Path]:
    return [source] if find_footage(source).bags else []


def _read(files: list[Path], options: Options, videos: KnownVideos) -> Labels:
    found = find_footage(files[0])
    if clashing := found.clashes.keys() & (bags := found.bags):
        raise InputError(found.clashes[min(clashing)])
    said, problems = dict[str, Said](), []
    for name, bag in bags.items():
        try:
            said[name] = _strings(bag, options.topic)
        except InputError as error:
            problems.append(str(error))
    reasons = "".join(f"\n  {problem}" for problem in problems[:5])
    if not said:
        raise InputError(f"No bag in {files[0]} gave steps.{reasons}")
    if problems:
        warn(f"Bags left out: {len(problems)}.{reasons}")
    if is_state := _is_state(list(said.values())):
        log.info("%s repeats the step that is under way, so a repeat begins none.", options.topic)
    rows = []
    for name, strings in said.items():
        bag = bags[name]
        # One bag may be given, of a folder whose features have longer names.
        known = videos.name_in(bag.path.resolve().with_name(Path(name).name).as_posix())
        video = known if name not in videos and known in videos else name
        edges = [*_beginnings(strings, is_state), (bag.duration, "")]
        for (start, step), (end, _) in pairwise(edges):
            if step:
                place = f"{options.topic} at {start:.1f} s"
                rows.append(Row(bag.path, place, video, "", step, round(start, 4), round(end, 4)))
    return Labels(rows)


FORMAT = Format("ROS bags", "ROS bags", _read, ("topic",), find=_find)


def _strings(bag: Bag, wanted: str | None) -> Said:
    if wanted is None:  # a lone topic of strings is as likely to be /robot_description
        if not (topics := bag.topics(_STRING)):
            raise InputError(
                f"{bag} has no topic of strings, so it names no steps. Run `mtid features` on it, "
                "and fill in the steps.csv that this writes."
            )
        raise InputError(
            f"{bag} needs --topic, with the topic whose strings name the steps. Its topics of "
            f"strings: {', '.join(topics)}."
        )
    topic, strings = bag.topic_named(wanted, "strings", _STRING), []
    bag.warn_if_cut_off()
    for time, data in bag.messages(topic):
        try:
            strings.append((time, clean_name(bag.decode(topic, data).data)))
        except InputError as error:
            raise InputError(f"{bag}, {topic} at {time:.1f} s: {error}") from None
    return strings


def _is_state(bags: list[Said]) -> bool:
    """Whether most steps are published again and again, as from a timer."""
    runs = [len(list(run)) for said in bags for step, run in groupby(said, lambda s: s[1]) if step]
    return len(runs) > 1 and 2 * sum(length > 1 for length in runs) > len(runs)


def _beginnings(said: Said, is_state: bool) -> Said:
    return said[:1] + [
        (time, step)
        for (before, earlier), (time, step) in pairwise(said)
        if step != earlier or not (is_state or time - before < _ECHO_SECONDS)
    ]
