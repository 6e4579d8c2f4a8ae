"""When two names of a step, a task or a video are the same name."""

import re
import unicodedata
from pathlib import PurePosixPath

from mtid_runtime.vision.media import VIDEO_SUFFIXES

ARRAY_SUFFIXES = (".npy", ".npz")
# A formula can start wherever a spreadsheet may start a cell. Few take a space or a colon for a
# separator, so after those only `=` and calls count, and `move -x` is written as it is.
_SIGNS = r"=+\-@\uff1d\uff0b\uff0d\uff20"
_FORMULA_PLACES = (
    (r'(?:^|[,;|])[ "]*', rf"[{_SIGNS}]"),
    (r'[ :]"*', rf"=\S|[{_SIGNS}][^\s:]*[(|!]"),
)
_FORMULA = re.compile("|".join(f"{lead}(?={start})" for lead, start in _FORMULA_PLACES))
_DEFUSED = re.compile("|".join(f"{lead}'(?={start})" for lead, start in _FORMULA_PLACES))
# In every language, an error is # and capitals, then ! or ?. Only #N/A may lack the last mark.
_ERROR_SHAPE = re.compile(r"#[¡¿]?[^\W\d_][\w ./-]{0,30}[!?]")
_KNOWN_ERROR = re.compile(
    r"#(N/?A( .*)?|N/?[VD]|N/B|I/T|\u041d/\u0414|\u0394/\u03a5|HIÁNYZIK|NEDOSTUPNÝ|YOK)"
    r"|#(NENÍ_K_DISPOZICI|GETTING_DATA|#{2,}|(REF|VALUE|NAME|NUM|NULL|DIV/0|ERROR|SPILL)[!?]?)"
    r"|(Err|Err?or?e?|Erreur|Fehler|Fout|Fe[ij]?l|Virhe|Chyba|Hiba|Błąd|Ошибка|エラー|错误)"
    r" ?: ?5\d\d",
    re.IGNORECASE,
)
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
    return _DEFUSED.sub(lambda found: found[0][:-1], name) if "'" in name else name


def defused(name: str) -> str:
    """The name with an apostrophe before each possible formula. `clean_name` takes them out."""
    return _FORMULA.sub(r"\g<0>'", name)


def is_spreadsheet_error(cell: str) -> bool:
    """Whether this is what a formula leaves when it fails, such as `#N/A` or `#BEZUG!`."""
    has_shape = _ERROR_SHAPE.fullmatch(cell) is not None and cell == cell.upper()
    return has_shape or _KNOWN_ERROR.fullmatch(cell) is not None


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
