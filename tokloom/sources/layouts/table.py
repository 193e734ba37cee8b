"""The layouts. A row is read by the first of its objective that matches it."""

from typing import Any

from tokloom.sources.fields.names import classify_roles, given_names
from tokloom.sources.fields.paths import select
from tokloom.sources.layouts.classify import LABELLED_TEXTS
from tokloom.sources.layouts.contrastive import CONTRASTS
from tokloom.sources.layouts.conversations import CONVERSATIONS
from tokloom.sources.layouts.documents import DOCUMENTS_AND_CAPTIONS
from tokloom.sources.layouts.layout import Layout
from tokloom.sources.layouts.preference import PREFERENCES
from tokloom.sources.layouts.prompt import PROMPT_ROWS
from tokloom.sources.layouts.seq2seq import INPUTS_AND_TARGETS
from tokloom.sources.options import OUTSIDE, ReadOptions

LAYOUTS = [
    CONTRASTS,
    LABELLED_TEXTS,
    INPUTS_AND_TARGETS,
    PREFERENCES,
    PROMPT_ROWS,
    CONVERSATIONS,
    DOCUMENTS_AND_CAPTIONS,
]


def layouts_of(options: ReadOptions) -> list[Layout]:
    return [layout for layout in LAYOUTS if layout.objective == options.objective]


def objective_of(rows: list[dict[str, Any]], options: ReadOptions) -> str:
    """For `auto`. The next token is the default, since it stops at a field that suggests otherwise."""
    given = given_names(options.fields).keys()
    if given & {"anchor", "positive", "negative"}:
        return "contrastive"
    if given & {"input", "target"}:
        return "seq2seq"
    rows = [select(row, options) for row in rows]
    keys = tuple(dict.fromkeys(key for row in rows for key in row if key != OUTSIDE))
    if "text_pair" in given or (
        "label" in given and (options.model or classify_roles(keys, options.fields).text)
    ):
        return "classify"
    if given & {"chosen", "rejected", "label"}:
        return "preference"
    if given & {"text", "answer"} and not options.model:
        return "next_token"
    suggested = (one.objective for one in LAYOUTS if one.suggests and one.suggests(rows, keys, options))
    return next(suggested, "next_token")
