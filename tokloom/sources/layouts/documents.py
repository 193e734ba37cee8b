"""Reads a row's text as a document or, beside images, as a caption. A list gives a record for each."""

from typing import Any

from tokloom.core.errors import RecordError
from tokloom.sources.fields.unused import Leftover
from tokloom.sources.layouts.layout import Draft, Layout, SourceRow
from tokloom.store.ledger import EMPTY_ROW
from tokloom.store.record import Kind, RecordSequence

MAX_TEXTS = 10_000  # in one row's list
TABLES = ("csv", "xlsx", "parquet", "arrow")


def _records(row: SourceRow) -> list[Draft]:
    """None if it has no field for a text."""
    used, options = row.roles, row.options
    if options.images and not row.images:
        # img2dataset keeps the rows whose image it could not fetch.
        if used.image and str(status := row.values.get("status")).startswith("failed"):
            raise RecordError(f"failed download: {str(row.values.get('error_message') or status)[:200]}")
        if options.expects:
            raise RecordError("no image" if used.image or not used.media else "no clip")
    if not used.text:
        is_bare = options.expects == "images" and options.images
        return [Draft(Kind.CAPTION, [RecordSequence.plain("")], row.images)] if is_bare else []
    if used.numbered:
        texts = [text for text in map(row.values.pop, used.text) if text] or [None]
    else:
        text = row.take("text")
        texts = text if isinstance(text, list) and text else [text]
        if not row.images:  # a list of documents may have gaps
            texts = [item for item in texts if item is not None] or [None]
    if len(texts) > MAX_TEXTS:
        raise RecordError(f"record too large: over {MAX_TEXTS:,} texts")
    is_null = texts == [None] or (options.has_cells and not str(texts[0]).strip())
    if is_null and options.format in TABLES and not row.images:
        return [Draft(Kind.DOCUMENT, [], [], error=EMPTY_ROW)]
    return [_draft(_unwrapped(text, used.text[0], row.unused), row) for text in texts]


def _unwrapped(text: Any, column: str, left: list[Leftover]) -> Any:
    """A text may be an object, as Karpathy's sentences are."""
    for key in ("raw", "caption", "text") if isinstance(text, dict) else ():
        if key in text:
            left += [Leftover(f"{column}.{other}", text[other]) for other in text if other != key]
            return text[key]
    return text


def _draft(text: Any, row: SourceRow) -> Draft:
    if type(text) in (int, float):
        text = str(text)
    if not isinstance(text, str | None):
        return Draft(Kind.DOCUMENT, [], row.images, error="malformed text: not a string")
    # An empty document is ordinary (a third of WikiText's rows), and other tools give it its EOS too.
    if text is None or (row.images and not text.strip()):
        return Draft(Kind.DOCUMENT, [], row.images, error="empty caption" if row.images else "empty text")
    text.encode()  # fails for half of a surrogate pair
    kind = Kind.CAPTION if row.images and row.options.images else Kind.DOCUMENT
    return Draft(kind, [RecordSequence.plain(text)], row.images)


DOCUMENTS_AND_CAPTIONS = Layout("next_token", lambda values, used: True, _records)
