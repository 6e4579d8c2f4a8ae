"""Users' text, made safe to show in a terminal or to paste into a shell."""

import re
import shlex

# Escape sequences, direction overrides, and surrogates from undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def command_line(*words: object) -> str:
    """A command that can be pasted into a shell."""
    return shlex.join(str(word) for word in words)
