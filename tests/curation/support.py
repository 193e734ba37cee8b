import random
import re

from tests.pipeline.test_sample import Sampled
from tests.runs import read_jsonl, write_jsonl

VOCABULARY = [
    f"{a}{b}{c}" for a in "bdfgklmnprst" for b in ("a", "ee", "i", "oo", "u") for c in "bdgklmnprst"
]


def prose(seed, words=120):
    return " ".join(random.Random(seed).choices(VOCABULARY, k=words))


def shingles(text):
    """Word 5-grams in plain Python, for texts without Han characters or combining marks."""
    words = re.findall(r"[^\W_]+", text.casefold())
    return set(zip(*(words[at:] for at in range(5)), strict=False))


def jaccard(first, second):
    return len(first & second) / max(len(first | second), 1)


class Curated(Sampled):
    """The sample stage on these rows, of which a string is a document."""

    def __init__(self, tmp_path, rows=None, **keys):
        if rows is not None:
            rows = [{"text": row} if isinstance(row, str) else row for row in rows]
            write_jsonl(tmp_path / "data/rows.jsonl", rows)
        super().__init__(tmp_path, **{"source": "rows.jsonl", **keys})
        self.filtered = read_jsonl(tmp_path / "out/sample/filtered.jsonl")
        self.duplicates = read_jsonl(tmp_path / "out/sample/duplicates.jsonl")
        self.reasons = {row["line"]: row["reason"] for row in self.filtered}
        self.repeats = {row["line"]: row["repeats"]["line"] for row in self.duplicates}
        self.texts = [record["text"] for record in self.records]
        self.splits = {record["line"]: record["split"] for record in self.records}
        assert (
            len(self.filtered)
            == self.counts["filtered"]
            == sum(one["count"] for one in self.meta["filtered"])
        )
        assert len(self.duplicates) == self.counts["duplicates"]
