"""`filter.min_chars` and `filter.max_chars`."""

import pyarrow as pa

from tokloom.curation.measures import VALUES, OpenPiece
from tokloom.curation.texts import whole_text
from tokloom.runner.tasks import Output
from tokloom.store.tables import column


def count_characters(piece: OpenPiece) -> Output:
    lengths = [len(whole_text(*record)) for record in piece.records]
    return Output(len(lengths), {VALUES: pa.Table.from_arrays([column(lengths)], ["0"])})
