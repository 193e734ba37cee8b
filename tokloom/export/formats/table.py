"""The export formats, by the name that `export.formats` takes."""

from tokloom.export.formats.arrow import ARROW_EXPORT
from tokloom.export.formats.being_vl import BEING_VL
from tokloom.export.formats.jsonl import JSONL_EXPORT
from tokloom.export.formats.llmc import LLMC
from tokloom.export.formats.megatron import MEGATRON
from tokloom.export.formats.nanogpt import NANOGPT
from tokloom.export.formats.parquet import PARQUET_EXPORT
from tokloom.export.job import Export
from tokloom.export.streams import StreamFormat
from tokloom.export.tables import TableFormat

EXPORTS: dict[str, Export] = {
    "parquet": PARQUET_EXPORT,
    "arrow": ARROW_EXPORT,
    "bin": NANOGPT,
    "llmc": LLMC,
    "megatron": MEGATRON,
    "being_vl": BEING_VL,
    "jsonl": JSONL_EXPORT,
}
STREAM_FORMATS = {name: form for name, form in EXPORTS.items() if isinstance(form, StreamFormat)}
# Those that `tokloom tokenise` can write.
DOCUMENT_FORMATS = {
    name: form for name, form in EXPORTS.items() if isinstance(form, StreamFormat | TableFormat)
}
