"""An example as a person reads it, in a terminal or a notebook. The user's text stays text in both."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokloom.core.errors import plural, printable
from tokloom.store.arrays import Array
from tokloom.tokenizer.spelling import Speller

LISTED = 10  # examples of a list
TOKENS = 400  # of one stretch
STRETCHES = 40
_STYLES = {
    "supervised": "background:rgba(46,160,67,.28)",
    "context": "opacity:.75",
    "image": "background:rgba(210,153,34,.3)",
}


class Stretch(NamedTuple):
    """Neighbouring tokens that are all supervised, all context, or one image."""

    role: str
    tokens: int
    text: str


class Shown(NamedTuple):
    heading: str
    sequences: dict[str, list[Stretch]]  # by role; the only one of an example may have none


def stretches(
    speller: Speller | None, ids: Array, supervised: Array, images: Mapping[tuple[int, int], str]
) -> list[Stretch]:
    """Without a `speller` it shows the ids. `images` has each medium's kind."""

    def text(start: int, stop: int) -> str:
        if stop - start > TOKENS:
            left, right = start + TOKENS * 3 // 4, stop - TOKENS // 4
            return f"{text(start, left)} … {plural(right - left, 'token')} … {text(right, stop)}"
        if speller is None:
            return " ".join(map(str, ids[start:stop].tolist()))
        # Many decoders give a token its space only after another token.
        lead, whole = (speller.decode(ids[max(start - 1, 0) : end].tolist()) for end in (start, stop))
        return printable(whole.removeprefix(lead))

    opens = np.diff(supervised, prepend=~supervised[:1], append=~supervised[-1:])
    for start, stop in images:
        opens[start : stop + 1] = False
    opens[[edge for image in images for edge in image]] = True
    return [
        Stretch("image", stop - start, f"[{images[start, stop]}, {plural(stop - start, 'token')}]")
        if (start, stop) in images
        else Stretch("supervised" if supervised[start] else "context", stop - start, text(start, stop))
        for start, stop in pairwise(np.flatnonzero(opens).tolist())
    ]


def _counted(role: str, parts: list[Stretch]) -> str:
    supervised = sum(part.tokens for part in parts if part.role == "supervised")
    tokens = plural(sum(part.tokens for part in parts), "token")
    return f"{role}{': ' * bool(role)}{tokens}, {supervised:,} supervised"


def _some(parts: list[Stretch]) -> list[Stretch]:
    if len(parts) <= STRETCHES:
        return parts
    gap = sum(part.tokens for part in parts[STRETCHES - 4 : -4])
    return [*parts[: STRETCHES - 4], Stretch("context", gap, f" … {plural(gap, 'token')} … "), *parts[-4:]]


def as_text(shown: Shown) -> str:
    """What is supervised stands in ⟦ ⟧."""
    lines = [f"<Example {printable(shown.heading)}"]
    for role, parts in list(shown.sequences.items())[:LISTED]:
        text = "".join(f"⟦{part.text}⟧" if part.role == "supervised" else part.text for part in _some(parts))
        lines += [f"  {_counted(role, parts)}", *(f"    {line}" for line in text.split("\n"))]
    return "\n".join(lines) + "\n>"


def as_html(shown: Shown) -> str:
    """The two classes keep a notebook from setting what stands between dollar signs as a formula."""
    blocks = [f"<b>{escape(printable(shown.heading))}</b>"]
    for role, parts in list(shown.sequences.items())[:LISTED]:
        spans = (
            f'<span title="{part.role}" style="{_STYLES[part.role]}">{escape(part.text)}</span>'
            for part in _some(parts)
        )
        blocks.append(
            f'<div>{_counted(role, parts)}</div><pre style="white-space:pre-wrap">{"".join(spans)}</pre>'
        )
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def table_html(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the header."""
    lines = (
        "".join(f"<{tag}>{escape(printable(str(cell)))}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
