"""A batch's tensors from the model's own processor, for a model that no fast family serves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokloom.core.errors import RecordError, UserError
from tokloom.dataset.examples import Image
from tokloom.dataset.rows import Row
from tokloom.store.arrays import Array
from tokloom.store.store import Store
from tokloom.vision.encoder_table import for_processor
from tokloom.vision.own_processor import Sample, open_processor
from tokloom.vision.processed import FOLDER


def sample_of(ids: Array, images: Sequence[Image]) -> Sample:
    pictures = [for_processor(image.encoding, image.values, image.grid) for image in images]
    return Sample(ids, [(image.start, image.stop) for image in images], pictures)


def processor_inputs(encoded: Store[Any], rows: Sequence[Row], width: int, pads_left: bool) -> dict[str, Any]:
    """All that the processor gives besides the ids. A tensor for the tokens is (rows, width, ...)."""
    processed = encoded.meta.encoding.processed
    processor = open_processor(processed, lambda name: encoded.open(f"{FOLDER}/{name}"))
    samples = [sample_of(example.input_ids, example.images) for row in rows for example in row.apart()]
    try:
        images, tokens, sources = processor.inputs(samples, processed.image_token)
    except RecordError as error:
        fix = "if transformers was upgraded, run the pipeline again; else try a batch_size of 1"
        raise UserError(f"the batch with {rows[0].pieces[0].origin}: {error}; {fix}") from error
    index, waiting = np.empty((len(rows), width), np.int64), iter(sources)
    for at, row in enumerate(rows):
        row_sources, padding = [next(waiting) for _ in row.pieces], width - len(row.input_ids)
        left, real = padding * pads_left, [source[1:-1] for source in row_sources]
        before, after = row_sources[0][:1].repeat(left), row_sources[-1][-1:].repeat(padding - left)
        index[at] = np.concatenate([before, *real, after])
    return images | {name: tensor[index] for name, tensor in tokens.items()}
