"""The lists of transcripts of LibriSpeech and of LJ Speech, which has many imitators.

Each line starts with the name of an audio file, without its suffix. Neither has a header or quotes.
"""

import posixpath
import re

from tokloom.core.errors import RecordError
from tokloom.files import storage
from tokloom.sources.fields.names import USUAL, plain_name
from tokloom.sources.formats.csv import unquoted
from tokloom.sources.formats.format import Format, LineRows
from tokloom.sources.options import ReadOptions

_LJ_SPEECH = re.compile(r"LJ\d{3}-\d{4}")
_LIBRISPEECH = re.compile(r"\d+-\d+-\d{4}")


def transcripts_format(data: str, file: str, head: bytes) -> str | None:
    """They are known by their names, since a line could be that of any text."""
    if file.lower().endswith(".trans.txt"):
        return "librispeech"
    first, bar, _ = head.partition(b"\n")[0].decode(errors="replace").partition("|")
    is_list = (
        file.lower().endswith(".csv") and bar and "." not in first and plain_name(first) not in {*USUAL, "id"}
    )
    has_wavs = is_list and storage.exists(posixpath.join(data, posixpath.dirname(file), "wavs"))
    return "ljspeech" if has_wavs else None


def _rows(content: bytes, options: ReadOptions) -> LineRows:
    for number, line in enumerate(content.decode().split("\n")):
        if not (line := line.strip()):
            continue
        name, *texts = line.split("|") if options.format == "ljspeech" else line.split(maxsplit=1)
        if not 1 <= len(texts) <= 2:
            yield number, RecordError("malformed row: not a name and its transcript")
            continue
        row = {"audio": name} | dict(zip(("text", "normalized_text"), map(unquoted, texts), strict=False))
        is_english = _LJ_SPEECH.fullmatch(name) or _LIBRISPEECH.fullmatch(name)
        yield number, row | {"language": "en"} if is_english and options.objective == "seq2seq" else row


TRANSCRIPTS = Format(_rows)
