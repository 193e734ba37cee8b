"""The main process's account of one source's fields, added up from the FieldLog of each piece."""

from collections import defaultdict
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from tokloom.core.errors import UserError
from tokloom.core.wording import nearest
from tokloom.sources.advice import Adviser
from tokloom.sources.fields import plain_name, sparse_names
from tokloom.sources.layout import FileLayout
from tokloom.sources.selection import is_among
from tokloom.sources.stops import check_fields
from tokloom.sources.unused import FIRST_ONLY, MAX_FIELDS, OTHERS, TALKS, Context, Seen, Summary
from tokloom.store.ledger import UnusedField


class FieldAccount:
    """`layout` holds the user's settings for the source."""

    def __init__(self, layout: FileLayout) -> None:
        self.layout = layout
        self.seen: dict[str, Seen] = {}
        self.kept: dict[str, set[str]] = defaultdict(set)  # the types of each `keep` column's values
        self.named: set[str] = set()
        self.skipped: dict[str, str] = {}  # the members of tars, each with the reason
        self.has_content = False
        self.adviser = Adviser(self.seen, layout)

    def add(self, summary: Any, first_line: int) -> None:
        """Add a piece's `FieldLog.summary`. Raises UserError as soon as a field stops the run."""
        piece, has_news = msgspec.convert(summary, Summary), False
        self.named.update(piece.named)
        self.skipped |= dict.fromkeys(piece.skipped, "it belongs to no record of its tar")
        self.has_content |= piece.has_content
        for name, types in piece.kept.items():
            self.kept[name] |= types
        for name, new in piece.unused.items():
            if is_among(name, self.layout.ignore):
                continue
            name = name if name in self.seen or len(self.seen) < MAX_FIELDS else OTHERS
            new.line = None if new.line is None else new.line + first_line
            if old := self.seen.get(name):
                shown = new if new.is_content and not old.is_content else old
                new = replace(shown, count=old.count + new.count, traits=old.traits | new.traits - FIRST_ONLY)
            has_news |= not old or old.traits != new.traits
            self.seen[name] = new
        if has_news:
            check_fields(self.adviser)

    def unused(self, source: str) -> list[UnusedField]:
        """Once all pieces are in. Those with content come first."""
        not_kept = self.adviser.not_kept()
        if not self.has_content:
            others = [name for name, seen in not_kept.items() if seen.is_content]
            fix = self.layout.advise("fields.text", others[0]) if others else "name a file that has some text"
            raise UserError(f"{source}: the text of every record is empty; {fix}")
        for name in self.layout.keep:
            if plain_name(name) in map(plain_name, self.layout.ignore):
                raise UserError(f"source.keep: {name} is in source.ignore too; take it out of one of them")
            if not self.kept[name]:
                fix = nearest(name, not_kept) if not_kept else "take it out"
                raise UserError(f"source.keep: no record of {source} has {name}; {fix}")
        for name, role in sparse_names(self.layout.fields).items():
            if name not in self.named:
                fix = nearest(name, not_kept) if not_kept else "take it out"
                raise UserError(f"source.fields.{role}: no record of {source} has {name}; {fix}")
        fields = [
            UnusedField(
                name, seen.count, seen.where, self.adviser.on(name), seen.is_content, _is_needed(seen)
            )
            for name, seen in not_kept.items()
        ]
        return sorted(fields, key=lambda field: not field.is_content)


def _is_needed(seen: Seen) -> bool:
    """Content that an answer may depend on, or that is all that some rows hold."""
    contexts = seen.traits & set(get_args(Context))
    return seen.is_content and (contexts == {"unread"} or bool(contexts & {*TALKS, "answer", "turn"}))
