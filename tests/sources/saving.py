"""Writes records in each format with other people's writers, and reads a source back whole."""

import csv
import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tokloom.core.settings import Fields, SourceSettings
from tokloom.sources.fields.account import FieldAccount
from tokloom.sources.shards import parse
from tokloom.sources.source import open_source, source_shards


def source_at(folder, path="auto", *, text_only=False, fields=None, **settings):
    settings = SourceSettings(path=path, fields=Fields(**fields or {}), **settings)
    return open_source(settings, str(folder), text_only=text_only)


def rows_of(cut):
    rows = []
    for shard in cut:
        for row in parse(shard).table.to_pylist():
            rows.append(row | {"line": None if row["line"] is None else row["line"] + shard.first_line})
    return rows


def records(folder, path="auto", **settings):
    return rows_of(source_shards(source_at(folder, path, **settings)))


def texts(folder, path="auto", **settings):
    return [row["error"] or row["text"] for row in records(folder, path, **settings)]


def talk_of(text):
    """With None for each image, which is quicker to write."""
    return json.loads(text, object_hook=lambda value: None if value == {"media": "image"} else value)


def talks(folder, path="auto", **settings):
    return [row["error"] or talk_of(row["text"]) for row in records(folder, path, **settings)]


def accounted(folder, path="auto", **settings):
    """A source's records, and its unused fields by name."""
    source, rows = source_at(folder, path, **settings), []
    account = FieldAccount(source.given)
    for shard in source_shards(source):
        parsed = parse(shard)
        rows += parsed.table.to_pylist()
        account.add(parsed.fields, shard.first_line)
    return rows, {field.name: field for field in account.unused(source.name)}


def save(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


def arrow(rows, new=pa.ipc.new_stream):
    sink, content = io.BytesIO(), pa.Table.from_pylist(rows)
    with new(sink, content.schema) as writer:
        writer.write_table(content, max_chunksize=50)
    return sink.getvalue()


def tar(files, mode="w"):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def picture(form, colour="red"):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), form)
    return file.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


# Each takes a list of flat rows.
WRITERS = {
    "a.jsonl": jsonl,
    "lines.json": jsonl,
    "array.json": json.dumps,
    "pretty.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "sequence.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}, indent=0),
    "comma.csv": table,
    "semicolon.csv": lambda rows: table(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "tab.tsv": lambda rows: table(rows, delimiter="\t"),
    "a.parquet": parquet,
    "stream.arrow": arrow,
    "file.arrow": lambda rows: arrow(rows, pa.ipc.new_file),
}


def written(name, rows):
    content = WRITERS[name](rows)
    return content.encode() if isinstance(content, str) else content
