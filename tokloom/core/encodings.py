"""Text is UTF-8, or what its byte-order mark names, or what the user names. Nothing is guessed."""

import codecs
import unicodedata

UTF8 = "utf-8"
# UTF-32 comes first, since its little-endian mark starts like UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    UTF8: (codecs.BOM_UTF8,),
}


def encoding_of(head: bytes, given: str = "") -> str:
    """The codec for text that starts with `head`."""
    return next((name for name, marks in _MARKS.items() if head.startswith(marks)), given or UTF8)


def codec_name(name: str) -> str:
    """One spelling for each encoding. Raises LookupError if Python has no such text codec."""
    "a".encode(name)
    codec = codecs.lookup(name).name
    return UTF8 if codec in ("utf-8-sig", "ascii") else codec


def lines_before(error: UnicodeDecodeError) -> int:
    """The line breaks before the byte that could not be decoded."""
    return error.object.count(b"\n", 0, error.start)


def composed(name: str) -> str:
    """A name in the one form that all its spellings share."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
