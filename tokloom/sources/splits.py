"""The split that a source itself gives a record: by a field's value, a file's name or a folder's.

A name makes a split only where it clearly is one: as a whole (`test-00001-of-00004.parquet`, `dev/`), or
beside a name that differs only in being train (`wiki.valid.raw` and `wiki.train.raw`). A split is an index
into SPLITS, or -1 where a name says nothing.
"""

import posixpath
import re
from collections.abc import Iterator
from functools import cache, lru_cache

from tokloom.files import storage
from tokloom.media.modalities import kind_of_file
from tokloom.sources.options import TEXT_SUFFIXES, stem_and_suffix
from tokloom.store.record import TEST, TRAIN, VAL

_USUAL = {"train": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST}
# These are ordinary words too, as in training_manual_test.jsonl, so a usual one beside them wins.
_OTHER = {
    **dict.fromkeys(("training", "trainset", "restval"), TRAIN),
    **dict.fromkeys(("dev", "devel", "development", "devset", "valset", "validset", "minival"), VAL),
    **dict.fromkeys(("eval", "evaluation", "evalset", "holdout", "heldout"), VAL),
    **dict.fromkeys(("testing", "testset", "testdev", "devtest", "testmini", "testa", "testb"), TEST),
}
_WORDS = _USUAL | _OTHER
# What a whole name may hold besides its split, as in test_set, val_images or LibriSpeech's dev-clean.
_FILLERS = {
    *(
        "split",
        "set",
        "data",
        "dataset",
        "files",
        "image",
        "images",
        "img",
        "imgs",
        "video",
        "videos",
        "audio",
        "clean",
        "other",
    ),
    *("of", "shard", "part", "chunk", "zip"),
}
Context = tuple[tuple[str, ...], tuple[str, ...]]  # the words of a name before and after its split


@lru_cache(maxsize=256)
def split_of_value(value: str) -> int:
    words = _words(value)
    named = _named(words)
    return named if named >= 0 or not words else _WORDS.get(words[0], -1)


def mentioned_split(path: str) -> int:
    """The last split that a path mentions, however unclearly."""
    splits = (_named(_words(name)) for name in reversed(path.split("/")))
    return next((split for split in splits if split >= 0), -1)


def is_split_name(file: str) -> bool:
    return _stem(file).lower() in _USUAL


def mentions_held_out(file: str) -> bool:
    return any(_USUAL.get(word, TRAIN) != TRAIN for word in _words(_stem(file)))


class SplitNames:
    """Gives the files in one data folder their splits, and notes the names that held some out."""

    def __init__(self, data: str | None) -> None:
        """None is for the members of a tar, which come one by one, so that only a whole name counts."""
        self.held_out: dict[str, int] = {}  # by the path of a file or a folder
        self._data = data
        self._of_folders = cache(self._of_folders_once)
        self._siblings = cache(self._siblings_once)

    def split_of(self, file: str) -> int:
        """By its own name, or else by its folders'. A repository's test.py and test/ are no splits."""
        is_code = stem_and_suffix(file)[1] in TEXT_SUFFIXES
        path, split = file, -1
        if not (is_code or kind_of_file(file)):
            split = self._of_name(file, _stem(file), needs_sibling=False)
        if split < 0:
            path, split = self._of_folders(posixpath.dirname(file), is_code)
        if split > TRAIN:
            self.held_out[path] = split
        return split

    def _of_folders_once(self, folder: str, needs_sibling: bool) -> tuple[str, int]:
        """val or test at any depth holds a record out. Otherwise the innermost decides, as in dev/train/."""
        found, names = ("", -1), folder.split("/")
        for depth, name in enumerate(names, 1):
            path = "/".join(names[:depth])
            if (split := self._of_name(path, name, needs_sibling)) >= 0:
                found = f"{path}/", split
                if split != TRAIN and not _USUAL.keys().isdisjoint(_words(name)):
                    break
        return found

    def _of_name(self, path: str, name: str, needs_sibling: bool) -> int:
        words = _words(name)
        own = [word for word in words if word not in _FILLERS]
        if not needs_sibling and all(word in _WORDS for word in own):
            return _named(own)
        paired = [
            split
            for context, split in _readings(words)
            if (context, split != TRAIN) in self._siblings(posixpath.dirname(path))
        ]
        return max(paired, default=-1)

    def _siblings_once(self, folder: str) -> set[tuple[Context, bool]]:
        """Each reading of each name in a folder, and whether it is train."""
        names = [] if self._data is None else storage.names_in(f"{self._data}/{folder}".rstrip("/"))
        spellings = (spelling for name in names for spelling in (name, _stem(name)))
        return {(context, split == TRAIN) for name in spellings for context, split in _readings(_words(name))}


def _readings(words: list[str]) -> Iterator[tuple[Context, int]]:
    """Each way to take a word of a name for its split, or two words as in test-dev."""
    for start in range(len(words)):
        for stop in (start + 1, start + 2):
            taken = words[start:stop]
            if all(word in _WORDS for word in taken) and (split := _named(taken)) >= 0:
                yield (tuple(words[:start]), tuple(words[stop:])), split


def _stem(file: str) -> str:
    return posixpath.basename(file)[: len(stem_and_suffix(file)[0])]


def _words(name: str) -> list[str]:
    """Without numbers, and without the hashes in the names of the hub's shards."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    spaced = re.sub(r"(?<=[a-z])(?=images?$|imgs?$)|\b[0-9a-f]{16,}\b", "_", spaced)
    return re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[ _-]out", r"\1out", spaced))


def _named(words: list[str]) -> int:
    """train_val names no one split. Of two held-out ones, as in test-dev, the later counts."""
    if usual := {_USUAL[word] for word in words if word in _USUAL}:
        return -1 if TRAIN in usual and len(usual) > 1 else max(usual)
    return max((_OTHER[word] for word in words if word in _OTHER), default=-1)


def family(file: str) -> str:
    """What the names of one data set's shards and splits have in common."""
    words = _words(file.lower())
    return " ".join(word for word in words if word not in _WORDS and word not in ("of", "gz", "zst"))
