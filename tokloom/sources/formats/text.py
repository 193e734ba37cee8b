"""Splits plain text into documents."""

import re

from tokloom.sources.formats.format import End, Format, LineRows, line_end
from tokloom.sources.options import ReadOptions

SEPARATOR = re.compile(rb"<\|endoftext\|>(?<![^\n]<\|endoftext\|>)[ \t]*\r?(?:\n|\Z)")
_BOUNDARIES = {
    "separator": SEPARATOR,
    "paragraph": re.compile(rb"\n[ \t\r\n]*\n"),
    "line": re.compile(rb"\n"),
}
_BLANK_LINES = re.compile(rb"[ \t\r\n]*\n")


def _ends(options: ReadOptions) -> End:
    boundary = _BOUNDARIES.get(options.documents)

    def end(buffer: bytes, start: int, final: bool) -> int:
        match = boundary.search(buffer, start) if boundary else None
        # A boundary that has only white space after it may go on in the next block.
        if match and (final or buffer.find(b"\n", match.end()) >= 0):
            return match.end()
        return len(buffer) if final else -1

    return line_end if options.documents == "line" else end


def _rows(content: bytes, options: ReadOptions) -> LineRows:
    """The line break that ends a document belongs to the boundary after it, if the file has boundaries."""
    boundary = _BOUNDARIES.get(options.documents)
    line = start = 0
    while start < len(content):
        match = boundary.search(content, start) if boundary else None
        stop, following = match.span() if match else (len(content), len(content))
        text = content[start:stop]
        lead = blank.end() if options.documents == "paragraph" and (blank := _BLANK_LINES.match(text)) else 0
        if text and not text.isspace():
            text = text[lead:].removesuffix(b"\n").removesuffix(b"\r") if boundary else text
            yield line + content.count(b"\n", start, start + lead), text.decode()
        line += content.count(b"\n", start, following)
        start = following


TEXT = Format(_rows, _ends, suffixes=(".txt",))
