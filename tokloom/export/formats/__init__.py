"""One module for each export format, whose `FORMAT` writes, reads and checks it.

`export` writes a pipeline's data set, and `check` yields what does not add up in files with the right hashes.
A format that `tokloom tokenise` can write too also has `write_documents` and `read`.
"""

from tokloom.export.formats import arrow, being_vl, llmc, megatron, nanogpt, parquet
from tokloom.export.streams import StreamFormat
from tokloom.export.tables import TableFormat

DocumentFormat = TableFormat | StreamFormat

TABLE_FORMATS = {form.name: form for form in (arrow.FORMAT, parquet.FORMAT)}
STREAM_FORMATS = {form.name: form for form in (nanogpt.FORMAT, llmc.FORMAT, megatron.FORMAT)}
DOCUMENT_FORMATS: dict[str, DocumentFormat] = {**TABLE_FORMATS, **STREAM_FORMATS}
FORMATS: dict[str, DocumentFormat | being_vl.BeingVL] = {**DOCUMENT_FORMATS, "being_vl": being_vl.FORMAT}
