"""What an objective says about its records. The defaults suit one whose sequences each get a row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import plural
from tokloom.core.settings import TokeniseSettings
from tokloom.store.arrays import Array, Ragged
from tokloom.store.record import Kind, RecordSequence
from tokloom.tokenizer.profile import Profile

Tensors = dict[str, Any]  # a model's keyword arguments
Columns = Mapping[str, list[Any]]  # each kept field's values, one for each record


class Limits(NamedTuple):
    max_len: int | None
    eos: int | None  # None if the tokenizer has none, or ends each text with it by itself


def as_tokenised(sequences: list[RecordSequence], ids: list[SequenceIds], _: Limits) -> list[SequenceIds]:
    return ids


def by_role(roles: dict[str, Tensors], fields: Columns) -> Tensors:
    return roles


def no_prefixes(settings: TokeniseSettings, profile: Profile) -> tuple[str, str]:
    return "", ""


class Counted(NamedTuple):
    """Some records, for the report."""

    kind: Kind
    lengths: Ragged  # of each one's sequences, before truncation
    examples: Array  # that each gives
    fields: Iterable[dict[str, Any]]
    classes: tuple[str, ...]


def count_records(counted: Counted) -> dict[str, int]:
    return {"records": len(counted.examples)}


def one_example(sequences: list[RecordSequence], count: int) -> int:
    return 1


def all_sequences(count: int, examples: int, number: int) -> Sequence[int]:
    return range(count)


def list_figures(figures: Mapping[str, int]) -> str:
    return ", ".join(plural(count, name.removesuffix("s")) for name, count in figures.items())


class Objective(NamedTuple):
    # The names of the sequences in an example of this kind that has so many.
    roles: Callable[[Kind, int], list[str]]
    # A record's tokens with their loss masks, within the limits. It raises RecordError to drop the record.
    labels: Callable[[list[RecordSequence], list[SequenceIds], Limits], list[SequenceIds]] = as_tokenised
    # The loader's batch, from one for each role.
    batch: Callable[[dict[str, Tensors], Columns], Tensors] = by_role
    # What stands before the first plain text of a record, and before the others.
    prefixes: Callable[[TokeniseSettings, Profile], tuple[str, str]] = no_prefixes
    # How many examples a record gives, from its content and the number of its tokenised sequences.
    examples: Callable[[list[RecordSequence], int], int] = one_example
    # Which of a record's so many sequences, for so many examples, make up the example of this number.
    members: Callable[[int, int, int], Sequence[int]] = all_sequences
    figures: Callable[[Counted], dict[str, int]] = count_records
    describe: Callable[[Mapping[str, int]], str] = list_figures
    fields: tuple[str, ...] = ()  # the keys of `source.fields` that it reads, besides image, split and group
    train_on: tuple[str, ...] = ("assistant",)  # the values of `tokenise.train_on` that it takes
    models: tuple[str, ...] = ("decoder",)  # the kinds of model that it trains; empty for any
    packs: bool = False  # an example is one sequence, which may share a row
    joins: bool = False  # a record's two texts become one sequence, as for a cross-encoder
    truncates: bool = True  # the tokenizer cuts each sequence at text_max_len; else `labels` decides
    is_supervised: bool = True  # its tokens have labels
    is_causal: bool = True  # which are predicted from the tokens before them, so that the first has none
    generates: bool = False  # a conversation ends with the generation prompt, and is padded on the left
    embeds: bool = False  # a step holds no passage twice

    def stored_roles(self, kind: Kind, count: int, examples: int) -> list[str]:
        """For all of a record's sequences. Those of its later examples are numbered, as `positive_2` is."""
        first = self.members(count, examples, 0)
        roles = dict(zip(first, self.roles(kind, len(first)), strict=False))
        if not roles:
            return []
        if examples > 1:
            (varying,) = set(first) - set(self.members(count, examples, 1))
            roles |= {varying + number: f"{roles[varying]}_{number + 1}" for number in range(1, examples)}
        return [roles[at] for at in range(count)]

    def named(self, kind: Kind, sequences: list[RecordSequence]) -> list[str]:
        """The roles of a record's content."""
        return self.stored_roles(kind, len(sequences), self.examples(sequences, len(sequences)))
