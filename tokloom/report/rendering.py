"""The Jinja environment of the report and of `tokloom view`."""

from functools import cache
from pathlib import Path

import jinja2

from tokloom.core.errors import plural
from tokloom.report import charts
from tokloom.report.tokens import visible

FOLDER = Path(__file__).parent
CHARACTERS = 400  # of a name, a reason or a parameter


@cache
def environment(*folders: Path) -> jinja2.Environment:
    """For the templates in these folders and the report's. `style` has the style sheets of them all."""
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, FOLDER]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sheets = (path for folder in (FOLDER, *folders) for path in sorted(folder.glob("*.css")))
    made.globals["style"] = "".join(path.read_text(encoding="utf-8") for path in sheets)
    made.filters.update(n="{:,}".format, share="{:.1%}".format, css="{:.2%}".format)
    made.filters.update(plural=plural, users=_users_text, cell_paths=charts.cell_paths)
    return made


def _users_text(value: object) -> str:
    text = str(value)
    return visible(text[:CHARACTERS]) + ("…" if len(text) > CHARACTERS else "")
