"""Names the encoding of text that nobody has declared. UTF-8 is verified; any other is chardet's guess."""

import codecs
import re

UTF8 = "utf-8"
CERTAIN = (UTF8, "utf-16", "utf-32")  # the last two are named only for text with a byte order mark
STRAY_BYTES = 2**16  # one invalid sequence in this much text is damage, not another encoding


def guess_encoding(head: bytes) -> str:
    """The codec's name for text that starts with `head`. Bytes that are not text at all give UTF-8."""
    if not is_binary(head) and _is_mostly_utf8(head):
        return UTF8
    import chardet  # takes 60 ms

    name = chardet.detect(head, max_bytes=len(head), encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    return codec_name(name or UTF8)


def codec_name(name: str) -> str:
    """One spelling for each encoding. Raises LookupError if Python has no such text codec."""
    "a".encode(name)
    codec = codecs.lookup(name).name
    return UTF8 if codec in ("utf-8-sig", "ascii") else codec


def is_binary(head: bytes) -> bool:
    """Whether it has too many zero bytes for UTF-8 text."""
    sample = head[:STRAY_BYTES]
    return sample.count(0) * 100 > len(sample)


def _is_mostly_utf8(head: bytes) -> bool:
    """A few damaged rows must not change how all the others are read, nor a last line that is cut short."""
    if _is_utf8(head if len(head) < STRAY_BYTES else head[: head.rfind(b"\n") + 1] or head):
        return True
    runs = re.findall(rb"[\x80-\xff]+", head)
    valid = sum(map(_is_utf8, runs))
    strays = len(head) // STRAY_BYTES + head.startswith((b"{", b"["))  # JSON is meant to be UTF-8
    return len(runs) - valid <= valid + strays


def _is_utf8(content: bytes) -> bool:
    try:
        content.decode()
    except UnicodeDecodeError:
        return False
    return True
