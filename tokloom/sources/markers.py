"""Finds where a conversation's images go: at markers in its text, at typed parts, or else first."""

import re
from typing import Any

from msgspec.structs import replace

from tokloom.core.errors import RecordError
from tokloom.core.wording import plural
from tokloom.sources.layout import IMAGE_SUFFIXES
from tokloom.store.record import Turn

_MARKER = re.compile(
    rf"<\|?image(?:[_ -]?(\d{{1,4}})|here|_placeholder)?\|?>|<img>([^<>\n]+\.(?:{IMAGE_SUFFIXES}))</img>"
    r"|<img>(?:<IMG_CONTEXT>)+</img>|<IMG_CONTEXT>",
    re.IGNORECASE,
)


class Slots:
    """Collects a conversation's images as its text is read; None stands for the next one listed beside it."""

    def __init__(self, literal: bool) -> None:
        self.literal = literal  # markers are text
        self.images: list[Any] = []
        self._typed: list[bool] = []

    def parts(self, text: str) -> list[str | None]:
        """The text, cut at its markers."""
        if self.literal or "<" not in text:
            return [text]
        parts: list[str | None] = []
        start = 0
        for marker in _MARKER.finditer(text):
            counts = (len(self.images), self._typed.count(False)) if marker[1] else ()
            if counts and not any(int(marker[1]) - count in (0, 1) for count in counts):
                raise RecordError(f"markers and images disagree: {marker[0]} is out of order")
            before, start = text[start : marker.start()], marker.end()
            parts += [re.sub(r"\r?\n\Z", "", before) if start == len(text) else before, None]
            if marker.start() == 0:
                start += 2 if text.startswith("\r\n", start) else text.startswith("\n", start)
            self.images.append(marker[2])
            self._typed.append(False)
        return [*parts, text[start:]]

    def add_typed(self, image: Any) -> None:
        self.images.append(image)
        self._typed.append(True)

    def fill(self, turns: list[Turn], listed: list[Any]) -> tuple[list[Turn], list[Any]]:
        """The turns with a slot for each image, and the images in that order."""
        images = self.images
        if not (listed or images):
            return turns, []
        if listed and not images:
            first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
            opening = replace(turns[first], parts=(*[None] * len(listed), *turns[first].parts))
            return [*turns[:first], opening, *turns[first + 1 :]], listed
        typed = [image for image, is_typed in zip(images, self._typed, strict=True) if is_typed]
        marked = [image for image, is_typed in zip(images, self._typed, strict=True) if not is_typed]
        if typed and images.count(None) != len(listed) and marked == [None] * len(typed):
            # Each image is both a part and a marker. The part says which it is, and the marker where it goes.
            turns, images = self._without_typed(turns), typed
        if images.count(None) == len(listed):
            waiting = iter(listed)
            return turns, [next(waiting) if image is None else image for image in images]
        if None in images or len(images) != len(listed):
            counts = f"{plural(images.count(None), 'marker')}, {plural(len(listed), 'image')}"
            raise RecordError(f"markers and images disagree: {counts}")
        return turns, images

    def _without_typed(self, turns: list[Turn]) -> list[Turn]:
        typed = iter(self._typed)
        parts = [tuple(part for part in turn.parts if part is not None or not next(typed)) for turn in turns]
        return [replace(turn, parts=kept) for turn, kept in zip(turns, parts, strict=True)]
