"""`tokloom init --upgrade`: writes tokloom's stages again, and adds the keys that params.yaml lacks.

The user's values, comments and stages stay, and so do their additions to tokloom's stages. Every new file is
worked out before the first is written.
"""

import io
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import YAMLError
from ruamel.yaml.util import load_yaml_guess_indent

from tokloom.core.config import is_tokloom_stage, read_config, read_text, takes_list
from tokloom.core.errors import UserError, first_line
from tokloom.core.settings import ABOUT, Settings
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.pipeline.settings import build_settings
from tokloom.project.init import write_ignores
from tokloom.project.templates import COMMENT_COLUMN, comment, parameter_values, project_files
from tokloom.runner.fingerprints import PIN, installed_pin


def upgrade(folder: Path) -> list[str]:
    """Returns lines for the user."""
    if not (folder / PIN).exists():
        raise UserError(
            f"{folder / PIN}: not found, so this is no tokloom project; name the project's folder"
        )
    settings = build_settings(layers=[read_config(folder / "params.yaml")])
    templates = project_files(settings, folder, pinned=True)
    pipeline = yaml.safe_load(templates["dvc.yaml"])
    contents = {name: text for name, text in templates.items() if not (folder / name).exists()}
    lines = [f"wrote {name}" for name in contents]
    edits: dict[str, Callable[[Any], Iterator[str]]] = {
        "params.yaml": lambda document: _add_parameters(document, settings),
        "dvc.yaml": lambda document: _add_stages(document, pipeline),
    }
    for name, edit in edits.items():
        if name not in contents:
            text, added = _edited(folder / name, edit)
            if name == "params.yaml" and (moved := _comments_above_lists(text)) != text:
                text, added = moved, [*added, "each list's comment, which now stands above it"]
            if added:
                contents[name] = text
                lines.append(f"changed in {name}: {', '.join(added)}")
    for name, text in templates.items():
        is_script = name.startswith("stages/") and "__init__" not in name
        if is_script and name not in contents and read_text(folder / name).splitlines() != text.splitlines():
            lines.append(f"kept your {name}; to get tokloom's, delete it and upgrade again")

    for name, text in contents.items():
        _replace(folder / name, text)
    lines += [f"updated {name}" for name in write_ignores(folder, settings.data)]
    _replace(folder / PIN, f"{installed_pin()}\n")
    return [*lines, f"pinned {folder} to tokloom {installed_pin()}"]


def _replace(path: Path, text: str) -> None:
    """Whole or not at all, through any link, and with the old permissions."""
    path = path.resolve()
    new = path.with_name(f".{path.name}.upgraded")
    storage.write_bytes(new, text.encode())
    if path.exists():
        shutil.copymode(path, new)
    new.replace(path)


def _edited(path: Path, edit: Callable[[Any], Iterator[str]]) -> tuple[str, list[str]]:
    """A YAML file's text after an edit, in its own layout, and what the edit says that it changed."""
    text = read_text(path)
    plain = text.replace("\r\n", "\n")
    editor = YAML()
    editor.preserve_quotes, editor.width = True, 2**20
    editor.explicit_start = plain.startswith("---")
    editor.representer.add_representer(
        type(None), lambda representer, _: representer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    try:
        document = editor.load(plain)
        _, indent, dash = load_yaml_guess_indent(plain)
    except YAMLError as error:
        raise UserError(f"{path}: not valid YAML ({first_line(error)}); fix it, and upgrade again") from error
    if not isinstance(document, CommentedMap):
        raise UserError(f"{path}: expected lines of `key: value`; fix it, and upgrade again")
    steps = (value.lc.col for value in document.values() if _is_block(value) and value.lc.col)
    editor.indent(
        mapping=next(steps, 2), sequence=2 if dash is None else max(indent, dash + 2), offset=dash or 0
    )
    added = list(edit(document))
    editor.dump(document, output := io.StringIO())
    return output.getvalue().replace("\n", "\r\n" if "\r\n" in text else "\n"), added


def _comments_above_lists(text: str) -> str:
    """See `params_yaml` for the reason."""
    names = "|".join(key.rpartition(".")[2] for key in ABOUT if takes_list(key))
    value = r"""(?:[^#'"\r\n]|"[^"\r\n]*"|'[^'\r\n]*')*?"""
    return re.sub(rf"(?m)^( *)((?:{names}):{value}) +(# [^\r\n]*)(\r?\n)", r"\1\3\4\1\2\4", text)


def _is_block(value: Any) -> bool:
    return isinstance(value, CommentedMap) and not value.fa.flow_style()


def _add_parameters(document: CommentedMap, settings: Settings) -> Iterator[str]:
    """Each missing key gets the value that it had while it was missing, so no result changes."""
    for key, value in (parameter_values(settings) | {"sample.split_seed": settings.seed}).items():
        section, _, name = key.rpartition(".")
        if section and document.get(section) is None:
            document[section] = CommentedMap()
        mapping = document[section] if section else document
        if name not in mapping:
            _append(mapping, name, value, "" if takes_list(key) else comment(key))
            yield key


def _append(section: CommentedMap, name: str, value: Any, remark: str) -> None:
    """Add a key directly below a section's last. ruamel.yaml keeps the lines after that in its comment."""
    below = ""
    last = section.ca.items.get(next(reversed(section), None), [None] * 3)[2]
    if last is not None:
        same_line, _, below = last.value.partition("\n")
        last.value = f"{same_line}\n"
    section[name] = value
    if isinstance(value, list) and last is not None:
        last.value += below
    elif not section.fa.flow_style() and (remark or below):
        section.yaml_add_eol_comment(remark or "added by tokloom", name, COMMENT_COLUMN)
        section.ca.items[name][2].value += f"\n{below}"


def _add_stages(document: CommentedMap, pipeline: Mapping[str, Any]) -> Iterator[str]:
    if not document.get("stages"):
        document["stages"] = CommentedMap()
    for name, wanted in pipeline["stages"].items():
        if name not in document["stages"]:
            document["stages"][name] = wanted
            yield f"the stage {name}"
        elif not is_tokloom_stage(name, document["stages"][name]):
            log.warning(f"dvc.yaml: the stage {name} does not run stages/{name}.py, so it is left as it is")
        else:
            for field, entries in wanted.items():
                added = () if field == "cmd" else _extend(document["stages"][name], field, entries)
                yield from (f"{entry} in {name}" for entry in added)
    yield from (f"the plot {entry}" for entry in _extend(document, "plots", pipeline["plots"]))


def _extend(section: CommentedMap, field: str, wanted: list[Any]) -> Iterator[str]:
    """Add the entries that a list lacks. The others keep the user's options, such as `push: false`."""
    present = set(map(_entry_name, section.get(field) or ()))
    for entry in wanted:
        if _entry_name(entry) not in present:
            if section.get(field) is None:
                section[field] = []
            section[field].append(entry)
            yield _entry_name(entry)


def _entry_name(entry: Any) -> str:
    return str(next(iter(entry), "") if isinstance(entry, Mapping) else entry)
