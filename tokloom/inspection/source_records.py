"""A result's records as its sources have them now. It keeps no text of those that `sample` left out."""

import glob
import json
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from tokloom.core.config import read_config
from tokloom.core.errors import UserError
from tokloom.core.settings import Settings, SourceSettings
from tokloom.curation.batch import text_hashes, whole_text
from tokloom.dataset.examples import Examples
from tokloom.dataset.stores import Stores
from tokloom.files import storage
from tokloom.files.hub_datasets import is_hub
from tokloom.inspection.records import Name, Records
from tokloom.pipeline.corpus import open_corpus
from tokloom.pipeline.job import open_sources
from tokloom.pipeline.settings import build_settings
from tokloom.runner.progress import read_status
from tokloom.runner.runner import Runner
from tokloom.sources.chunks import loaded
from tokloom.sources.shards import Numbering, Parsed, SourceShard, ending_of, parse
from tokloom.sources.source import Source, read_shards, source_shards
from tokloom.store.arrays import Array
from tokloom.store.ledger import origins_in
from tokloom.store.record import Origin

T = TypeVar("T")
LONGEST_VALUE = 10_000  # characters of one value of a row that could not be read


def open_result_sources(
    dataset: Examples, runner: Runner, data: str | None, trust: bool
) -> tuple[Settings, list[Source]]:
    folder = str(dataset.stores.folder)
    if dataset.is_one_pass:
        return Settings(), [_corpus_source(folder, data)]
    settings = _settings(folder)
    if not trust and any(source.map for source in settings.sources):
        raise UserError(
            f"{folder}: its source.map is code that would be run; allow it with --trust-remote-code"
        )
    return settings, _pipeline_sources(dataset.stores, settings, runner)


def _settings(folder: str) -> Settings:
    if storage.is_url(folder):
        return build_settings(layers=[json.loads(storage.read_bytes(f"{folder}/config.json"))])
    for path in (Path(folder, "config.json"), Path(folder).absolute().parent / "params.yaml"):
        if path.is_file():
            return build_settings(layers=[read_config(path)])
    raise UserError(f"{folder}: has no config.json, and no params.yaml beside it, to say what its source is")


def _typed_path(out: str, typed: str) -> str:
    """IN is stored as it was typed, most likely in a folder above OUT."""
    bases = () if storage.is_url(out) or storage.is_url(typed) else Path(out).absolute().parents
    return next((str(base / typed) for base in bases if glob.glob(str(base / typed))), typed)


def _corpus_source(out: str, data: str | None) -> Source:
    try:
        status = read_status(out)
        location, reading = _typed_path(out, status.input), status.reading or SourceSettings()
    except UserError:
        location, reading = "", SourceSettings()
    if not (data or location):
        raise UserError(f"{out}: does not say where its text lies; give that IN as --data")
    try:
        return open_corpus(data or (reading.path if is_hub(reading.path) else location), reading)
    except UserError as error:
        raise UserError(f"{error}; give the IN of `tokloom tokenise` as --data") from error


def _pipeline_sources(stores: Stores, settings: Settings, runner: Runner) -> list[Source]:
    folder, names = stores.folder, [source.name for source in stores.sample.meta.sources]
    try:
        data = stores.data
    except UserError:
        raise UserError(f"{folder}: its data is not at {settings.data}; give that folder as --data") from None
    if len(names) != len(settings.sources):
        raise UserError(f"{folder}: made with another `source` than the settings name now; run it again")
    named = zip(names, settings.sources, strict=True)
    sources = tuple(replace(source, name=name) for name, source in named)
    return open_sources(
        replace(settings, source=sources, objective=stores.tokens.meta.objective), data, runner
    )


def reread(source: Source, origins: Collection[Origin]) -> Iterator[tuple[Origin, dict[str, Any] | None]]:
    """The source's record at each origin, in the source's order; None if it is no longer there."""
    wanted, numbering = {(origin.file, origin.index): origin for origin in origins}, Numbering(source.name)
    names = {origin.file for origin in origins}
    for shard in source_shards(source, names):
        if not wanted:
            return
        rows = parse(shard).table
        keys = zip(rows["file"].to_pylist(), numbering.indices(rows).tolist(), strict=True)
        numbering = numbering.after(ending_of(rows))
        for row, key in enumerate(keys):
            if key in wanted:
                yield wanted.pop(key), rows.slice(row, 1).to_pylist()[0]
    yield from ((origin, None) for origin in wanted.values())


class _Scanned(NamedTuple):
    places: pa.Table  # each record's file and line
    first_line: int
    hashes: Array
    found: list[tuple[int, Any]]


class SourceTexts(NamedTuple):
    """Reads the sources again. It refuses them if the kept records are no longer where they were."""

    records: Records
    data: str | None = None
    trust: bool = False

    def _sources(self, runner: Runner) -> list[Source]:
        return open_result_sources(self.records.dataset, runner, self.data, self.trust)[1]

    def search(
        self, runner: Runner, find: Callable[[list[str]], list[tuple[int, T]]]
    ) -> Iterator[tuple[Origin, T]]:
        """On the workers. `find` gives what it finds in some texts, each after the number of its text."""
        for source in self._sources(runner):
            numbering = Numbering(source.name)
            for scanned in read_shards(runner, source, partial(_scan, find)):
                if scanned.found:
                    origins = self._checked(numbering, scanned)
                    yield from ((origins[row], found) for row, found in scanned.found)
                numbering = numbering.after(ending_of(scanned.places))

    def read(self, name: Name, source: str | None = None) -> tuple[Origin, str] | None:
        """The first record of that name. Its file is read up to there."""
        with Runner.temporary() as runner:
            for own in (one for one in self._sources(runner) if source in (None, one.name)):
                numbering, files = Numbering(own.name), set(filter(name.is_of, own.files))
                files = files & {name.file} or files
                for shard in source_shards(own, files):
                    scanned = _scan(lambda texts: list(enumerate(texts)), shard)
                    for origin, (_, text) in zip(
                        self._origins(numbering, scanned), scanned.found, strict=True
                    ):
                        if origin.file in files and getattr(origin, name.key) == name.number:
                            self._checked(numbering, scanned)
                            return origin, text
                    numbering = numbering.after(ending_of(scanned.places))
        return None

    def text(self, origin: Origin) -> str:
        """As it is stored, if it is."""
        dataset, entry = self.records.dataset, self.records.entry(origin)
        if entry is not None and entry < self.records.stored and not dataset.is_one_pass:
            return stored_text(dataset, entry)
        found = self.read(Name(origin.file, "index", origin.index), origin.source)
        if found is None or found[0] != origin:
            raise _changed(origin)
        return found[1]

    @staticmethod
    def _origins(numbering: Numbering, scanned: _Scanned) -> list[Origin]:
        count = len(scanned.places)
        splits, rows = np.zeros(count, np.uint8), np.arange(count)
        return list(origins_in(numbering.origins(scanned.places, scanned.first_line, splits, rows)))

    def _checked(self, numbering: Numbering, scanned: _Scanned) -> list[Origin]:
        """An insertion moves all that follows it, so the last kept record of a shard vouches for the rest."""
        records, dataset, origins = self.records, self.records.dataset, self._origins(numbering, scanned)
        if dataset.is_one_pass or dataset.stores.sample.meta.rewritten:
            return origins
        for origin, hashes in zip(reversed(origins), scanned.hashes[::-1], strict=True):
            if (entry := records.entry(origin)) is not None and entry < records.stored:
                shard, at = dataset.stores.records.locate(entry)
                if (
                    text_hashes(dataset.stores.records.read(shard, "records.arrow").slice(at, 1)) != hashes
                ).any():
                    raise _changed(origin)
                break
        return origins


def _changed(origin: Origin) -> UserError:
    fix = "give the data that it was made from as --data, or run it again"
    return UserError(f"{origin.file} has changed since the result was made; {fix}")


def stored_text(dataset: Examples, record: int) -> str:
    return whole_text(dataset.stores.field(record, "kind"), dataset.stores.field(record, "text"))


def _scan(find: Callable[[list[str]], list[tuple[int, Any]]], shard: SourceShard) -> _Scanned:
    shard = shard._replace(chunks=tuple(loaded(shard.data, chunk) for chunk in shard.chunks))
    parsed = parse(shard)
    places = parsed.table.select(["file", "line"])
    return _Scanned(places, shard.first_line, text_hashes(parsed.table), find(list(_texts(shard, parsed))))


def _texts(shard: SourceShard, parsed: Parsed) -> Iterator[str]:
    """For a record that could not be read, its row as JSON or else its line."""
    columns = (parsed.table[name].to_pylist() for name in ("kind", "error", "file", "line"))
    lines: dict[tuple[str, int], bytes] = {}
    for kind, error, file, line, text, row in zip(*columns, parsed.texts, parsed.rows, strict=True):
        if error is None:
            yield whole_text(kind, text)
        elif not isinstance(row, Exception):
            yield json.dumps(row, ensure_ascii=False, default=_briefly)
        else:
            lines = lines or {
                (chunk.entry.file, at): one
                for chunk in shard.chunks
                if chunk.entry.options.numbered
                for at, one in enumerate(
                    bytes(chunk.content or b"").split(b"\n"), chunk.first_line - shard.first_line
                )
            }
            yield lines.get((file, line), b"").removesuffix(b"\r").decode(errors="backslashreplace")


def _briefly(value: object) -> str:
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else str(value)[:LONGEST_VALUE]
