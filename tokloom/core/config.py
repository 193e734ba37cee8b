"""Reads parameters from a YAML or JSON file, and from KEY=VALUE changes.

msgspec checks the types and limits; this module adds the key and the nearest valid name to its message.
"""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect as types

from tokloom.core.encodings import encoding_of, lines_before
from tokloom.core.errors import UserError, nearest
from tokloom.core.settings import Settings


def _options(kind: types.Type) -> tuple[types.Type, ...]:
    return kind.types if isinstance(kind, types.UnionType) else (kind,)


def _typed_keys(section: types.Type, prefix: str = "") -> Iterator[tuple[str, types.Type]]:
    for option in _options(section):
        for field in option.fields if isinstance(option, types.StructType) else ():
            yield prefix + field.name, field.type
            yield from _typed_keys(field.type, f"{prefix}{field.name}.")


_TYPES = dict(_typed_keys(types.type_info(Settings)))  # by dotted key


def choices(key: str) -> list[str]:
    """The words that a parameter's type allows, such as the strategies of `pack.strategy`."""
    kind = _TYPES.get(key, types.AnyType())
    options = _options(kind.item_type if isinstance(kind, types.VarTupleType) else kind)
    literals = [option for option in options if isinstance(option, types.LiteralType)]
    return [str(word) for literal in literals for word in literal.values]


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as the number that DVC takes it for, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise yaml.MarkedYAMLError(problem=f"{twice[0]} is set twice")
    return dict(pairs)


def read_text(path: Path) -> str:
    """A config or template file."""
    try:
        raw = path.read_bytes()
        return raw.decode(encoding_of(raw)).removeprefix("\ufeff")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        line = lines_before(error) + 1
        raise UserError(f"{path}:{line}: not in the encoding UTF-8; save it as UTF-8") from None


def read_config(path: Path) -> dict[str, Any]:
    """tokloom's keys in a YAML or JSON file, each checked. Only a project's params.yaml may hold others."""
    values = read_mapping(path)
    try:
        if path.name == "params.yaml" and path.with_name("dvc.yaml").is_file():
            values = _without_users_keys(values, path.with_name("dvc.yaml"))
        if not values:
            raise UserError("holds none of tokloom's parameters; write some, such as `data: FOLDER`")
        values = dict(as_declared(values))
        convert_settings(values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return values


def _without_users_keys(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """A key is the user's if a stage reads it, or if it looks like none of tokloom's."""
    known, used = Settings.__struct_fields__, used_names(read_mapping(path))
    for name, value in values.items():
        if name not in known and name not in used and (meant := _resembles(name, value)):
            raise UserError(
                f"{name}: unknown key; did you mean {meant}? If it is your own, list it in the `params` "
                "of your stage in dvc.yaml"
            )
    return {name: value for name, value in values.items() if name in known}


def _resembles(name: object, value: Any) -> str | None:
    """The key that a top-level one may be meant for: misspelt, or outside its section."""
    word = str(name).lower().replace("-", "_")
    if not isinstance(value, dict):
        inner = [key for key in _TYPES if "." in key and (word == key or key.endswith(f".{word}"))]
        if inner and word not in Settings.__struct_fields__:
            return min(inner, key=lambda key: key.startswith("source."))
    for key in difflib.get_close_matches(word, Settings.__struct_fields__, cutoff=0.6):
        same_keys = isinstance(value, dict) and value and all(f"{key}.{inner}" in _TYPES for inner in value)
        if same_keys or difflib.SequenceMatcher(a=word, b=key).ratio() >= 0.75:
            return key
    return None


def read_mapping(path: Path) -> dict[str, Any]:
    """A YAML or JSON file of keys and values."""
    text = read_text(path)
    try:
        try:
            # JSON is nearly YAML, but for its tabs and surrogate pairs.
            values = json.loads(text, object_pairs_hook=_without_repeats)
        except ValueError:
            values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        odd = re.search(r"^ *\t|:\xa0", text, re.MULTILINE) and not text.lstrip().startswith("{")
        advice = "; indent and separate with plain spaces, not tabs or no-break spaces" if odd else ""
        raise UserError(f"{path}{line}: not valid YAML or JSON: {error.problem}{advice}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{path}: not a YAML or JSON file; save it as UTF-8 text") from error
    if not isinstance(values, dict | None):
        raise UserError(f"{path}: expected lines of `key: value`, as in params.yaml")
    return values or {}


def parse_change(change: str) -> dict[str, Any]:
    """`pack.max_len=512` as nested keys."""
    key, equals, text = change.partition("=")
    if not equals:
        raise UserError(f"-S {change}: expected KEY=VALUE, such as text_max_len=64")
    try:
        value = yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        value = text
    kind = _TYPES.get(key.strip())
    options = {type(option) for option in _options(kind)} - {types.NoneType} if kind else set()
    if options == {types.StrType} or (options == {types.StrType, types.VarTupleType} and text[:1] != "["):
        # `Query: ` is not a mapping and `007` is not a number where only text is valid.
        value = value if text == "null" or (text[:1] in ("'", '"') and isinstance(value, str)) else text
    for name in reversed(key.strip().split(".")):
        value = {name: value}
    return dict(value)


def convert_settings(values: dict[str, Any]) -> Settings:
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise UserError(_explain(str(error), values)) from None
    except UnicodeEncodeError as error:
        raise UserError(f"{error.object}: not valid UTF-8; type it again") from None


def as_declared(value: Any, key: str = "") -> Any:
    """The value in its key's type, where YAML has read another and only one thing can be meant.

    A key with nothing after it reads as null, which is an empty text, list or section. A number may be
    quoted.
    """
    if isinstance(value, dict) and (not key or key in _TYPES):
        return {name: as_declared(value[name], f"{key}.{name}".lstrip(".")) for name in value}
    options = _options(_TYPES.get(key, types.AnyType()))
    if value is None and len(options) == 1:
        is_name = getattr(options[0], "min_length", None) or getattr(options[0], "pattern", None)
        return None if is_name else _EMPTY.get(type(options[0]), lambda: None)()
    if isinstance(value, list):
        return [item if item is None else as_declared(item, key) for item in value]
    kinds = {type(one.item_type if isinstance(one, types.VarTupleType) else one) for one in options}
    if isinstance(value, str) and kinds & {types.IntType, types.FloatType}:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(re.sub(r"^\s*\.", "0.", value), type=int | float)
    return value


_EMPTY: dict[type, Any] = {types.StructType: dict, types.VarTupleType: list, types.StrType: str}


def takes_list(key: str) -> bool:
    return any(isinstance(option, types.VarTupleType) for option in _options(_TYPES[key]))


def _explain(message: str, values: Any) -> str:
    """msgspec's message with the key first, then the wrong value and the nearest valid name."""
    problem, _, location = message.partition(" - at ")
    path = location.partition("$")[2].strip(".`")  # such as source[0].images
    key = re.sub(r"\[\d+\]", "", path)
    if problem.startswith("Object contains unknown field"):
        name = problem.partition("`")[2][:-1]
        siblings = [other.rpartition(".")[2] for other in _TYPES if other.rpartition(".")[0] == key]
        elsewhere = [other for other in _TYPES if f".{other}".endswith(f".{name}")]
        elsewhere.sort(key=lambda other: other.startswith("source.") != key.startswith("source"))
        hint = f"did you mean {elsewhere[0]}?" if elsewhere else nearest(name, siblings)
        return f"{path}{'.' if path else ''}{name}: unknown key; {hint}"
    if location.startswith("`key`"):
        return f"{path or 'the top level'}: unknown key; every key is a name, not a number or a boolean"
    for name, index in re.findall(r"(\w+)|\[(\d+)\]", path):
        values = values[name or int(index)]
    shown = "a mapping" if isinstance(values, dict) else json.dumps(values, default=str, ensure_ascii=False)
    expected = problem.partition(", got")[0].replace("`array`", "a list such as [a, b]")
    expected = "a valid choice" if problem.startswith("Invalid enum") else expected.removeprefix("Expected ")
    words = choices(key)
    hint = f"; {nearest(values, words)}" if words else ""
    if len(words) == 1 and not hint.endswith("?"):
        others = "true, false" if key == "sample.dedup" else "a whole number from 1 up"
        hint = f"; give {others}, or {words[0]}"
    if values is False and key.endswith("filter.languages"):
        hint = '; YAML reads no as false, so write "no" for Norwegian'
    return f"{path}: expected {expected}, not {shown}{hint}"


def listed_keys(stage: Any) -> Iterator[str]:
    """The dotted keys of params.yaml in a stage's `params`, also under `foreach`."""
    body = stage.get("do", stage) if isinstance(stage, Mapping) else {}
    for item in body.get("params") or ():
        names = item.get("params.yaml") or () if isinstance(item, Mapping) else [item]
        yield from map(str, names)


def used_names(document: Mapping[str, Any]) -> set[str]:
    """The top-level keys that any stage lists, or that appear in a `${...}`."""
    listed = {key.partition(".")[0] for stage in stages_of(document).values() for key in listed_keys(stage)}
    return listed | set(re.findall(r"\$\{\s*([^\s.\[}]+)", str(document)))


def stages_of(document: Mapping[str, Any]) -> Mapping[str, Any]:
    stages = document.get("stages")
    return stages if isinstance(stages, Mapping) else {}


def is_tokloom_stage(name: str, stage: Any) -> bool:
    """Whether it runs the script that `tokloom init` writes for that name, by whatever command."""
    return isinstance(stage, Mapping) and re.search(rf"stages[./]{name}\b", str(stage.get("cmd"))) is not None
