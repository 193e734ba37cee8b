"""Parts of messages. They also reach stored reasons and the report."""

import difflib
import re
from collections.abc import Iterable

# Control characters but tab and line feed, direction overrides, and the surrogates of undecodable names.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

A_RESULT = "intermediate/, the folder of a `tokloom run`, or the OUT of `tokloom tokenise`"


def printable(text: str) -> str:
    """The text with everything that a terminal would obey spelt out instead."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def nearest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a wrong name: the closest valid one, else all of them."""
    names = list(choices)
    close = difflib.get_close_matches(str(word).lower(), names, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
