"""`source.system`, `prompt` and `answer`: texts in which `{column}` stands for a row's value.

No code runs.
"""

import re
import string
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tokloom.core.errors import UserError

_COLUMN = r"[^\W\d][\w .\[\]/-]*(?<! )"
_FOREIGN = re.compile(rf"\{{%|\{{\{{ +{_COLUMN} +\}}\}}|\{{{_COLUMN}(?:![rsa]|:[^\s{{}}]+)\}}")


class Template(NamedTuple):
    texts: tuple[str, ...]  # before each column, and after the last
    columns: tuple[str, ...]  # names or paths, as in `source.fields`


def template_key(role: str) -> str:
    """The column under which a row holds what the role's template made of it."""
    return f"{role} template"


def check_template(key: str, text: str) -> None:
    if foreign := _FOREIGN.search(text):
        fix = "write {column} or {column.0.name}; for anything more, use source.map"
        raise UserError(f"{key}: a template runs no code and has no {foreign[0]}; {fix}")


@lru_cache(maxsize=64)
def template_of(text: str) -> Template:
    """As for `str.format`, where `{{` is a brace.

    If single braces hold no column, as in JSON, none is doubled.
    """
    texts, columns = [""], []
    with suppress(ValueError):
        for literal, name, form, _ in string.Formatter().parse(text):
            texts[-1] += literal
            if name is not None:
                if form or not re.fullmatch(rf"{_COLUMN}|\d+", name):
                    raise ValueError(name)
                texts.append("")
                columns.append(name)
        return Template(tuple(texts), tuple(map(_as_path, columns)))
    pieces = re.split(rf"\{{({_COLUMN})\}}", text)
    return Template(tuple(pieces[::2]), tuple(map(_as_path, pieces[1::2])))


def _as_path(name: str) -> str:
    return re.sub(r"\[([^]]*)\]", r".\1", name)
