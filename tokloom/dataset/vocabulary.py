"""One vocabulary: the tokenizer's ids, then any markers that it lacks, then codes, then merges."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.settings import PackSettings
from tokloom.text.tokenizer import Tokenizer
from tokloom.vision.encoding import Encoding
from tokloom.vision.families.table import FAMILIES

VISION = ("<|vision_start|>", "<|vision_end|>")
# The tokens that each layout writes. The first stands for one position of an image.
MARKERS = {name: family.markers for name, family in FAMILIES.items()}
# For codes: the first of each that the tokenizer has, else the last, appended. Being-VL's come first.
CODE_MARKERS = {
    "image_start": ("<racm3:break>", "<|image_start|>", "<start_of_image>", VISION[0]),
    "image_end": ("<eoss>", "<|image_end|>", "<end_of_image>", VISION[1]),
    "separator": ("<reserved08706>", "<|separator|>"),
}
# Being-VL's tokenizer ends with placeholders for its codes and merges, of which this is the first.
FIRST_PLACEHOLDER = "IMGIMGAAAAAAZ"


class Vocabulary(Struct, frozen=True):
    size: int  # the rows that a model's embedding needs
    text_size: int  # the tokenizer's own
    pad_id: int
    eos_id: int | None
    appended: dict[str, int] = {}
    image_token: int | None = None  # stands for one position of an image, unless images are codes
    image_start: int | None = None
    image_end: int | None = None
    separator: int | None = None
    vocab_pad: int | None = None  # the first code's id
    vocab_end: int | None = None  # the first merge's id
    codes: int = 0
    merges: int = 0


def build_vocabulary(
    tokenizer: Tokenizer, reference: Any, encoding: Encoding | None, merges: int, settings: PackSettings
) -> Vocabulary:
    """`reference` is the tokenizer's `tokenizers.Tokenizer`, needed only with images."""
    text = (tokenizer.vocab_size, tokenizer.pad_id, tokenizer.eos_id)
    if encoding is None:
        return Vocabulary(tokenizer.vocab_size, *text)

    if encoding.processed:
        return Vocabulary(tokenizer.vocab_size, *text, image_token=encoding.processed.image_token)

    appended: dict[str, int] = {}

    def id_of(token: str) -> int:
        if (known := reference.token_to_id(token)) is not None:
            return int(known)
        return appended.setdefault(token, tokenizer.vocab_size + len(appended))

    if encoding.layout != "codes":
        ids = [id_of(token) for token in MARKERS[encoding.layout]]
        return Vocabulary(tokenizer.vocab_size + len(appended), *text, appended, image_token=ids[0])

    markers = {}
    for role, usual in CODE_MARKERS.items():
        known = (token for token in usual if reference.token_to_id(token) is not None)
        markers[role] = id_of(getattr(settings, role) or next(known, usual[-1]))
    codes, free = encoding.codebook_size, tokenizer.vocab_size + len(appended)
    if not appended:
        free = reference.token_to_id(FIRST_PLACEHOLDER) or free
    first_code = free if settings.vocab_pad is None else settings.vocab_pad
    first_merge = first_code + codes if settings.vocab_end is None else settings.vocab_end
    start = max(free, first_code)
    fix = f"use pack.vocab_pad: {start} and pack.vocab_end: {start + codes}, or leave both null"
    for key, what, first in (("vocab_pad", "codes", first_code), ("vocab_end", "merges", first_merge)):
        if first < free:
            names = {number: name for name, number in appended.items()}
            token = reference.id_to_token(first) or names.get(first, "")
            raise UserError(
                f"pack.{key}: {what} from {first} would overlap the text and its special tokens, "
                f"which run to {free - 1} ({first} is {token!r}); {fix}"
            )
    if first_code - merges < first_merge < first_code + codes:
        raise UserError(
            f"pack.vocab_end: merges from {first_merge} would overlap the codes, {first_code} to "
            f"{first_code + codes - 1}; {fix}"
        )
    size = max(tokenizer.vocab_size, first_code + codes, first_merge + merges)
    vocabulary = Vocabulary(size, *text, appended, codes=codes, merges=merges)
    return replace(vocabulary, vocab_pad=first_code, vocab_end=first_merge, **markers)
