"""Runs a tokenizer on texts. A special token's string is text, unless the text is `formatted`.

The reference is what `AutoTokenizer` runs. fastokens is about 20 times as fast, and is used only after it
has matched the reference on AWKWARD, once in each process. Each call then ends with a spot check.
"""

import itertools
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import TokloomError, UserError, first_line
from tokloom.store.arrays import Array, Ragged, id_dtype, offsets_of, ranges
from tokloom.tokenizer.equivalents import Engine, equivalent
from tokloom.tokenizer.tokenizer import (
    Backend,
    Loadable,
    auto_tokenizer,
    encoding_of,
    from_definition,
    hide_special_pieces,
    import_function,
    read_definition,
)

FEW_CHARACTERS = 2**18  # the reference encodes these in less time than fastokens takes to load
SPOT_CHARACTERS = 1024
LOADED = 4  # tokenizers that a process keeps; a notebook or a cluster's worker may meet many
BATCH_SIZE = 1000
BATCH_CHARACTERS = 2**18  # the reference needs about a hundred bytes for each
FAST_CHARACTERS = 2**20  # fastokens is no faster on more

# Where two implementations of one tokenizer are most likely to differ.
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

_characters_seen = 0


class Disagreement(TokloomError):
    """The fast path gave other ids than the reference, so nothing that it made can be trusted."""


def encode(
    loadable: Loadable, texts: Sequence[str], fast: bool, batch_size: int, formatted: bool
) -> tuple[Ragged, list[str]]:
    """Each text's ids, as `Tokenised` has them, and notes for the log. A failed spot check raises."""
    dtype = id_dtype(loadable.tokenizer.vocab_size)
    if not texts:
        return Ragged.of([], dtype), []
    backend, path, sha256 = loadable.tokenizer.backend, loadable.place, loadable.tokenizer.sha256
    reference = _reference(backend, path, sha256, formatted)
    is_fast = fast and backend == "tokenizers" and repays_loading(texts)
    quick, refusal = _fast(path, sha256, formatted) if is_fast else (None, None)
    notes = [refusal] if refusal else []
    if ids := quick and run_fast(_narrowed(quick, dtype), reference, texts, batch_size, notes):
        return ids, notes
    reference = _narrowed(reference, dtype)
    if backend == "function":  # nothing is known of what it does, so it gets each text whole
        return reference(texts), notes
    return _run(reference, _batches(texts, batch_size, BATCH_CHARACTERS)), notes


def _narrowed(engine: Engine, dtype: np.dtype[Any]) -> Engine:
    """Batch by batch, so that a shard's ids are never all held as uint32."""

    def run(texts: Sequence[str]) -> Ragged:
        values, offsets = engine(texts)
        return Ragged(values.astype(dtype, copy=False), offsets)

    return run


def repays_loading(texts: Sequence[str]) -> bool:
    """Whether this process has been given enough text, with these, for fastokens to save time."""
    global _characters_seen
    if _characters_seen <= FEW_CHARACTERS:
        _characters_seen += sum(map(len, texts))
    return _characters_seen > FEW_CHARACTERS


def run_fast(
    quick: Engine, reference: Engine, texts: Sequence[str], batch_size: int, notes: list[str]
) -> Ragged | None:
    """The ids after their spot check. None, with a line in `notes`, if fastokens failed."""
    try:
        ids = _run(quick, _batches(texts, batch_size, FAST_CHARACTERS))
    except BaseException as error:  # a panic in Rust is no Exception
        if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
            raise
        notes.append(f"the fast tokenizer failed on some text ({first_line(error)}); the reference redid it")
        return None
    _spot_check(quick, reference, texts, ids)
    return ids


def _run(engine: Engine, batches: Iterator[Sequence[str]]) -> Ragged:
    parts = []
    for batch in batches:
        # A long text ends its batch, so only the last can be one.
        if len(batch[-1]) <= LONG:
            parts.append(engine(batch))
            continue
        if batch[:-1]:
            parts.append(engine(batch[:-1]))
        ids = encode_long(lambda text: engine([text]).values, batch[-1])
        parts.append(Ragged(ids, offsets_of([len(ids)])))
    return Ragged.join(parts, np.uint32)


def _batches(texts: Sequence[str], size: int, characters: int) -> Iterator[Sequence[str]]:
    """A batch ends with its `size`th text, or with the one that brings it to `characters`."""
    offsets = list(accumulate(map(len, texts), initial=0))
    start = 0
    while start < len(texts):
        stop = min(start + size, bisect_left(offsets, offsets[start] + characters))
        yield texts[start:stop]
        start = stop


def _spot_check(quick: Engine, reference: Engine, texts: Sequence[str], ids: Ragged) -> None:
    """Redo a stretch of the text with the reference, at a position that the shard's content picks."""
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
            raise Disagreement(_disagreed(text))
        if (budget := budget - len(text)) <= 0:
            return


def _disagreed(text: str) -> str:
    return f"the fast tokenizer disagreed with the reference on {text[:60]!r}"


@lru_cache(maxsize=LOADED)
def _fast(folder: str, sha256: str, formatted: bool) -> tuple[Engine | None, str | None]:
    return fast_engine(read_definition(folder), _text_tokenizer(folder, sha256, formatted))


def fast_engine(
    definition: str, reference: Any, tokens: Collection[str] = ()
) -> tuple[Engine | None, str | None]:
    """fastokens if it agrees with a `tokenizers.Tokenizer` on the awkward strings, else why it is not used.

    The probes hold these `tokens`, and up to 256 of the added ones.
    """
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    probed = dict.fromkeys([*tokens, *added[:: len(added) // 256 + 1]])
    probes = [*AWKWARD, *(f"a{token} {token}\n{token}b" for token in probed)]
    probes += [token + text + token for token, text in zip(cycle(tokens), AWKWARD, strict=False)]
    try:
        rewritten, adapted = equivalent(definition, reference)
        quick = adapted(_fastokens(rewritten.decode(), reference.encode_special_tokens))
        got, wanted = quick(probes), reference_engine(reference)(probes)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        return None, f"the fast tokenizer cannot run this one ({first_line(error)[:90]}); using the reference"
    for index, probe in enumerate(probes):
        if not np.array_equal(got.entry(index), wanted.entry(index)):
            return None, f"{_disagreed(probe)}; using the reference"
    return quick, None


def _fastokens(definition: str, special_as_text: bool) -> Engine:
    # It is as fast as the text can be read on one thread, and its idle threads spin.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(definition)

    def run(texts: Sequence[str]) -> Ragged:
        ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=special_as_text)
        return Ragged(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))

    return run


@lru_cache(maxsize=LOADED)
def _text_tokenizer(folder: str, sha256: str, formatted: bool) -> Any:
    """The reference. `sha256` only keys the cache."""
    if formatted:
        return from_definition(read_definition(folder))
    tokenizer = from_definition(hide_special_pieces(read_definition(folder)))
    tokenizer.encode_special_tokens = True
    return tokenizer


def reference_engine(tokenizer: Any) -> Engine:
    batch = tokenizer.encode_batch_fast
    return lambda texts: Ragged.of([row.ids for row in batch(texts, add_special_tokens=False)], np.uint32)


@lru_cache(maxsize=LOADED)
def _reference(backend: Backend, path: str, sha256: str, formatted: bool) -> Engine:
    if backend == "tokenizers" or (backend == "tiktoken" and formatted):
        return reference_engine(_text_tokenizer(path, sha256, formatted))
    if backend == "function":
        return _checked(import_function(path), path)
    if backend == "tiktoken":
        ordinary = encoding_of(read_definition(path)).encode_ordinary
        return lambda texts: Ragged.of([ordinary(text) for text in texts], np.uint32)
    official = auto_tokenizer(path, trust=True)  # `resolve` has refused it unless it was trusted
    options = {"add_special_tokens": False, "split_special_tokens": not formatted, "verbose": False}
    return lambda texts: Ragged.of([official.encode(text, **options) for text in texts], np.uint32)


def _checked(function: Callable[[str], Sequence[int]], name: str) -> Engine:
    limit = getattr(function, "vocab_size", 2**31 - 1)

    def run(text: str) -> Any:
        try:
            ids = np.asarray(function(text))
        except Exception as error:
            raise UserError(f"{name} failed on {text[:60]!r}: {error!r}") from error
        in_range = not ids.size or (ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < limit)
        if ids.ndim != 1 or not in_range:
            raise UserError(f"{name} must return a list of ids from 0 to {limit - 1}, also for {text[:60]!r}")
        return ids

    return lambda texts: Ragged.of([run(text) for text in texts], np.uint32)


LONG = 2**21  # characters; a shorter text is tokenised whole
STRETCH = 2**18
CONTEXT = 512

_GAP = re.compile(r"(?<=\S)\s(?=\S)")


def encode_long(encode: Callable[[str], Array], text: str) -> Array:
    """The ids of `encode(text)`. A text without white space is still tokenised whole."""
    parts: list[Array] = []
    start = skipped = 0  # where the next stretch's context starts, and that context's tokens
    for near in range(STRETCH, len(text) - CONTEXT, STRETCH):
        for gap in itertools.islice(_GAP.finditer(text, near, near + STRETCH // 2), 16):
            before = encode(text[gap.start() - CONTEXT : gap.start()])
            across = encode(text[gap.start() - CONTEXT : gap.start() + CONTEXT])
            if np.array_equal(across[: len(before)], before):
                parts.append(encode(text[start : gap.start()])[skipped:])
                start, skipped = gap.start() - CONTEXT, len(before)
                break
    return np.concatenate([*parts, encode(text[start:])[skipped:]])


class Tokenised(NamedTuple):
    ids: Ragged  # uint16 where the vocabulary fits, else uint32
    cut: Array  # int64 (N,): the tokens that each text lost
    notes: list[str]


def tokenise_texts(
    loadable: Loadable,
    texts: Sequence[str],
    max_len: int | None = None,
    *,
    fast: bool = True,
    batch_size: int = BATCH_SIZE,
    formatted: bool = False,
) -> Tokenised:
    """Each text's start, between the BOS and EOS that the tokenizer itself adds, in at most `max_len` ids."""
    tokenizer = loadable.tokenizer
    if formatted and tokenizer.adds_own_eos:  # after which no white space can stay
        eos = tokenizer.special_tokens["eos_token"]
        texts = [text.rstrip() if text.rstrip().endswith(eos) else text for text in texts]
    unread = {}  # the tokens of each very long text's rest
    if max_len is not None and max(map(len, texts), default=0) > LONG:
        texts = list(texts)
        for at in (at for at, text in enumerate(texts) if _has_no_gaps(text)):
            texts[at], unread[at] = _enough(loadable, texts[at], max_len, formatted)
    ids, notes = encode(loadable, texts, fast, batch_size, formatted)
    if formatted:
        ids = _without_ends(ids, tokenizer.head, tokenizer.tail)
    cut = np.zeros(len(texts), np.int64)
    if max_len is not None:
        kept = np.minimum(ids.lengths, max_len - len(tokenizer.head) - len(tokenizer.tail))
        cut = ids.lengths - kept
        cut[list(unread)] += np.array(list(unread.values()), np.int64)
        ids = Ragged(ids.values[ranges(ids.offsets[:-1], kept)], offsets_of(kept))
    for token in reversed(tokenizer.head):
        ids = Ragged(np.insert(ids.values, ids.offsets[:-1], token), offsets_of(ids.lengths + 1))
    for token in tokenizer.tail:
        ids = ids.append(token, np.ones(len(texts), bool))
    return Tokenised(ids, cut, notes)


def _has_no_gaps(text: str) -> bool:
    """Whether `encode_long` would have to take a very long stretch of it whole."""
    return any(not _GAP.search(text, start, start + LONG) for start in range(0, len(text) - LONG, LONG))


def _enough(loadable: Loadable, text: str, max_len: int, formatted: bool) -> tuple[str, int]:
    """A start whose first `max_len` ids stay the same if it is doubled, and about how many follow it."""
    size = max(STRETCH // 16, 8 * max_len)
    while 2 * size < len(text):
        ids, _ = encode(loadable, [text[:size], text[: 2 * size]], False, 1, formatted)
        if ids.lengths[0] > 2 * max_len and np.array_equal(ids.entry(0)[:max_len], ids.entry(1)[:max_len]):
            return text[: 2 * size], int(ids.lengths[1]) * (len(text) - 2 * size) // (2 * size)
        size *= 4
    return text, 0


def _without_ends(ids: Ragged, head: tuple[int, ...], tail: tuple[int, ...]) -> Ragged:
    """Without the BOS and the EOS that a text spells, where the tokenizer adds them anyway."""
    starts, stops, padded = ids.offsets[:-1], ids.offsets[1:], np.append(ids.values, 0)
    for token in head:
        starts = starts + ((starts < stops) & (padded[starts] == token))
    for token in reversed(tail):
        stops = stops - ((starts < stops) & (padded[stops - 1] == token))
    return Ragged(ids.values[ranges(starts, stops - starts)], offsets_of(stops - starts))


def tokenise_pair(
    loadable: Loadable, texts: Sequence[str], max_len: int | None, formatted: bool
) -> tuple[Array, Array, int]:
    """One text or two as a classifier takes them: the ids, their token types, and the tokens that were cut.

    As in transformers, the longer text is cut first.
    """
    tokenizer = loadable.tokenizer
    if tokenizer.backend != "tokenizers":
        raise UserError(
            "tokenise.tokenizer: a pair of texts needs a tokenizer with a tokenizer.json; name one"
        )
    reference = _text_tokenizer(loadable.place, tokenizer.sha256, formatted)
    if formatted:
        head, tail = ("".join(map(reference.id_to_token, ids)) for ids in (tokenizer.head, tokenizer.tail))
        texts = [text.removeprefix(head).removesuffix(tail) for text in texts]
    encoding = whole = reference.encode(*texts)
    if max_len is not None and len(whole) > max_len:
        if max_len <= (added := reference.num_special_tokens_to_add(len(texts) == 2)) + 1:
            raise UserError(
                f"text_max_len: the tokenizer itself adds {added} tokens; allow at least {added + 2}"
            )
        reference.enable_truncation(max_len)
        try:
            encoding = reference.encode(*texts)
        finally:
            reference.no_truncation()
    return np.array(encoding.ids, np.int64), np.array(encoding.type_ids, np.uint8), len(whole) - len(encoding)
