"""What the manifests of `tokenise/` and `pack/` say. `inputs` holds the digests of the stores before them."""

from msgspec import Struct

from tokloom.core.settings import PackSettings, RowSettings
from tokloom.dataset.vocabulary import Vocabulary
from tokloom.store.ledger import Reason

USEFUL_PASSES = 4  # Muennighoff and others (2023), Scaling Data-Constrained Language Models


class SplitRows(Struct, frozen=True):
    rows: int
    tokens: int
    positions: int  # with the padding


class MixShare(Struct, frozen=True):
    """What `pack.mix`, `pack.repeat` and `pack.max_tokens` did to one source."""

    source: str
    share: float
    repeated: int
    left_out: int
    passes: float | None = None  # its tokens in the rows, over those that it has; the first release had none

    def line(self, settings: PackSettings) -> str:
        key = "mix" if settings.mix else "repeat" if settings.repeat else "max_tokens"
        passes = "" if self.passes is None else f", {self.passes:g} pass{'es' * (self.passes != 1)}"
        return (
            f"pack.{key} gives {self.source} {self.share:.1%} of the training tokens: "
            f"{self.repeated:,} repeated, {self.left_out:,} left out{passes}"
        )


class PackMeta(Struct, frozen=True):
    settings: RowSettings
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

    def overused(self) -> list[tuple[str, str]]:
        """For each source that is repeated too often to help: the finding, and the key to lower."""
        key = "pack.max_tokens" if self.settings.max_tokens else "pack.mix"
        if self.settings.repeat:
            key = "pack.repeat"
        advice = f"passes beyond {USEFUL_PASSES} teach little"
        overused = [share for share in self.mix if share.passes and share.passes > USEFUL_PASSES]
        return [(f"{share.source} is seen {share.passes:g} times, and {advice}", key) for share in overused]
