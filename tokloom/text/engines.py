"""Texts to ids, with no token added and every special token's string read as text."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import TokloomError, UserError, first_line
from tokloom.store.arrays import Ragged, offsets_of
from tokloom.text.long_texts import LONG, encode_long
from tokloom.text.official import auto_tokenizer
from tokloom.text.resolve import import_function
from tokloom.text.tiktokens import encoding_of
from tokloom.text.tokenizer import Backend, Loadable, read_definition, text_reference

Engine = Callable[[Sequence[str]], Ragged]

SPOT_CHARACTERS = 1024
BATCH_CHARACTERS = 2**18  # the reference needs about a hundred bytes for each

# Where two implementations of one tokenizer are most likely to part.
AWKWARD = (
    "",
    " ",
    "Hello world",
    "  two before,   three between, one after ",
    "tabs\t\tand\r\nline\n\n\nends\r \n\x0b\x0c\x1c\x85",
    "I'm, he'S, we'LL, don’t, 'tis o'clock",
    "1 22 333 4444 55555 3.14159 1,000,000 ٣٤٥ ½ ²",
    "café cafe\u0301 A\u030a \u212b ﬁ İı ß ǅ \u1100\u1161\u11a8",
    "日本語のテキスト、中文。한국어 ไทย हिन्दी עברית العربية Ελληνικά русский",
    "👩\u200d👩\u200d👧 🇬🇧 👍🏽 \U0001d400\U00020000\U0010ffff",
    "\x00\x01\x7f\xa0\xad\u200b\u2028\u3000\ufeff\ufffd\ue000",
    "def f(x):\n        return {'a': [x ** 2]}  # <b>&amp;</b> http://a.b/c?d=e",
    "a" * 300 + " " * 300 + "=" * 300 + "\n" * 70 + "▁_",
)


class Disagreement(TokloomError):
    """The fast path gave other ids than the reference, so nothing that it made can be trusted."""


def encode(loadable: Loadable, texts: Sequence[str], fast: bool, batch_size: int) -> tuple[Ragged, list[str]]:
    """uint32 ids for each text, and notes for the log. Raises Disagreement if the spot check fails."""
    backend, place, sha256 = loadable.tokenizer.backend, loadable.place, loadable.tokenizer.sha256
    reference = _reference(backend, place, sha256)
    quick, refusal = _fast(place, sha256) if fast and backend == "tokenizers" else (None, None)
    notes = [refusal] if refusal else []
    batches, in_stretches = [], backend != "function"  # nothing is known of what the user's function does
    for batch in _batches(texts, batch_size):
        try:
            batches.append(_run(quick or reference, batch, in_stretches))
        except BaseException as error:  # a panic in Rust is no Exception
            if quick is None or isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
                raise
            notes.append(
                f"the fast tokenizer failed on some text ({first_line(error)}); the reference redid it"
            )
            batches.append(_run(reference, batch, in_stretches))
    ids = Ragged.join(batches, np.uint32)
    if quick and texts and not notes:
        _spot_check(quick, reference, texts, ids)
    return ids, notes


def _run(engine: Engine, batch: Sequence[str], in_stretches: bool) -> Ragged:
    """A long text ends its batch, so only the last can be one."""
    if len(batch[-1]) <= LONG or not in_stretches:
        return engine(batch)
    ids = encode_long(lambda text: engine([text]).values, batch[-1])
    last = Ragged(ids, offsets_of([len(ids)]))
    return Ragged.join([engine(batch[:-1]), last], np.uint32) if batch[:-1] else last


def _batches(texts: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    start = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text)
        if stop in (start + size, len(texts)) or characters >= BATCH_CHARACTERS:
            yield texts[start:stop]
            start, characters = stop, 0


def _spot_check(quick: Engine, reference: Engine, texts: Sequence[str], ids: Ragged) -> None:
    """Redo a stretch of the text with the reference, at a place that the shard's content picks."""
    pick = xxh3_64_intdigest(ids.offsets.tobytes())
    budget = SPOT_CHARACTERS
    for step in range(min(len(texts), 32)):
        index = (pick + step) % len(texts)
        text, got = texts[index], ids.entry(index)
        if len(text) > budget:
            start = pick % (len(text) - budget + 1)
            text = text[start : start + budget]
            got = quick([text]).values
        if not np.array_equal(got, reference([text]).values):
            raise Disagreement(f"the fast tokenizer disagreed with the reference on {text[:60]!r}")
        if (budget := budget - len(text)) <= 0:
            return


@cache
def _fast(folder: str, sha256: str) -> tuple[Engine | None, str | None]:
    """fastokens if it agrees with the reference on the awkward strings, else why it is not used."""
    reference = _reference("tokenizers", folder, sha256)
    added = [token.content for token in text_reference(folder, sha256).get_added_tokens_decoder().values()]
    probes = [*AWKWARD, *(f"a{token} {token}\n{token}b" for token in added[:: len(added) // 256 + 1])]
    try:
        quick = _fastokens(read_definition(folder))
        got, wanted = quick(probes), reference(probes)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        return None, f"the fast tokenizer cannot run this one ({first_line(error)[:90]}); using the reference"
    for index, probe in enumerate(probes):
        if not np.array_equal(got.entry(index), wanted.entry(index)):
            return (
                None,
                f"the fast tokenizer disagreed with the reference on {probe[:60]!r}; using the reference",
            )
    return quick, None


def _fastokens(definition: str) -> Engine:
    # It is as fast as the text can be read on one thread, and its idle threads spin.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(definition)

    def run(texts: Sequence[str]) -> Ragged:
        ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))

    return run


@cache
def _reference(backend: Backend, place: str, sha256: str) -> Engine:
    if backend == "tokenizers":
        batch = text_reference(place, sha256).encode_batch_fast
        return lambda texts: Ragged.of([one.ids for one in batch(texts, add_special_tokens=False)], np.uint32)
    if backend == "function":
        return _checked(import_function(place), place)
    if backend == "tiktoken":
        ordinary = encoding_of(read_definition(place)).encode_ordinary
        return lambda texts: Ragged.of([ordinary(text) for text in texts], np.uint32)
    official = auto_tokenizer(place, trust=True)  # `resolve` has refused it unless it was trusted
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return lambda texts: Ragged.of([official.encode(text, **options) for text in texts], np.uint32)


def _checked(function: Callable[[str], Sequence[int]], name: str) -> Engine:
    limit = getattr(function, "vocab_size", 2**31 - 1)

    def one(text: str) -> Any:
        try:
            ids = np.asarray(function(text))
        except Exception as error:
            raise UserError(f"{name} failed on {text[:60]!r}: {error!r}") from error
        if ids.ndim != 1 or (
            ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= limit)
        ):
            raise UserError(
                f"{name} must return a list of ids from 0 to {limit - 1}; not so for {text[:60]!r}"
            )
        return ids

    return lambda texts: Ragged.of([one(text) for text in texts], np.uint32)
