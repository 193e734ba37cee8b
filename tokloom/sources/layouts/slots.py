"""Finds where a conversation's media go: at markers in its text, at typed parts, or else at its start."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError, plural, with_article
from tokloom.files.images import SUFFIXES
from tokloom.media.modalities import CLIP_KINDS, MODALITIES
from tokloom.sources.media import GivenClip, given_kind
from tokloom.sources.options import MEDIA_SUFFIXES
from tokloom.store.record import AUDIO, VIDEO, Media, Turn, media_in

_MARKER = re.compile(
    rf"<\|?image(?:[_ -]?(?P<number>\d{{1,4}})|here|_placeholder)?\|?>"
    rf"|<img>(?P<image>[^<>\n]+\.(?:{SUFFIXES}))</img>"
    r"|<img>(?:<IMG_CONTEXT>)+</img>|<IMG_CONTEXT>"
    rf"|<(?P<kind>{'|'.join(CLIP_KINDS)})>(?:(?P<clip>[^<>\n]+\.(?:{MEDIA_SUFFIXES}))</(?P=kind)>)?",
    re.IGNORECASE,
)


def has_marker(text: str) -> bool:
    return "<" in text and _MARKER.search(text) is not None


@dataclass
class _Found:
    """The media of one kind so far. None stands for the next that is listed beside the conversation."""

    media: list[Any] = field(default_factory=list)
    typed: list[bool] = field(default_factory=list)


class Slots:
    """Collects a conversation's media as its text is read."""

    def __init__(self, literal: bool, clips: Collection[str] = (), image_marks: str = "image") -> None:
        """With `literal`, markers are text. So are <video> and <audio>, which are HTML too, unless the row
        has a column for such `clips`. `image_marks` is the kind that <image> stands for.
        """
        self._literal, self._clips, self._image_marks = literal, clips, image_marks
        self._found: dict[str, _Found] = {}

    @property
    def named(self) -> list[Any]:
        """Those that the conversation names itself."""
        return [medium for found in self._found.values() for medium in found.media if medium is not None]

    def parts(self, text: str) -> list[str | Media]:
        """The text, cut at its markers."""
        if self._literal or "<" not in text:
            return [text]
        parts: list[str | Media] = []
        start = 0
        for marker in _MARKER.finditer(text):
            kind = (marker["kind"] or ("image" if marker["image"] else self._image_marks)).lower()
            if marker["kind"] and not marker["clip"] and kind not in self._clips:
                continue
            found = self._found.setdefault(kind, _Found())
            counts = (len(found.media), found.typed.count(False)) if marker["number"] else ()
            if counts and not any(int(marker["number"]) - count in (0, 1) for count in counts):
                raise RecordError(f"markers and images disagree: {marker[0]} is out of order")
            before, start = text[start : marker.start()], marker.end()
            parts += [re.sub(r"\r?\n\Z", "", before) if start == len(text) else before, MODALITIES[kind].part]
            if marker.start() == 0:
                start += 2 if text.startswith("\r\n", start) else text.startswith("\n", start)
            found.media.append(GivenClip(kind, marker["clip"]) if marker["clip"] else marker["image"])
            found.typed.append(False)
        return [*parts, text[start:]]

    def add_typed(self, kind: str, medium: Any) -> Media:
        found = self._found.setdefault(kind, _Found())
        found.media.append(medium)
        found.typed.append(True)
        return MODALITIES[kind].part

    def fill(self, turns: list[Turn], listed: list[Any]) -> tuple[list[Turn], list[Any]]:
        """The turns with a slot for each medium, and the media in that order."""
        if not (listed or self._found):
            return turns, []
        waiting = {}
        for kind in reversed(MODALITIES):
            own = [medium for medium in listed if given_kind(medium) == kind]
            turns, media = _filled(turns, kind, self._found.get(kind, _Found()), own)
            waiting[kind] = iter(media)
        return turns, [next(waiting[part.media]) for turn in turns for part in media_in(turn.parts)]


def _filled(turns: list[Turn], kind: str, found: _Found, listed: list[Any]) -> tuple[list[Turn], list[Any]]:
    media, (part, noun, *_) = found.media, MODALITIES[kind]
    if listed and not media:
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
        opening = replace(turns[first], parts=(*[part] * len(listed), *turns[first].parts))
        return [*turns[:first], opening, *turns[first + 1 :]], listed
    typed = [medium for medium, is_typed in zip(media, found.typed, strict=True) if is_typed]
    marked = [medium for medium, is_typed in zip(media, found.typed, strict=True) if not is_typed]
    if typed and media.count(None) != len(listed) and marked == [None] * len(typed):
        # Each is both a part and a marker. The part says which it is, and the marker where it goes.
        is_typed = iter(found.typed)
        kept = [tuple(one for one in turn.parts if one != part or not next(is_typed)) for turn in turns]
        turns, media = [replace(turn, parts=parts) for turn, parts in zip(turns, kept, strict=True)], typed
    if media.count(None) == len(listed):
        unplaced = iter(listed)
        return turns, [next(unplaced) if medium is None else medium for medium in media]
    if None in media or len(media) != len(listed):
        counts = f"{plural(media.count(None), 'marker')}, {plural(len(listed), noun)}"
        raise RecordError(f"markers and {noun}s disagree: {counts}")
    return turns, media


def with_sound(turns: list[Turn], media: list[Any]) -> tuple[list[Turn], list[Any]]:
    """Audio right after a video becomes its sound, as in LLaMA-Factory."""
    waiting, merged, made = iter(media), list[Any](), []
    for turn in turns:
        parts: list[str | Media] = []
        for before, part in zip(("", *turn.parts), turn.parts, strict=False):
            if (before, part) == (VIDEO, AUDIO):
                merged[-1] = with_fields(merged[-1], sound=next(waiting))
            else:
                parts.append(part)
                merged += [] if isinstance(part, str) else [next(waiting)]
        made.append(replace(turn, parts=tuple(parts)))
    return made, merged


def refuse_media(answer: Sequence[Turn]) -> None:
    for part in (part for turn in answer for part in media_in(turn.parts)):
        raise RecordError(f"unsupported content: {with_article(MODALITIES[part.media].noun)} in an answer")
