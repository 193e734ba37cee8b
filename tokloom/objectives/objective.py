"""What an objective says about its records. The defaults suit one whose sequences each get a row."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tokloom.chat.findings import SequenceIds
from tokloom.core.errors import plural
from tokloom.core.settings import TokeniseSettings
from tokloom.store.arrays import Ragged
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


def count_records(kind: Kind, lengths: Ragged, fields: Iterable[dict[str, Any]]) -> dict[str, int]:
    return {"records": len(lengths.lengths)}


def list_figures(figures: Mapping[str, int]) -> str:
    return ", ".join(plural(count, name.removesuffix("s")) for name, count in figures.items())


class Objective(NamedTuple):
    # The names of the sequences in a record of this kind that has so many.
    roles: Callable[[Kind, int], list[str]]
    # A record's tokens with their loss masks, within the limits. It raises RecordError to drop the record.
    labels: Callable[[list[RecordSequence], list[SequenceIds], Limits], list[SequenceIds]] = as_tokenised
    # The loader's batch, from one for each role.
    batch: Callable[[dict[str, Tensors], Columns], Tensors] = by_role
    # What stands before the first plain text of a record, and before the others.
    prefixes: Callable[[TokeniseSettings, Profile], tuple[str, str]] = no_prefixes
    # Counts for the report, from some records' kind, their sequences' lengths and their kept fields.
    figures: Callable[[Kind, Ragged, Iterable[dict[str, Any]]], dict[str, int]] = count_records
    describe: Callable[[Mapping[str, int]], str] = list_figures
    fields: tuple[str, ...] = ()  # the keys of `source.fields` that it reads, besides image, split and group
    train_on: tuple[str, ...] = ("assistant",)  # the values of `tokenise.train_on` that it takes
    packs: bool = False  # a record is one sequence, which may share a row
    truncates: bool = True  # the tokenizer cuts each sequence at text_max_len; else `labels` decides
    is_supervised: bool = True  # its batches have labels and positions
    generates: bool = False  # a conversation ends with the generation prompt, and is padded on the left
    embeds: bool = False  # any kind of model will do, and a step holds no passage twice
