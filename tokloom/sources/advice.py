"""Works out the settings that would use, keep or ignore an unused field.

A setting replaces the one before it, so each value here includes what the user has already given.
"""

from typing import NamedTuple

from tokloom.sources.fields import NAMES, given_names, plain_name
from tokloom.sources.layout import FileLayout
from tokloom.sources.selection import is_among, path_name, without_indices
from tokloom.sources.unused import (
    ANSWERS,
    INSIDE,
    MAX_FIELDS,
    METADATA,
    OTHERS,
    REASONING,
    TALKS,
    Seen,
    words_of,
)

PROMPTS = frozenset(" ".join(NAMES["prompt"]).split())


class Adviser(NamedTuple):
    seen: dict[str, Seen]  # the source's unused fields
    layout: FileLayout  # the user's settings

    def not_kept(self) -> dict[str, Seen]:
        return {name: seen for name, seen in self.seen.items() if not is_among(name, self.layout.keep)}

    def on(self, name: str) -> str:
        """All that can be done about a field."""
        seen, layout = self.seen[name], self.layout
        if name == OTHERS:
            return f"over {MAX_FIELDS:,} names look like data rather than fields; check the file's layout"
        choices = []
        if seen.is_content and (using := self._using(name)):
            choices.append(f"to use it, {using}")
        if not layout.text_only and "outside" not in seen.traits:
            choices.append(f"to carry it along, {layout.advise('keep', [*layout.keep, name])}")
        return "; ".join([*choices, f"to leave it out, {self.ignoring(name)}"])

    def ignoring(self, *names: str) -> str:
        return self.layout.advise("ignore", [*self.layout.ignore, *names])

    def answering(self, name: str) -> str:
        """Taking the field, or the text in it, as the answer."""
        seen = self.seen[name]
        return self.layout.advise(
            "fields.answer", name if "reply" in seen.traits else path_name(name, seen.path)
        )

    def naming_text(self) -> str:
        """For rows that gave no record, since none of their fields has a usual name."""
        texts = [name for name, seen in self.seen.items() if {"unread", "text"} <= seen.traits]
        texts.sort(key=lambda name: (not self.seen[name].is_content, -self.seen[name].length))
        prompts = [name for name in texts if plain_name(name) in PROMPTS]
        others = [name for name in texts if name not in prompts and METADATA.isdisjoint(words_of(name))]
        if dialogues := [name for name in texts if "dialogue" in self.seen[name].traits]:
            if not self.layout.text_only:
                return f"for its conversations, {self.layout.advise('fields.conversation', dialogues[0])}"
        elif prompts and others and not self.layout.text_only:
            answer = next((name for name in others if words_of(name) & ANSWERS), others[0])
            return f"if {answer} answers {prompts[0]}, {self.answering(answer)}; else set source.fields.text"
        if not texts:
            return f"set {self.layout.option('fields.text')} to the text's field"
        return f"if {texts[0]} is the text, {self.layout.advise('fields.text', self.path_to_all(texts[0]))}"

    def other_objective(self) -> str:
        """For rows that gave no record, what may be meant by a prompt without an answer."""
        if self.layout.text_only or not (asked := PROMPTS & set(map(plain_name, self.seen))):
            return ""
        has_images = any("image" in seen.used for seen in self.seen.values())
        advice = "; for prompts without answers, set `objective: prompt`"
        if has_images and "query" in asked:
            advice += "; for queries and their images, set `objective: contrastive`"
        return advice

    def path_to_all(self, name: str) -> str:
        return without_indices(name, self.seen[name].path)

    def _using(self, name: str) -> str | None:
        """The setting that brings a column into the tokens. A turn's or a part's key has none."""
        seen, layout, words = self.seen[name], self.layout, words_of(name)
        used = {role: tuple(keys[:1]) for role, keys in seen.used.items()} | given_names(layout.fields)

        def joined(role: str, first: bool = False) -> str:
            names = [*seen.branches, *used.get(role, ())] if first else [*used.get(role, ()), *seen.branches]
            is_list = len(names) > 1 or any(isinstance(key, int) for key in seen.path)
            return layout.advise(f"fields.{role}", names if is_list else names[0])

        if seen.traits & INSIDE or layout.objective == "contrastive":
            return None
        if "image" in seen.traits:
            return None if layout.text_only else joined("image")
        if layout.has_bundles:
            is_context = "prompt" in used and not (words & ANSWERS or seen.traits & {"dialogue", "reply"})
            return joined("prompt") if is_context else None
        if not seen.traits & TALKS:
            may_ask = "text" in used and not (layout.text_only or layout.fields.text)
            return self.answering(name) if may_ask and words & ANSWERS else joined("text")
        if seen.traits & {"dialogue", "reply"}:
            return layout.advise("fields.conversation", name) if "dialogue" in seen.traits else None
        if words & REASONING and "answered" in seen.traits:
            return joined("reasoning")
        if "prompt" not in used:
            return self.answering(name) if words & ANSWERS else joined("system")
        return joined("answer", first=True) if words & ANSWERS else joined("prompt")
