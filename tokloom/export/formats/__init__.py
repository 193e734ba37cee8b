"""One module for each export format, whose `FORMAT` writes, reads and checks it."""

from collections.abc import Iterable
from typing import Any, Protocol

from tokloom.core.settings import Settings
from tokloom.export.documents import Documents, StoredDocuments
from tokloom.export.formats import arrow, being_vl, llmc, megatron, nanogpt, parquet
from tokloom.export.job import Job
from tokloom.export.meta import FormatMeta
from tokloom.runner.workers import Workers
from tokloom.store.checks import Faults
from tokloom.store.store import Store, StoreWriter


class Format(Protocol):
    def export(self, job: Job, writer: StoreWriter) -> FormatMeta:
        """Write a pipeline's data set."""

    def check(self, store: Store[FormatMeta], workers: Workers) -> Faults:
        """What does not add up in files whose hashes are right."""


class DocumentFormat(Format, Protocol):
    """One that `tokloom tokenise` can write too."""

    def write_documents(
        self,
        parts: Iterable[Documents],
        vocab_size: int,
        settings: Settings,
        workers: Workers,
        writer: StoreWriter,
    ) -> FormatMeta: ...

    def read(self, store: Store[Any], split: str) -> list[StoredDocuments]: ...


STREAM_FORMATS = {form.name: form for form in (nanogpt.FORMAT, llmc.FORMAT, megatron.FORMAT)}
DOCUMENT_FORMATS: dict[str, DocumentFormat] = {
    "arrow": arrow.FORMAT,
    "parquet": parquet.FORMAT,
    **STREAM_FORMATS,
}
FORMATS: dict[str, Format] = {**DOCUMENT_FORMATS, "being_vl": being_vl.FORMAT}
