"""`datatrove:NAME` in `filter.steps`: one of datatrove's own filters, as a function of a record."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tokloom.core.errors import UserError, first_line, nearest, require
from tokloom.runner.user_code import literal_arguments

PREFIX = "datatrove:"
LIBRARIES = ("datatrove", "spacy")  # spaCy splits its words
FILTERS = (
    *("GopherQualityFilter", "GopherRepetitionFilter", "C4QualityFilter", "C4ParagraphFilter"),
    *("FineWebQualityFilter", "RegexFilter"),
)
_DOWNLOADS = "it downloads from a host of its own; call it from a step of yours"
REFUSED = {
    "LanguageFilter": "it downloads from a host of its own; use filter.languages",
    "SamplerFilter": "it draws anew in each run; use sample_size",
    "LambdaFilter": "it takes code; give module:function",
    **dict.fromkeys(("URLFilter", "C4BadWordsFilter"), _DOWNLOADS),
    **dict.fromkeys(("FastTextClassifierFilter", "UnigramLogProbFilter"), _DOWNLOADS),
}


class DatatroveFilter(NamedTuple):
    name: str  # as the user wrote it
    kind: str
    arguments: dict[str, Any]

    @classmethod
    def find(cls, name: str) -> "DatatroveFilter":
        """From `datatrove:NAME` or `datatrove:NAME(key=VALUE)`, whose values are literals."""
        kind = name.removeprefix(PREFIX).partition("(")[0].strip()
        if kind in REFUSED:
            raise UserError(f"filter.steps: {PREFIX}{kind} is not run, because {REFUSED[kind]}")
        if kind not in FILTERS:
            raise UserError(f"filter.steps: datatrove has no filter {kind}; {nearest(kind, FILTERS)}")
        return cls(name, kind, literal_arguments("filter.steps", name))

    @contextmanager
    def running(self) -> Iterator["LoadedFilter"]:
        yield LoadedFilter(self)


class LoadedFilter:
    takes_batches = False

    def __init__(self, of: DatatroveFilter) -> None:
        filters, self._data = (
            require(f"datatrove.{name}", "datatrove") for name in ("pipeline.filters", "data")
        )
        try:
            self._filter = getattr(filters, of.kind)(**of.arguments)
        except Exception as error:
            raise UserError(f"filter.steps: {of.name}: {first_line(error)}; fix its arguments") from error

    def __call__(self, record: Any, _content: bytes) -> Any:
        try:
            verdict = self._filter.filter(document := self._data.Document(record["text"], ""))
        except Exception as error:
            raise UserError(
                f"raised {type(error).__name__} ({first_line(error)}); drop such a record first"
            ) from error
        if verdict[0] if isinstance(verdict, tuple) else verdict:
            return {"text": document.text}  # C4's takes lines out
        return False, verdict[1] if isinstance(verdict, tuple) else ""
