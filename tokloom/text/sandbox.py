"""The Jinja sandbox that transformers renders templates in, without the checks whose outcome is certain.

Those checks take most of a template's time: each `message.role` raises and catches an exception, and each
`loop.last` is tested against a dozen types.
"""

from collections.abc import Mapping
from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class Message(dict[str, Any]):
    """A message that knows its index. The sandbox hides an attribute with such a name."""

    __slots__ = ("_index",)

    def __init__(self, index: int, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        self._index = index


_MAPPINGS, _MAPPING_ATTRIBUTES = {dict, Message}, set(dir(Message))
# The sandbox allows every public attribute of these, but for a string's two methods that reach further.
_HARMLESS, _GUARDED = {str, LoopContext, Namespace}, {"format", "format_map"}
_MISSING = object()


class Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind in _MAPPINGS and attribute not in _MAPPING_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        is_allowed = kind in _HARMLESS and attribute[:1] != "_" and attribute not in _GUARDED
        if is_allowed and (value := getattr(obj, attribute, _MISSING)) is not _MISSING:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if type(function) is not BuiltinMethodType or type(function.__self__) is not str:
            return super().call(context, function, *args, **keywords)
        # Jinja passes these for functions that take its context.
        keywords.pop("_loop_vars", None)
        keywords.pop("_block_vars", None)
        return function(*args, **keywords)
