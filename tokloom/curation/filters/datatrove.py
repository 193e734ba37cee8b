"""`datatrove:NAME` in `filter.steps`: one of datatrove's own filters or formatters."""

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
FORMATTERS = ("PIIFormatter", "SymbolLinesFormatter", "FTFYFormatter")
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
        if kind not in FILTERS + FORMATTERS:
            raise UserError(
                f"filter.steps: datatrove has no filter {kind}; {nearest(kind, FILTERS + FORMATTERS)}"
            )
        return cls(name, kind, literal_arguments("filter.steps", name))

    @contextmanager
    def running(self) -> Iterator["LoadedFilter"]:
        yield (LoadedFormatter if self.kind in FORMATTERS else LoadedFilter)(self)


class LoadedFilter:
    takes_batches, module = False, "pipeline.filters"

    def __init__(self, of: DatatroveFilter) -> None:
        filters, self._data = (require(f"datatrove.{name}", "datatrove") for name in (self.module, "data"))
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


class LoadedFormatter(LoadedFilter):
    """Rewrites every text of a record: its messages, their reasoning and the arguments of their calls."""

    module = "pipeline.formatters"
    _NO_TEXT = ("role", "name", "id", "call_id")

    def __call__(self, record: Any, _content: bytes) -> Any:
        # PIIFormatter takes its replacements in turn, which would make a record depend on those before it.
        for replacer in (one for one in vars(self._filter).values() if hasattr(one, "_replace_i")):
            replacer._replace_i = 0
        roles = [key for key in record if key not in ("images", "row", "text")] or ["text"]
        if "text_pair" in roles:  # then `text` is the pair's first, and not all of it
            roles.append("text")
        return {role: self._formatted(record[role], self._NO_TEXT) for role in roles}

    def _formatted(self, value: Any, spared: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [self._formatted(item, spared) for item in value]
        if isinstance(value, dict):
            return {
                key: item if key in spared else self._formatted(item, () if key == "arguments" else spared)
                for key, item in value.items()
            }
        return self._filter.format(value) if isinstance(value, str) else value
