"""Runs a model's own processor from transformers, knowing nothing of the model.

The processor never sees a user's text. It gets an outline of each example: its images, with one EOS for each
stretch of text. What it gives for each token of the outline, such as token types or a cross-attention mask,
is then spread over the real tokens. `model/parity.py` checks that this equals the processor's own result.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tokloom.core.errors import RecordError, first_line, require
from tokloom.media.image.encoding import Processed
from tokloom.media.image.pixels import PillowImage
from tokloom.store.arrays import Array

_opened: dict[str, "OwnProcessor"] = {}


class Sample(NamedTuple):
    """One example of a batch."""

    ids: Array
    spans: list[tuple[int, int]]  # each image's start and stop in them
    images: list[PillowImage]


class Inputs(NamedTuple):
    images: dict[str, Any]  # the model's arguments that do not follow the tokens
    tokens: dict[str, Any]  # those that do, each (tokens of all outlines, ...)
    sources: list[Array]  # for each sample, its tokens' indices in those, between two for any padding


def load_processor(name: str, revision: str | None = None) -> Any:
    """The official processor with its Pillow image processor. A model's own code never runs."""
    import transformers

    options = {"revision": revision, "trust_remote_code": False}
    processor = transformers.AutoProcessor.from_pretrained(name, **options)
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise ValueError("transformers has no processor for its text and images together")
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        name, backend="pil", **options
    )
    return processor


class OwnProcessor:
    def __init__(self, name: str, markup: str, revision: str | None = None) -> None:
        self.official, self.markup = load_processor(name, revision), markup
        self.tokenizer = tokenizer = self.official.tokenizer
        tokenizer.padding_side, tokenizer.pad_token = "right", tokenizer.pad_token or tokenizer.eos_token
        self._added = {at for at, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

    def _run(self, texts: list[str], images: list[list[PillowImage]]) -> dict[str, Any]:
        given = images if any(images) else None
        try:
            return dict(self.official(text=texts, images=given, padding=True, return_tensors="pt"))
        except MemoryError:
            raise
        except Exception as error:  # each processor has kinds of its own
            raise RecordError(f"the model's processor refused it: {first_line(error)}") from error

    def written(self, sizes: Sequence[tuple[int, int]]) -> tuple[tuple[str, str], Array]:
        """For the first of one example's images of these sizes: the plain text around it, and its ids.

        They start and end with a special token, so that no text beside them changes how they are tokenised.
        """
        from PIL import Image

        eos, blanks = self.tokenizer.eos_token, [Image.new("RGB", size) for size in sizes]
        ids = self._run([eos + (self.markup + eos) * len(sizes)], [blanks])["input_ids"][0].numpy()
        ends = np.flatnonzero(ids == self.tokenizer.eos_token_id)
        ids = ids[ends[0] + 1 : ends[1]] if len(ends) > len(sizes) else ids[:0]
        if not len(special := np.flatnonzero(np.isin(ids, list(self._added)))):
            raise RecordError("the model's processor wrote no special token where the image stands")
        start, stop = special[0], special[-1] + 1
        return (self.tokenizer.decode(ids[:start]), self.tokenizer.decode(ids[stop:])), ids[start:stop]

    def inputs(self, samples: Sequence[Sample], image_token: int) -> Inputs:
        """Raises RecordError if the processor now writes other ids for an image than the sample has."""
        made = self._run(list(map(self._outline, samples)), [sample.images for sample in samples])
        outlines = made.pop("input_ids").numpy()
        made.pop("attention_mask", None)
        of_images = self.official.image_processor.model_input_names
        tokens = {
            name: made.pop(name).flatten(0, 1)
            for name, value in list(made.items())
            if name not in of_images and getattr(value, "shape", ())[:2] == outlines.shape
        }
        sources = [
            row * outlines.shape[1] + _sources(sample, outline, image_token)
            for row, (sample, outline) in enumerate(zip(samples, outlines, strict=True))
        ]
        return Inputs(made, tokens, sources)

    def _outline(self, sample: Sample) -> str:
        eos, pieces, last = self.tokenizer.eos_token, list[str](), 0
        for start, stop in sample.spans:
            pieces += [eos if start > last or not pieces else "", self.markup]
            last = stop
        return "".join([*pieces, eos])


def _sources(sample: Sample, outline: Array, image_token: int) -> Array:
    """A text's token follows the outline's token after the last image, or else the one before the first."""
    sources, cursor = np.zeros(len(sample.ids) + 2, np.int64), 0
    for number, (start, stop) in enumerate(sample.spans):
        block = sample.ids[start:stop]
        candidates = cursor + np.flatnonzero(outline[cursor:] == block[0])
        matches = (int(at) for at in candidates if np.array_equal(outline[at : at + len(block)], block))
        if (at := next(matches, None)) is None:
            raise RecordError("the model's processor now writes other ids for an image")
        cursor = at + len(block)
        if number == 0:
            sources[: start + 1] = at - 1
        sources[start + 1 : stop + 1], sources[stop + 1 :] = np.arange(at, cursor), cursor
    expected = sum(np.count_nonzero(sample.ids[start:stop] == image_token) for start, stop in sample.spans)
    if np.count_nonzero(outline == image_token) != expected:
        raise RecordError("the model's processor now writes other ids for an image")
    return sources


def open_processor(processed: Processed, open_file: Callable[[str], BinaryIO]) -> OwnProcessor:
    """From its saved files, wherever they lie, and once in a process. The model itself is not needed."""
    if processed.digest not in _opened:
        require("torchvision", "torch")
        with tempfile.TemporaryDirectory() as folder:
            for name in processed.files:
                with open_file(name) as file:
                    Path(folder, Path(name).name).write_bytes(file.read())
            _opened.clear()
            _opened[processed.digest] = OwnProcessor(folder, processed.markup)
    return _opened[processed.digest]
