"""`datatrove:NAME` in `filter.steps`: one of datatrove's own filters, as a function of a record."""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from tokloom.core.errors import UserError, first_line, nearest, require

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
        try:
            call = ast.parse(name.removeprefix(PREFIX).strip() + "()" * ("(" not in name), mode="eval").body
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
                raise ValueError(name)
            return cls(name, kind, {str(one.arg): ast.literal_eval(one.value) for one in call.keywords})
        except (SyntaxError, ValueError, TypeError):
            fix = f"write {PREFIX}{kind}(key=VALUE), with numbers, quoted text, True, False or None"
            raise UserError(f"filter.steps: cannot read {name}; {fix}") from None

    @property
    def digest(self) -> str:
        return repr((self.kind, self.arguments))

    def load(self) -> Callable[[dict[str, Any]], Any]:
        filters, data = (require(f"datatrove.{name}", "datatrove") for name in ("pipeline.filters", "data"))
        try:
            instance = getattr(filters, self.kind)(**self.arguments)
        except Exception as error:
            raise UserError(f"filter.steps: {self.name}: {first_line(error)}; fix its arguments") from error

        def step(record: dict[str, Any]) -> Any:
            verdict = instance.filter(document := data.Document(record["text"], ""))
            is_kept = verdict[0] if isinstance(verdict, tuple) else verdict
            if is_kept:
                return {"text": document.text}  # C4's takes lines out
            return False, verdict[1] if isinstance(verdict, tuple) else ""

        return step
