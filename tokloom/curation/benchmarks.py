"""A benchmark for `filter.decontaminate`, as an index of the runs of words that are evidence of a copy.

It may have any format that a source may. Each field of an item counts by itself, without the sentences that
many items have. What is left are its *passages*. A long one gives its n-grams, but for those that mostly hold
words which many items have. A short question, and a passage that fills in a template, count as a whole.
"""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import RecordError, UserError, plural
from tokloom.core.terminal import log
from tokloom.curation.common import bucket_edges, distinct_keys, frequent
from tokloom.curation.words import BATCH_CHARACTERS, HAN, KANA, SPACE, THAI, Words, words_of
from tokloom.files.storage import sha256
from tokloom.runner.cache import Output, Result, Task
from tokloom.runner.executors import check_fits
from tokloom.runner.runner import Runner
from tokloom.sources.chunks import chunk_rows, cut, place_of
from tokloom.sources.detect import probe_file
from tokloom.sources.fields.names import NAMES, plain_name, speaker
from tokloom.sources.fields.paths import leaves
from tokloom.sources.listing import Sizes, listing
from tokloom.sources.options import ERROR, ReadOptions, SourceFile, is_about, is_image
from tokloom.store.arrays import Array, is_in_sorted, offsets_of, ranges
from tokloom.store.tables import column

# A run is measured in tenths of a word. A character of a script without spaces counts for less than a word.
WEIGHTS = {HAN: 6, KANA: 6, THAI: 3}
NGRAM, SHORTEST = 120, 36  # 12 words, as in datatrove, and 4
ANCHOR = 4  # the first words of a whole, by which the places to try it are found
MANY = 5  # items; or more than half of fewer than ten
BUCKETS = 16
KEY_MEMORY = 30  # bytes, while the index is made
EXCERPT = 300  # characters
ITEMS, ANCHORS = "items.arrow", "anchors.npy"

_QUESTIONS = {*" ".join(NAMES["prompt"]).split(), "q", "stem", "questions", "turns"}
_ANSWERS = re.compile(
    r"answer|choice|option|label|target|solution|output|response|ending|explanation|^[a-e]$"
)
# Inside a word. A copy may have dropped it or kept it, so both forms are looked for.
_PUNCTUATION = re.compile(r"(?<=[0-9A-Za-z\xc0-\u052f])['’.,_-](?=[0-9A-Za-z\xc0-\u052f])")
_STOPS, _ALWAYS_STOPS = list(map(ord, ".?!:")), list(map(ord, "\n。"))


class Item(NamedTuple):
    place: str
    fields: list[tuple[str, bool]]  # each text, and whether it is a question


def benchmark_files(data: str, name: str) -> Sizes:
    try:
        given, sizes = listing(data, name)
    except UserError as error:
        raise UserError(f"filter.decontaminate: {error}") from None
    return {file: sizes[file] for file in sizes if given == "file" or not (is_image(file) or is_about(file))}


def benchmark_paths(data: str, names: Sequence[str]) -> set[str]:
    """The real paths of their files, since a source may reach one through a link."""
    return {os.path.realpath(f"{data}/{file}") for name in names for file in benchmark_files(data, name)}


def index_benchmarks(runner: Runner, data: str, names: Sequence[str]) -> list[Result]:
    results, limit = list[Result](), runner.runtime.max_memory_gb
    for name in names:
        sizes = benchmark_files(data, name)
        task = Task({file: sha256(f"{data}/{file}") for file in sizes}, (data, name, sizes, limit))
        results += runner.map(runner.cached(index_benchmark, "sample"), [task])
        items, short = results[-1].shard.entries, results[-1].shard.summary["short"]
        if short == items:
            raise UserError(
                f"filter.decontaminate: no item of {name} has 4 words of its own, so it would "
                "match nothing; take it out, or match its items in a step of filter.steps"
            )
        if short:
            log.warning(
                f"filter.decontaminate: {short:,} of {plural(items, 'item')} in {name} have fewer than "
                "4 words of their own, and match nothing"
            )
    return results


def _ngrams(words: Words) -> tuple[Array, Array, Array]:
    """The weight before each word, and where each n-gram starts and stops."""
    by_class = np.array([WEIGHTS.get(kind, 10) for kind in range(THAI + 1)])
    weights = offsets_of(by_class[words.classes[words.starts]])
    stops = weights.searchsorted(weights[:-1] + NGRAM)
    starts = np.flatnonzero(stops <= np.repeat(words.hashes.offsets[1:], words.hashes.lengths))
    return weights, starts, stops[starts]


class _Batch:
    """The fields of some items, and their sentences. A position is that of a word among all of these."""

    def __init__(self, fields: list[tuple[int, str, bool]]) -> None:
        words = self.words = words_of([text for _, text, _ in fields], by_characters=True)
        self.items = np.array([item for item, _, _ in fields], np.uint32)  # of each field
        self.are_questions = np.array([is_question for _, _, is_question in fields], bool)
        self.field_of = np.repeat(np.arange(len(fields)), words.hashes.lengths)
        is_stop = np.isin(words.points, _STOPS) & np.append(words.classes[1:] == SPACE, True)
        stops = np.flatnonzero(is_stop | np.isin(words.points, _ALWAYS_STOPS))
        self.edges = np.unique(np.append(0, words.starts.searchsorted(stops)))
        self.sentences = words.windows.of(self.edges[:-1], self.edges[1:])
        self.weights, self.starts, self.stops = _ngrams(words)
        self.ngrams = words.windows.of(self.starts, self.stops)

    def counted(self) -> Array:
        """Its sentences and n-grams, once for each item that has them."""
        owners = self.items[self.field_of[np.append(self.edges[:-1], self.starts)]]
        return distinct_keys(np.append(~self.sentences, self.ngrams), owners)

    def evidence(self, shared: Array) -> tuple[Array, Array, Array]:
        """Its keys, the item of each, and uint64 (2, n): each whole's anchor and its number of words."""
        windows, count = self.words.windows, len(self.field_of)
        is_own = np.repeat(~is_in_sorted(~self.sentences, shared), np.diff(self.edges))
        is_common = is_in_sorted(self.ngrams, shared)
        covers = np.bincount(self.starts[is_common], minlength=count + 1) - np.bincount(
            self.stops[is_common], minlength=count + 1
        )
        before_own, before_free = offsets_of(is_own), offsets_of(np.cumsum(covers)[:count] == 0)
        sizes = self.stops - self.starts
        is_valid = before_own[self.stops] - before_own[self.starts] == sizes
        is_valid &= 2 * (before_free[self.stops] - before_free[self.starts]) >= sizes

        cuts = np.union1d(self.words.hashes.offsets, np.flatnonzero(np.diff(is_own)) + 1)
        starts, stops = cuts[:-1][is_own[cuts[:-1]]], cuts[1:][is_own[cuts[:-1]]]
        fields, lengths = self.field_of[starts], stops - starts
        weights = self.weights[stops] - self.weights[starts]
        is_long = weights >= NGRAM
        is_template = is_long & (before_free[stops] - before_free[starts] < lengths)
        longest = np.zeros(len(self.items), np.int64)
        np.maximum.at(longest, fields, lengths)
        asks = offsets_of(self.words.points == ord("?"))
        has_mark = asks[np.append(self.words.starts, len(asks) - 1)[stops]] > asks[self.words.starts[starts]]
        is_question = self.are_questions[fields] & (has_mark | (lengths == longest[fields]))
        is_whole = is_template | (is_question & ~is_long & (weights >= SHORTEST))
        starts, stops = starts[is_whole], stops[is_whole]
        keys = np.append(self.ngrams[is_valid], windows.of(starts, stops))
        items = self.items[self.field_of[np.append(self.starts[is_valid], starts)]]
        keys, firsts = np.unique(keys, return_index=True)
        anchors = np.array([windows.of(starts, starts + ANCHOR), (stops - starts).astype(np.uint64)])
        return keys, items[firsts], anchors


def _batches(items: Iterator[Item], shown: list[bytes] | None = None) -> Iterator[_Batch]:
    """An item that is there twice counts once. `shown` gets each one's place and start."""
    fields, size, seen = list[tuple[int, str, bool]](), 0, set[int]()
    for place, texts in items:
        if (key := xxh3_64_intdigest(repr(texts).encode(errors="replace"))) in seen:
            continue
        for text, is_question in texts:
            forms = dict.fromkeys([text, _PUNCTUATION.sub("", text)])
            fields += [(len(seen), form, is_question) for form in forms]
            size += sum(map(len, forms)) + 1
        seen.add(key)
        if shown is not None:
            start = " | ".join(text[:EXCERPT] for text, _ in sorted(texts, key=lambda field: not field[1]))
            shown.append(f"{place}: {start[:EXCERPT]}".encode(errors="replace"))
        if size >= BATCH_CHARACTERS:
            yield _Batch(fields)
            fields, size = [], 0
    if fields:
        yield _Batch(fields)


def index_benchmark(data: str, name: str, sizes: Sizes, limit_gb: float) -> Output:
    """It reads the files twice: for what many items share, and then for the rest."""

    def items() -> Iterator[Item]:
        return (item for file, size in sizes.items() for item in _items(data, file, size))

    def check(needed: int) -> None:
        check_fits(needed, limit_gb, f"filter.decontaminate: {name}", "give it as several smaller benchmarks")

    check(4 * sum(sizes.values()))
    shown, counted, total = list[bytes](), list[Array](), 0
    for batch in _batches(items(), shown):
        counted.append(np.sort(batch.counted()))
        check((total := total + KEY_MEMORY * len(counted[-1])) + 2 * EXCERPT * len(shown))
    least = min(MANY, max(len(shown) // 2 + 1, 2))
    shared = np.concatenate(
        [frequent(np.sort(keys), least) for (keys,) in _by_bucket([(keys,) for keys in counted])]
    )
    files: dict[str, Any] = {ITEMS: pa.Table.from_arrays([column(shown, pa.large_string())], ["item"])}
    has_evidence = np.zeros(len(shown), bool)
    del counted, shown

    parts, anchors = list[tuple[Array, ...]](), [np.empty((2, 0), np.uint64)]
    for batch in _batches(items()):
        keys, owners, wholes = batch.evidence(shared)
        parts.append((keys, owners))
        anchors.append(wholes)
        has_evidence[owners] = True
    for at, (keys, owners) in enumerate(
        _by_bucket(parts or [(np.empty(0, np.uint64), np.empty(0, np.uint32))])
    ):
        files[f"keys{at}.npy"], firsts = np.unique(keys, return_index=True)
        files[f"owners{at}.npy"] = owners[firsts]
    files[ANCHORS] = np.unique(np.hstack(anchors), axis=1)
    summary = {"short": int(np.count_nonzero(~has_evidence))}
    return Output(len(has_evidence), files, summary)


def _by_bucket(parts: list[tuple[Array, ...]]) -> Iterator[list[Array]]:
    """The columns of each range of keys. Each part's first column holds its keys, rising."""
    parts = parts or [(np.empty(0, np.uint64),)]
    edges = [bucket_edges(part[0], BUCKETS) for part in parts]
    for at in range(BUCKETS):
        pieces = [
            [values[own[at] : own[at + 1]] for values in part] for part, own in zip(parts, edges, strict=True)
        ]
        yield list(map(np.concatenate, zip(*pieces, strict=True)))


def matches_in(index: Result, words: Words) -> Iterator[tuple[int, int, int, int]]:
    """For each of these texts that holds evidence: its number, the first word, how many, and the item."""
    ends = np.repeat(words.hashes.offsets[1:], words.hashes.lengths)  # of each word's text
    anchors, sizes = index.read(ANCHORS)
    starts = np.flatnonzero(is_in_sorted(opening := words.windows.all(ANCHOR), anchors))
    first, last = (anchors.searchsorted(opening[starts], side) for side in ("left", "right"))
    starts = np.repeat(starts, last - first)
    starts, stops = np.hstack(
        [_ngrams(words)[1:], [starts, starts + sizes[ranges(first, last - first)].astype(np.int64)]]
    )
    starts, stops = starts[fits := stops <= ends[starts]], stops[fits]
    keys = words.windows.of(starts, stops)
    order, items = np.argsort(keys), np.full(len(keys), -1)  # rising keys are found several times as fast
    for at, (low, high) in enumerate(pairwise(bucket_edges(keys[order], BUCKETS))):
        known = index.read(f"keys{at}.npy")
        if len(hits := order[low:high][is_in_sorted(keys[order[low:high]], known)]):
            items[hits] = index.read(f"owners{at}.npy")[known.searchsorted(keys[hits])]
    hits = np.flatnonzero(items >= 0)
    hits = hits[np.argsort(starts[hits], kind="stable")]
    texts, firsts = np.unique(words.hashes.offsets.searchsorted(starts[hits], "right") - 1, return_index=True)
    for text, hit in zip(texts.tolist(), hits[firsts].tolist(), strict=True):
        yield (
            text,
            int(starts[hit] - words.hashes.offsets[text]),
            int(stops[hit] - starts[hit]),
            int(items[hit]),
        )


def _items(data: str, file: str, size: int) -> Iterator[Item]:
    entry = probe_file(data, SourceFile(file, size, ReadOptions(text_only=True)), fields=False).entry
    # MMLU's files have no header, so what was taken for one may be a question.
    if entry.options.has_cells and any(len(name.split()) >= 4 for name in entry.options.columns):
        yield Item(f"{file}:1", _fields(dict(enumerate(entry.options.columns))))
    count = 0
    for chunk in cut(data, entry):
        for line, row in chunk_rows(chunk):
            place = place_of(chunk, line) if entry.options.numbered else f"{file}[{count}]"
            if isinstance(row, RecordError) or (isinstance(row, dict) and ERROR in row):
                reason = row[ERROR] if isinstance(row, dict) else row
                raise UserError(f"{place}: {reason}; fix it, since filter.decontaminate would miss it")
            lines = row.splitlines() if isinstance(row, str) else []
            if 2 * sum(one.rstrip().endswith(("?", "？")) for one in lines) > sum(map(bool, lines)) > 1:
                yield from (
                    Item(place_of(chunk, line + at), [(one, True)]) for at, one in enumerate(lines) if one
                )
            else:
                yield Item(place, _fields(row))
            count += 1


def _fields(row: Any) -> list[tuple[str, bool]]:
    """All of a row's strings. Its questions are known by their names, and else by their marks or length."""
    texts, named, others = list[str](), list[int](), list[int]()
    for path, leaf in leaves(row):
        if isinstance(leaf, str):
            keys = [plain_name(key) for key in path if isinstance(key, str) and len(key) < 40]
            holder = row
            for key in path[:-1]:
                holder = holder[key]
            role = speaker(holder)
            if role == "user" or (not role and not _QUESTIONS.isdisjoint(keys[-1:])):
                named.append(len(texts))
            elif not role and not any(map(_ANSWERS.search, keys)):
                others.append(len(texts))
            texts.append(leaf)
    marked = [at for at in others if "?" in texts[at] or "？" in texts[at]]
    wordy = [at for at in others if " " in texts[at] or not texts[at].isascii()]
    questions = set(named + marked or sorted(wordy, key=lambda at: len(texts[at]))[-1:])
    return [(text, at in questions) for at, text in enumerate(texts)]
