"""The main process's account of one source's fields, added up from the FieldLog of each shard.

Some unused fields stop a run, because without them the records would be trained on wrongly. They are known by
their values, and by the words in their names.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from tokloom.core.errors import UserError, nearest, some
from tokloom.sources.fields.names import (
    FLAGS,
    contrastive_roles,
    given_names,
    is_label,
    plain_name,
    sparse_names,
)
from tokloom.sources.fields.paths import is_among
from tokloom.sources.fields.unused import (
    FIRST_ONLY,
    INSIDE,
    MAX_FIELDS,
    METADATA,
    OTHERS,
    TALKS,
    Context,
    Seen,
    Summary,
    word_set,
    words_of,
)
from tokloom.sources.options import ReadOptions
from tokloom.store.ledger import UnusedField

_BETTER = word_set("chosen preferred winner winning win accepted positive pos good better")
_WORSE = word_set("rejected reject dispreferred loser losing lose negative neg bad worse wrong incorrect")
_SURE = word_set("chosen rejected")  # the others have other uses, as in a caption's `negative_prompt`
_CANDIDATE = re.compile(r"(response|answer|completion|output|conversation|summary)[ab012jk]")

# Words in the name of a label whose false or 0 marks a bad answer, and of one whose true or 1 does.
_APPROVES = word_set("label labels kto desirable correct thumbs feedback preference verdict liked approved")
_APPROVES |= {"helpful", "mask", *_BETTER, *FLAGS}
_REJECTS = {"undesirable", "skip", "ignore", "exclude", *_WORSE, *(name for name in FLAGS if not FLAGS[name])}
# Booleans that describe a record without judging its answer.
_DESCRIBES = word_set(
    "has toxic redacted flagged deleted synthetic truncated multiturn multi nsfw english translated public "
    "end error partial prefix cached"
)
_MASKS = {*FLAGS, "mask", "traindetail", "traindetails", "trainingdetail"}


class FieldAccount:
    """`options` holds the user's settings for the source. A column that `filter.where` reads is used."""

    def __init__(self, options: ReadOptions, conditioned: Collection[str] = ()) -> None:
        self.options, self._conditioned = options, conditioned
        self.seen: dict[str, Seen] = {}
        self.kept: dict[str, set[str]] = defaultdict(set)  # the types of each `keep` column's values
        self.named: set[str] = set()
        self.skipped: dict[str, str] = {}  # the members of tars, each with the reason
        self.has_content = False

    def add(self, summary: Any, first_line: int) -> None:
        """Add a shard's `FieldLog.summary`. Raises UserError as soon as a field stops the run."""
        shard, has_news = msgspec.convert(summary, Summary), False
        self.named.update(shard.named)
        self.skipped |= dict.fromkeys(shard.skipped, "it belongs to no record of its tar")
        self.has_content |= shard.has_content
        for name, types in shard.kept.items():
            self.kept[name] |= types
        for name, new in shard.unused.items():
            if is_among(name, self.options.ignore):
                continue
            name = name if name in self.seen or len(self.seen) < MAX_FIELDS else OTHERS
            new.line = None if new.line is None else new.line + first_line
            if old := self.seen.get(name):
                shown = new if new.is_content and not old.is_content else old
                new = replace(shown, count=old.count + new.count, traits=old.traits | new.traits - FIRST_ONLY)
            has_news |= not old or old.traits != new.traits
            self.seen[name] = new
        if has_news:
            self._check()

    def unused(self, source: str) -> list[UnusedField]:
        """Once all shards are in. Those with content come first."""
        not_kept = self._not_kept()
        if not self.has_content:
            others = [name for name, seen in not_kept.items() if seen.is_content]
            fix = "name a file that has some text"
            if others:
                fix = (
                    f"name its column in {self.options.option('fields.text')}; the others are {some(others)}"
                )
            raise UserError(f"{source}: the text of every record is empty; {fix}")
        for name in self.options.keep:
            if plain_name(name) in map(plain_name, self.options.ignore):
                raise UserError(f"source.keep: {name} is in source.ignore too; take it out of one of them")
            if not self.kept[name]:
                fix = nearest(name, not_kept) if not_kept else "take it out"
                raise UserError(f"source.keep: no record of {source} has {name}; {fix}")
        for name, role in sparse_names(self.options.fields).items():
            if name not in self.named:
                fix = nearest(name, not_kept) if not_kept else "take it out"
                raise UserError(f"source.fields.{role}: no record of {source} has {name}; {fix}")
        fields = [
            UnusedField(name, seen.count, seen.where, self._advice(name), seen.is_content, _is_needed(seen))
            for name, seen in not_kept.items()
            if plain_name(name) not in self._conditioned
        ]
        return sorted(fields, key=lambda field: not field.is_content)

    def _not_kept(self) -> dict[str, Seen]:
        return {name: seen for name, seen in self.seen.items() if not is_among(name, self.options.keep)}

    def _advice(self, name: str) -> str:
        """A setting replaces the one before it, so each value includes what the user has already given."""
        seen, options, choices = self.seen[name], self.options, []
        if name == OTHERS:
            return f"over {MAX_FIELDS:,} names look like data rather than fields; check the file's layout"
        if seen.is_content and not seen.traits & INSIDE:
            choices.append(f"to use it, list it with the other columns of its role in {field_keys(options)}")
        if not options.text_only and "outside" not in seen.traits:
            choices.append(f"to carry it along, {options.advise('keep', [*options.keep, name])}")
        return "; ".join([*choices, f"to leave it out, {self._ignoring(name)}"])

    def _ignoring(self, *names: str) -> str:
        return self.options.advise("ignore", [*self.options.ignore, *names])

    def _check(self) -> None:
        """Stop for a field without which the records would be trained on wrongly."""
        not_kept = self._not_kept()
        problems = chain(
            self._other_objective() if self.options.objective == "next_token" else (),
            *(self._supervision(name, name in not_kept and not self.options.reshapes) for name in self.seen),
            *map(self._lost_content, not_kept),
        )
        for name, problem in problems:
            raise UserError(f"{self.seen[name].where}: {problem}")

    def _switching(self, objective: str, keys: str) -> str:
        command = " with `tokloom run`" if self.options.text_only else ""
        return f"set `objective: {objective}`{command}, and name them in {keys} if they have unusual names"

    def _other_objective(self) -> Iterator[tuple[str, str]]:
        """The user decides by naming the field to train on."""
        options, given = self.options, given_names(self.options.fields)
        alone = f"to train on one alone, name it in {field_keys(options)}"
        unread = tuple(name for name, seen in self.seen.items() if {"unread", "text"} <= seen.traits)
        used = contrastive_roles(unread, options.fields)
        if used.anchor and used.positive and words_of(used.positive[0]) & _BETTER and not options.text_only:
            fix = self._switching("contrastive", "source.fields.anchor and positive")
            both = f"{used.anchor[0]} and {used.positive[0]}"
            yield used.anchor[0], f"{both} look like data for an embedding model; {fix}; or, {alone}"
        named = {word for names in given.values() for name in names for word in words_of(name)}
        if not (given.keys() & {"text", "answer"} or named & _BETTER) and (sides := self._sides()):
            fix = self._switching("preference", "source.fields.chosen and rejected")
            rest = f"to train on the rest, {self._ignoring(*sides)}"
            yield sides[0], f"preference data in {' and '.join(sides[:4])}; for DPO, {fix}; {alone}; {rest}"

    def _sides(self) -> list[str]:
        """The fields that hold the sides of a preference pair."""
        texts = {
            name: seen.traits
            for name, seen in self.seen.items()
            if "text" in seen.traits and "outside" not in seen.traits and METADATA.isdisjoint(words_of(name))
            if "unread" in seen.traits or not self.options.text_only
        }
        asked = [name for name, traits in texts.items() if not traits & {"document", "caption"}]
        if any(words_of(name) & _SURE for name in texts) or any(words_of(name) & _WORSE for name in asked):
            return [name for name in texts if words_of(name) & (_BETTER | _WORSE)]
        # Under any other names: several answers to one prompt, of which none was taken.
        unanswered = [name for name in asked if "answered" not in texts[name]]
        rivals = [
            name for name in unanswered if _CANDIDATE.fullmatch(plain_name(name)) or "reply" in texts[name]
        ]
        return rivals if len(rivals) > 1 else []

    def _supervision(self, name: str, by_values: bool) -> Iterator[tuple[str, str]]:
        """Reading has taken the flags that it can obey."""
        seen, ignoring = self.seen[name], self._ignoring(name)
        if seen.traits & {"answer", "turn"} and plain_name(name.rpartition(".")[2]) in _MASKS:
            obeyed = "only a flag of 0, 1, true or false on a whole turn, such as `weight`, is obeyed"
            fix = f"change the data or, to supervise as usual, {ignoring}"
            yield name, f"{name} decides what is supervised, but {obeyed}; {fix}"
        if plain_name(name) in self._conditioned:
            return
        is_judged = any(map(is_label, words_of(name))) and seen.traits & {"false", "zero", "other", "text"}
        if is_judged and "paired" in seen.traits:
            where = f'keep those with filter.where, such as ["{name} >= 0.5"]; ' * ("." not in name)
            fix = f"{where}to train on it, set `objective: classify`; if all are positives, {ignoring}"
            yield name, f"{name} seems to say which texts are positives; {fix}"
        if self.options.objective in ("next_token", "contrastive") and _is_label(name, seen, by_values):
            fix = f"Leave the bad answers out, as with filter.where, or, to train on all, {ignoring}"
            if self.options.objective == "next_token" and seen.traits & TALKS:
                fix += (
                    f". For KTO, set `objective: preference` and {self.options.advise('fields.label', name)}"
                )
            yield name, f"{name} seems to mark answers as good or bad. {fix}"

    def _lost_content(self, name: str) -> Iterator[tuple[str, str]]:
        """An answer beside a conversation that lacks one, or a part of something that tokloom cannot read."""
        traits, options, ignoring = self.seen[name].traits, self.options, self._ignoring(name)
        is_answer = "reply" in traits or ("prose" in traits and METADATA.isdisjoint(words_of(name)))
        if is_answer and traits & TALKS == {"unanswered"} and not options.fields.answer:
            fix = f"if it does, name it or the path to its text in source.fields.answer; if not, {ignoring}"
            yield name, f"the conversations end without an answer, which {name} may hold; {fix}"
        if options.fields.text or "outside" in traits or (options.text_only and "unread" not in traits):
            return
        is_text = not traits & (INSIDE | TALKS)
        alone = f"name its column in {options.option('fields.text')}" if is_text else ignoring
        # A column such as `path` often only names the clip that another holds.
        for kind in (
            traits & {"audio", "video"} if options.text_only or METADATA.isdisjoint(words_of(name)) else ()
        ):
            use = "use `tokloom run`" if options.text_only else f"list it in source.fields.{kind}"
            yield name, f"{name} holds {kind} that no record uses; {use} or, for the text alone, {alone}"
        if is_text and "role" in traits:
            problem = (
                f"each row is one message (it has {name}), and flat message lists and trees are not supported"
            )
            yield (
                name,
                f"{problem}; group them into rows of `messages` or, to take each as a document, {alone}",
            )


def _is_needed(seen: Seen) -> bool:
    """Content that an answer may depend on, or that is all that some rows hold."""
    contexts = seen.traits & set(get_args(Context))
    return seen.is_content and (contexts == {"unread"} or bool(contexts & {*TALKS, "answer", "turn"}))


def _is_label(name: str, seen: Seen, by_values: bool) -> bool:
    """Whether it has two values at most, and marks some answer as bad."""
    words, traits = words_of(name), seen.traits
    if traits & {"other", "text"} or words & _DESCRIBES or not traits & {"answer", *TALKS}:
        return False
    if words & _REJECTS:
        return bool(traits & {"true", "one"})
    if words & _APPROVES:
        return bool(traits & {"false", "zero"})
    return by_values and "false" in traits and bool(traits & {"true", "answer"})


def field_keys(options: ReadOptions) -> str:
    """The settings that name a column for the next token."""
    if options.text_only:
        return "--text-field"
    return "source.fields.text, prompt, answer, conversation, system, reasoning or image"
