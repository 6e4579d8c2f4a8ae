"""When two names of a step, a task or a video are the same name."""

import re
import unicodedata
from pathlib import PurePosixPath

from mtid_runtime.vision.media import VIDEO_SUFFIXES

ARRAY_SUFFIXES = (".npy", ".npz")
FORMULA_STARTS = ("=", "+", "-", "@")
# Control characters, direction overrides, and surrogates from undecodable file names.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_DEEPEST_NAME = 20


class KnownVideos:
    """The videos that have features. They tell a reader which one a path means."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._loose: set[str] = set()

    def add(self, video: str) -> None:
        self.names.add(video)
        self._loose.add(loose_name(video))

    def __contains__(self, video: str) -> bool:
        return loose_name(video) in self._loose

    def name_in(self, path: str) -> str:
        """The longest ending of a path that is known, else its last part."""
        parts = path.split("/")[-_DEEPEST_NAME:]
        endings = ("/".join(parts[first:]) for first in range(len(parts)))
        return next((ending for ending in endings if ending in self), parts[-1])


def clean_name(text: str) -> str:
    """One spelling for names that look the same: composed accents and single spaces."""
    name = " ".join(unicodedata.normalize("NFC", re.sub("[\ufeff\u200b]", "", text)).split())
    return name[1:] if name[:1] == "'" and name[1:].startswith(FORMULA_STARTS) else name


def visible(text: str) -> str:
    """A clean name, with a symbol for each character that a terminal or editor would act on."""
    return _INVISIBLE.sub(
        lambda found: chr(0x2400 + ord(found[0])) if found[0] < " " else "\ufffd", clean_name(text)
    )


def without_suffix(name: str) -> str:
    suffix = PurePosixPath(name).suffix
    is_known = suffix.lower() in VIDEO_SUFFIXES or suffix.lower() in ARRAY_SUFFIXES
    return name.removesuffix(suffix) if is_known else name


def loose_name(name: str) -> str:
    """What `clip`, `Clip` and `clip.mp4` have in common."""
    return without_suffix(visible(name).replace("\\", "/")).casefold()
