"""The split that a source itself gives a record: by a field's value, a file's name or a folder's.

Each function returns an index into SPLITS, or -1 if the name says nothing.
"""

import posixpath
import re
from collections.abc import Iterable
from functools import lru_cache

from tokloom.sources.layout import is_image, stem_and_suffix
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
# What a folder's name may hold besides its split, as in test_set, val_images or LibriSpeech's dev-clean.
_FILLERS = {"split", "set", "data", "dataset", "files", "image", "images", "img", "imgs", "clean", "other"}


@lru_cache(maxsize=256)
def split_of_value(value: str) -> int:
    words = _words(value)
    named = _named(words)
    return named if named >= 0 or not words else _WORDS.get(words[0], -1)


def split_of_file(file: str, *, titled: bool = False) -> int:
    """By its own name, or else by its folders'.

    A `titled` file may be named for its subject, as `test_of_time.txt` is, so only its last word counts.
    """
    stem = posixpath.basename(file)[: len(stem_and_suffix(file)[0])]
    words = [] if is_image(file) else [word for word in _words(stem) if word != "of"]
    words = words[-1:] if titled else words
    by_name = _named(words)
    if by_name > TRAIN or (by_name == TRAIN and "train" in words):
        return by_name
    by_folder = _of_folders(file.split("/")[:-1])
    return by_folder if by_folder >= 0 else by_name


def _of_folders(folders: Iterable[str]) -> int:
    """val or test at any depth holds a record out. Otherwise the innermost name decides, as in dev/train/."""
    split = -1
    for folder in folders:
        words = [word for word in _words(re.sub("(?i)(images?|imgs?)$", "", folder)) if word not in _FILLERS]
        if all(word in _WORDS for word in words) and (named := _named(words)) >= 0:
            if any(_USUAL.get(word, TRAIN) != TRAIN for word in words):
                return named
            split = named
    return split


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[ _-]out", r"\1out", spaced))


def _named(words: list[str]) -> int:
    """train_val names no one split. Of two held-out ones, as in test-dev, the later counts."""
    if usual := {_USUAL[word] for word in words if word in _USUAL}:
        return -1 if TRAIN in usual and len(usual) > 1 else max(usual)
    return max((_OTHER[word] for word in words if word in _OTHER), default=-1)


def family(file: str) -> str:
    """What the names of one data set's shards and splits have in common."""
    words = _words(re.sub(r"\b[0-9a-f]{16,}\b", "", file.lower()))
    return " ".join(word for word in words if word not in _WORDS and word not in ("of", "gz", "zst"))
