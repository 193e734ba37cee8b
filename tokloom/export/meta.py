"""What the manifest of an export says: of `export/FORMAT/`, or of the OUT of `tokloom tokenise`."""

from msgspec import Struct

from tokloom.core.wording import plural
from tokloom.store.ledger import Reason, UnusedField
from tokloom.store.record import SPLITS
from tokloom.text.tokenizer import Tokenizer


class SplitCounts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    documents: int | None = None
    rows: int | None = None  # of a pipeline's table, in place of documents
    tokens: int


class FormatMeta(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: str
    vocab_size: int
    splits: dict[str, SplitCounts] = {}  # those that have files
    dtype: str | None = None  # of a .bin file
    max_seq_length: int | None = None  # of a row that holds a document or a part of one
    compression: str | None = None
    mode: str | None = None  # Being-VL's
    records: dict[str, int] = {}  # by what became of them, where not all are in the files
    lines: dict[str, int] = {}  # of each JSON Lines file
    inputs: dict[str, str] = {}  # the digest of the pack store that it was made from

    def type_note(self) -> str:
        """The type of a .bin file's ids, and whether the usual reader takes it."""
        if self.dtype != "uint32":
            return f"ids as {self.dtype}" if self.dtype else ""
        reader = {"bin": "nanoGPT", "llmc": "llm.c"}[self.format]
        return (
            f"ids as uint32, since the vocabulary has {self.vocab_size:,}; stock {reader} reads only uint16, "
            "so it cannot read these files until its loader is changed"
        )

    def split_lines(self) -> list[str]:
        return [
            f"  {name}: {plural(split.documents or 0, 'document')}, {plural(split.tokens, 'token')}"
            for name, split in sorted(self.splits.items(), key=lambda item: SPLITS.index(item[0]))
        ]


class CorpusMeta(FormatMeta, frozen=True, kw_only=True):
    """With no stores beside it, the OUT of `tokloom tokenise` also says how it was made."""

    name: str  # the tokenizer's
    tokenizer: Tokenizer
    appended_eos: int | None
    val_share: float
    test_share: float
    own_splits: str | None = None
    seed: int
    found: dict[str, str]  # what was detected of the source, for people to read
    versions: dict[str, str]
    rejected: list[Reason]
    unused: list[UnusedField] = []
    skipped: int = 0  # files, which skipped.jsonl lists
    context: int | None = None  # the most tokens in a row of the loader, unless the user chose their number
