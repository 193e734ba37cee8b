"""A classification's classes, in an order that depends on neither the order of the records nor the sample."""

import re

from tokloom.core.errors import UserError
from tokloom.curation.catalogue import Catalogue
from tokloom.sources.source import Source
from tokloom.store.record import class_name

MOST_CLASSES = 100_000


def classes_of(catalogue: Catalogue, sources: list[Source]) -> tuple[str, ...]:
    """By id; none if the labels are scores. Numbers are their own ids, and names are sorted.

    The order that a table declares for its classes comes first.
    """
    firsts: dict[tuple[type, object], int] = {}  # True equals 1, so each label is there with its type
    for entry in catalogue.entries:
        for label, row in entry.summary["labels"]:
            firsts.setdefault((type(label), label), entry.span.start + row)
    types, labels = {kind for kind, _ in firsts}, [label for _, label in firsts]
    names = {class_name(label) for label in labels}  # type: ignore[arg-type]
    declared = next((source.classes for source in sources if source.classes), ())
    if names and names <= set(declared):
        return declared
    if {str, float} <= types:
        (_, name), record = next(item for item in firsts.items() if item[0][0] is str)
        raise UserError(
            f"{catalogue.origin(record)}: the label {str(name)[:40]} is a name, but others are scores; "
            "fix it, or leave such records out with filter.where"
        )
    if float in types or not labels:
        return ()
    if types != {int}:
        return tuple(sorted(names, key=_natural))
    numbers = sorted(map(int, names))
    if numbers in ([-1, 1], [-1, 0, 1]):
        return tuple(map(str, numbers))
    if numbers[0] < 0:
        raise UserError(
            f"{catalogue.origin(firsts[int, numbers[0]])}: the label {numbers[0]} is no class's id, and "
            'often marks a record without a label; leave such records out with filter.where: ["label >= 0"]'
        )
    return tuple(map(str, range(numbers[-1] + 1) if numbers[-1] < MOST_CLASSES else numbers))


def _natural(name: str) -> list[tuple[int, str]]:
    """So that `2 stars` comes before `10 stars`."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split("([0-9]+)", name)]
