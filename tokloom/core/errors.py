"""The failures that end in one message instead of a traceback, and the parts of messages."""

import difflib
import importlib
import json
import re
from collections.abc import Iterable
from types import ModuleType

from tokloom import __version__


class TokloomError(Exception):
    """A failure that is understood, but is not the user's mistake."""

    exit_status = 1


class UserError(TokloomError, ValueError):
    """The user's mistake. The message names the file, line or key, and the fix."""

    exit_status = 2


class NothingLeft(UserError):
    """The filters have dropped every record."""


class DamagedError(TokloomError):
    """A stored file is missing, or is not what its manifest describes."""


class RecordError(Exception):
    """One record or image cannot be used. The message is its reason, and the run goes on.

    A reason reads `kind` or `kind: detail`; summaries group by the kind. It is stored, so it holds no
    absolute path or memory address.
    """


def require(module: str, extra: str) -> ModuleType:
    """Import a module that an extra brings, or say how to install that extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, extra) from error


def missing_extra(module: str, extra: str) -> UserError:
    return UserError(f'this needs {module}, which is not installed: pip install "{requirement(extra)}"')


def requirement(extras: str) -> str:
    """What pip takes to install this tokloom with extras: its own path or URL, as it is on no index."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("tokloom").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return f"PATH/TO/tokloom-{__version__}-py3-none-any.whl[{extras}]"
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    # An older pip takes no Git URL without a host.
    return f"tokloom[{extras}] @ {url.replace('git+file:///', 'git+file://localhost/')}"


# Control characters but tab and line feed, direction overrides, and the surrogates of undecodable names.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

A_RESULT = "intermediate/, the folder of a `tokloom run`, or the OUT of `tokloom tokenise`"


def printable(text: str) -> str:
    """The text with everything that a terminal would obey spelt out instead."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:,.1f} {unit}"


def with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"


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
