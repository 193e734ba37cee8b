"""`filter.languages`, by py3langid, whose model comes with its package."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from tokloom.core.errors import UserError, nearest, require
from tokloom.core.settings import FilterSettings
from tokloom.curation.batch import Filter, RecordBatch, whole_text

WINDOW = 600  # characters from the start, the middle and the end of a long text
NO_LANGUAGE = "zxx"  # ISO 639's code for it
MODEL_BYTES = 100 * 2**20
# py3langid's three-letter codes that ISO 639-1 counts as part of a language.
_VARIETIES = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "uzs": "uz", "sdh": "ku", "ltg": "lv"}
_VARIETIES |= {"fuv": "ff", "gug": "gn", "kik": "ki"}


def language_filters(settings: FilterSettings) -> Iterator[Filter]:
    if not (wanted := settings.languages):
        return
    known = sorted({_VARIETIES.get(label, label) for label in _identifier().labels})
    for code in wanted:
        if code not in known:
            hint = nearest(code, known) if len(code) > 2 else f"choose from {', '.join(known)}"
            raise UserError(f"filter.languages: {code} is not the ISO 639-1 code of a known language; {hint}")
    yield Filter(
        "languages", _languages, partial(_others, wanted), "languages", wanted, ("py3langid",), MODEL_BYTES
    )


@cache
def _identifier() -> Any:
    langid = require("py3langid.langid", "curation")
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)


def _languages(batch: RecordBatch) -> list[str]:
    return [language_of(whole_text(*record, system=False)) for record in batch.records]


def _others(wanted: Sequence[str], codes: list[str]) -> list[str | None]:
    return [None if code in wanted else code for code in codes]


def language_of(text: str) -> str:
    if len(text) > 3 * WINDOW:
        middle = (len(text) - WINDOW) // 2
        text = "\n".join([text[:WINDOW], text[middle : middle + WINDOW], text[-WINDOW:]])
    if not any(map(str.isalpha, text)):
        return NO_LANGUAGE
    label: str = _identifier().classify(text)[0]
    return _VARIETIES.get(label, label)
