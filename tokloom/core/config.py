"""Settings from a preset, a file and KEY=VALUE changes, each refused with its key if it is wrong."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect as types

from tokloom.core.dvc_file import used_names
from tokloom.core.errors import UserError, nearest
from tokloom.core.rules import check_together
from tokloom.core.settings import DEMO, DEMO_PRESETS, PRESETS, Settings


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


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise yaml.MarkedYAMLError(problem=f"{twice[0]} is set twice")
    return dict(pairs)


def read_text(path: Path) -> str:
    """A small file that a person saved: UTF-8, UTF-16 with its mark, or Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from error
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def read_config(path: Path) -> dict[str, Any]:
    """tokloom's keys in a YAML or JSON file, each checked. Only a project's params.yaml may hold others."""
    values = read_mapping(path)
    try:
        if path.name == "params.yaml" and path.with_name("dvc.yaml").is_file():
            values = _without_users_keys(values, path.with_name("dvc.yaml"))
        if not values:
            raise UserError("holds none of tokloom's parameters; write some, such as `data: FOLDER`")
        return dict(_checked(values, types.type_info(Settings), ""))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _without_users_keys(values: dict[str, Any], pipeline: Path) -> dict[str, Any]:
    """A key is the user's if a stage reads it, or if it looks like none of tokloom's."""
    known = Settings.__struct_fields__
    suspects = {
        name: meant for name in values if name not in known and (meant := _resembles(name, values[name]))
    }
    for name in sorted(suspects.keys() - used_names(read_mapping(pipeline)), key=str) if suspects else ():
        raise UserError(
            f"{name}: unknown key; did you mean {suspects[name]}? If it is your own, list it in the `params` "
            "of your stage in dvc.yaml"
        )
    return {name: value for name, value in values.items() if name in known}


def _resembles(name: object, value: Any) -> str | None:
    """The key that a top-level one may be meant for: misspelt, or outside its section."""
    keys, word = _keys(types.type_info(Settings)), str(name).lower().replace("-", "_")
    if not isinstance(value, dict):
        inner = [key for key in keys if "." in key and (word == key or key.endswith(f".{word}"))]
        if inner and word not in Settings.__struct_fields__:
            return inner[0]
    for key in difflib.get_close_matches(word, Settings.__struct_fields__, cutoff=0.6):
        same_keys = isinstance(value, dict) and value and all(f"{key}.{inner}" in keys for inner in value)
        if same_keys or difflib.SequenceMatcher(a=word, b=key).ratio() >= 0.75:
            return key
    return None


def read_mapping(path: Path) -> dict[str, Any]:
    """A YAML or JSON file of keys and values."""
    text = read_text(path)
    try:
        try:
            # JSON is nearly YAML, but for its tabs and surrogate pairs.
            values = json.loads(text, object_pairs_hook=_each_once)
        except ValueError:
            values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        odd = re.search(r"^ *\t|:\xa0", text, re.MULTILINE) and not text.lstrip().startswith("{")
        cure = "; indent and part with plain spaces, not tabs or no-break spaces" if odd else ""
        raise UserError(f"{path}{line}: not valid YAML or JSON: {error.problem}{cure}") from error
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
    kind = _keys(types.type_info(Settings)).get(key.strip())
    if kind and all(isinstance(option, types.StrType | types.NoneType) for option in _options(kind)):
        # `Query: ` is not a mapping and `007` is not a number where only text can stand.
        value = value if text == "null" or (text[:1] in ("'", '"') and isinstance(value, str)) else text
    for name in reversed(key.strip().split(".")):
        value = {name: value}
    return dict(value)


def build_settings(preset: str = "captions", layers: Iterable[Mapping[str, Any]] = ()) -> Settings:
    """A preset with each layer of keys laid over it in turn."""
    if preset not in PRESETS:
        raise UserError(f"--preset: there is no {preset}; {nearest(preset, PRESETS)}")
    given = _merged(*layers)
    # A preset names a file of the demo; in other data the source has to be found.
    by_data = DEMO_PRESETS.get(preset, {}) if given.get("data", DEMO) == DEMO else {"source": "auto"}
    values = _checked(_merged(PRESETS[preset], by_data, given), types.type_info(Settings), "")
    settings = msgspec.convert(values, Settings)
    check_together(settings)
    return settings


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            old = result.get(key)
            if key == "source" and isinstance(old, str) and isinstance(value, dict):
                old = {"path": old}
            result[key] = _merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def _options(kind: types.Type) -> tuple[types.Type, ...]:
    return kind.types if isinstance(kind, types.UnionType) else (kind,)


def _keys(section: types.Type, prefix: str = "") -> dict[str, types.Type]:
    """Every dotted key below a section, with its type."""
    found = {}
    for option in _options(section):
        for field in option.fields if isinstance(option, types.StructType) else ():
            found[prefix + field.name] = field.type
            found |= _keys(field.type, f"{prefix}{field.name}.")
    return found


def _checked(value: Any, kind: types.Type, key: str) -> Any:
    """The value if it fits its type. msgspec would refuse the same, but in the words of its own model."""
    for option in _options(kind):
        # A section whose keys are all commented out reads as null.
        if isinstance(option, types.StructType) and (
            isinstance(value, dict) or (value is None and option is kind)
        ):
            fields = {field.name: field.type for field in option.fields}
            prefix = f"{key}." if key else ""
            for name in value or {}:
                if name not in fields:
                    raise UserError(f"{prefix}{name}: unknown key; {_meant(name, fields)}")
            return {name: _checked(item, fields[name], prefix + name) for name, item in (value or {}).items()}
        if isinstance(option, types.VarTupleType) and isinstance(value, list | tuple):
            return [_checked(item, option.item_type, f"{key}[{at}]") for at, item in enumerate(value)]
        if _fits(value, option):
            return value
    wanted = " or ".join(_wording(option) for option in _options(kind))
    literals = [option for option in _options(kind) if isinstance(option, types.LiteralType)]
    hint = nearest(value, (str(word) for literal in literals for word in literal.values))
    shown = "a mapping" if isinstance(value, dict) else json.dumps(value, default=str, ensure_ascii=False)
    raise UserError(f"{key}: expected {wanted}, not {shown}" + (f"; {hint}" if hint.endswith("?") else ""))


def _meant(name: object, beside: Iterable[str]) -> str:
    """A key may be misspelt, or stand in the wrong section."""
    elsewhere = [key for key in _keys(types.type_info(Settings)) if f".{key}".endswith(f".{name}")]
    return f"did you mean {elsewhere[0]}?" if elsewhere else nearest(name, beside)


def _fits(value: Any, kind: types.Type) -> bool:
    match kind:
        case types.IntType() | types.FloatType():
            right = type(value) is int or (type(value) is float and isinstance(kind, types.FloatType))
            return bool(
                right and (value > kind.gt if kind.ge is None else value >= kind.ge) and value <= kind.le
            )
        case types.StrType():
            long_enough = isinstance(value, str) and len(value) >= (kind.min_length or 0)
            return long_enough and bool(re.match(kind.pattern or "", value))
        case types.LiteralType():
            return value in kind.values
        case types.BoolType():
            return isinstance(value, bool)
    return value is None and isinstance(kind, types.NoneType)


def _wording(kind: types.Type) -> str:
    match kind:
        case types.IntType() | types.FloatType():
            noun = "a whole number" if isinstance(kind, types.IntType) else "a number"
            top = f" to {kind.le:g}" if kind.le and kind.le < 1e9 else " up"
            return f"{noun} above {kind.gt}" if kind.ge is None else f"{noun} from {kind.ge}{top}"
        case types.StrType():
            return "a name of letters, digits, dots and dashes" if kind.pattern else "text"
        case types.LiteralType():
            return " | ".join(map(str, kind.values))
        case types.BoolType():
            return "true or false"
        case types.VarTupleType():
            return "a list such as [a, b]"
        case types.StructType():
            return f"keys from {', '.join(field.name for field in kind.fields)}"
    return "null"
