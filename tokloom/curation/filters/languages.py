"""`filter.languages`, by py3langid, whose model comes with its package."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from tokloom.core.errors import UserError, require
from tokloom.core.wording import nearest
from tokloom.curation.measures import VALUES, Measure, OpenPiece, strings
from tokloom.curation.texts import whole_text
from tokloom.runner.tasks import Output

WINDOW = 600  # characters from the start, the middle and the end of a long text
NO_LANGUAGE = "zxx"  # ISO 639's code for it
MODEL_BYTES = 100 * 2**20
# py3langid's three-letter codes that ISO 639-1 counts as part of a language.
_VARIETIES = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar", "uzs": "uz", "sdh": "ku", "ltg": "lv"}
_VARIETIES |= {"fuv": "ff", "gug": "gn", "kik": "ki"}


def measure(wanted: Sequence[str]) -> Measure:
    known = sorted({_VARIETIES.get(label, label) for label in _identifier().labels})
    for code in wanted:
        if code not in known:
            hint = nearest(code, known) if len(code) > 2 else f"choose from {', '.join(known)}"
            raise UserError(f"filter.languages: {code} is not the ISO 639-1 code of a known language; {hint}")
    return Measure(identify_languages, libraries=("py3langid",), memory=MODEL_BYTES)


@cache
def _identifier() -> Any:
    langid = require("py3langid.langid", "curation")
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)


def identify_languages(piece: OpenPiece) -> Output:
    codes = [language_of(whole_text(*record, system=False)) for record in piece.records]
    return Output(len(codes), {VALUES: strings([codes])})


def language_of(text: str) -> str:
    if len(text) > 3 * WINDOW:
        middle = (len(text) - WINDOW) // 2
        text = "\n".join([text[:WINDOW], text[middle : middle + WINDOW], text[-WINDOW:]])
    if not any(map(str.isalpha, text)):
        return NO_LANGUAGE
    label: str = _identifier().classify(text)[0]
    return _VARIETIES.get(label, label)
