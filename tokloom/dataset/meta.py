"""What the manifests of `tokenise/` and `pack/` say. `inputs` holds the digests of the stores before them."""

from msgspec import Struct

from tokloom.core.settings import Objective, PackSettings
from tokloom.dataset.vocabulary import Vocabulary
from tokloom.store.ledger import Reason
from tokloom.text.findings import Tally
from tokloom.text.tokenizer import Tokenizer


class TokeniseMeta(Struct, frozen=True):
    tokenizer: Tokenizer
    name: str  # as the user gave it
    text_max_len: int | None
    prefix: str
    train_on: str
    versions: dict[str, str]
    inputs: dict[str, str]
    findings: list[Tally] = []  # what the chat template dropped, and what tokloom wrote itself
    objective: Objective = "next_token"
    passage_prefix: str = ""


class SplitRows(Struct, frozen=True):
    rows: int
    tokens: int
    positions: int  # with the padding


class MixShare(Struct, frozen=True):
    """What `pack.mix` did to one source."""

    source: str
    share: float
    repeated: int
    left_out: int


class PackMeta(Struct, frozen=True):
    settings: PackSettings
    batch_size: int
    seed: int
    vocabulary: Vocabulary
    rows: int
    tokens: int
    padding: float
    splits: dict[str, SplitRows]
    dropped: list[Reason]
    mix: list[MixShare]
    inputs: dict[str, str]
