"""Reads BEIR's three files as one row for each query: `qrels/SPLIT.tsv`, `queries.jsonl` and `corpus.jsonl`.

A document that is scored above 0 is a positive of its query, and any other that is judged is a negative. Only
the judged texts are held in memory.
"""

import csv
import posixpath
import re
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

from msgspec.structs import replace

from tokloom.core.encodings import encoding_of
from tokloom.core.errors import RecordError, UserError
from tokloom.files import storage, streams
from tokloom.sources.fields.paths import parse_text
from tokloom.sources.formats.format import Format
from tokloom.sources.formats.json import as_json_lines, line_rows
from tokloom.sources.options import COMPRESSED, ERROR, Probe, ReadOptions, SourceFile
from tokloom.store.record import Kind

JUDGEMENT_MEMORY = 100  # bytes of text for each byte of a qrels file


def probe_beir(
    data: str, files: dict[str, int], options: ReadOptions
) -> tuple[list[Probe], dict[str, str]] | None:
    """The judgements among some files, and the reason for skipping each other one.

    None if it is no such set.
    """
    judgements = [
        file
        for file in files
        if "qrels/" in file and re.search(r"(^|/)qrels/[^/]+\.tsv$", COMPRESSED.sub("", file))
    ]
    if options.objective not in ("auto", "contrastive") or options.format or options.text_only:
        return None
    probes, used = [], set(judgements)
    for file in sorted(judgements):
        folder = posixpath.dirname(posixpath.dirname(file))
        names = {COMPRESSED.sub("", name): name for name in storage.names_in(f"{data}/{folder}".rstrip("/"))}
        if not {"queries.jsonl", "corpus.jsonl"} <= names.keys():
            return None
        beside = [posixpath.join(folder, names[name]) for name in ("queries.jsonl", "corpus.jsonl")]
        used.update(beside)
        own = replace(options, format="beir", objective="contrastive", numbered=False, images=False)
        own = replace(own, joined=tuple(f"{data}/{name}" for name in beside))
        notes = (
            ("format", f"beir, with {' and '.join(beside)}"),
            ("fields", "anchor: query, positive: score > 0"),
        )
        probes.append(Probe(SourceFile(file, files[file], own), Kind.CONTRASTIVE, notes))
    skipped = {file: "not one of BEIR's three files" for file in files if file not in used}
    return (probes, skipped) if probes else None


def _lines(file: BinaryIO, given: str) -> Iterator[str]:
    encoding, rest = encoding_of(next(streams.blocks(file), b""), given), b""
    for block in streams.text_blocks(file, encoding):
        *lines, rest = re.split(rb"\r\n?(?!\Z)|\n", rest + block)
        yield from (line.decode().removeprefix("\ufeff") for line in lines)
    yield rest.decode().removeprefix("\ufeff").removesuffix("\r")


def _judged(file: BinaryIO, entry: SourceFile) -> dict[str, dict[str, float]]:
    """By query, each document's score."""
    judged: dict[str, dict[str, float]] = {}
    for number, cells in enumerate(csv.reader(_lines(file, entry.options.encoding), delimiter="\t"), 1):
        if not any(map(str.strip, cells)):
            continue
        try:
            query, document, score = map(str.strip, cells)
            value = float(score)
        except ValueError:
            if not judged and len(cells) == 3:  # the header
                continue
            raise UserError(
                f"{entry.file}:{number}: not a query's id, a document's id and a score; fix it"
            ) from None
        judged.setdefault(query, {})[document] = value
    return judged


def _texts(path: str, wanted: Collection[str], encoding: str) -> dict[str, str]:
    """By id. A title comes before its text, as in BEIR's own evaluation."""
    texts, number = {}, 0
    try:
        with storage.open_file(path) as file:
            for number, line in enumerate(_lines(file, encoding), 1):  # noqa: B007
                row = parse_text(line) if line.strip() else {"_id": None}
                if (key := str(row["_id"] if "_id" in row else row["id"])) in wanted:
                    texts[key] = f"{row.get('title') or ''} {row['text'] or ''}".strip()
    except (RecordError, LookupError, TypeError, UnicodeError, streams.Undecodable) as error:
        place = f"{posixpath.basename(path)}:{number}"
        raise UserError(f"{place}: not a line of JSON in UTF-8 with an _id and a text; fix it") from error
    return texts


def _rows(file: BinaryIO, entry: SourceFile) -> Iterator[dict[str, Any]]:
    judged, options = _judged(file, entry), entry.options
    queries = _texts(options.joined[0], judged, options.encoding)
    corpus = _texts(
        options.joined[1], {key for scores in judged.values() for key in scores}, options.encoding
    )
    for query, scores in judged.items():
        if missing := [key for key in scores if key not in corpus] + [query] * (query not in queries):
            yield {ERROR: f"unknown id: {missing[0][:80]} is in the qrels alone"}
            continue
        positives = [corpus[key] for key, score in scores.items() if score > 0]
        negatives = [corpus[key] for key, score in scores.items() if score <= 0]
        yield {"query": queries[query], "positive": positives, "negative": negatives}


BEIR = Format(line_rows, content=as_json_lines(_rows))
