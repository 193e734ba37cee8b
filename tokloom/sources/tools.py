"""Reads tool calls and tool definitions as OpenAI, Anthropic, Gemini, LangChain and ShareGPT write them."""

from typing import Any

from tokloom.core.errors import RecordError
from tokloom.sources.fields import EMPTY, plain_name
from tokloom.sources.jsons import parsed
from tokloom.sources.keys import Keys
from tokloom.sources.unused import Leftover
from tokloom.store.record import ToolCall

CALL_IDS = ("toolcallid", "tooluseid", "callid")


def read_calls(given: Any, name: str, left: list[Leftover]) -> list[ToolCall]:
    """One call or a list of them, perhaps as JSON text. Their other keys are added to `left`."""
    given = parsed(given, python=True)
    calls = map(parsed, given if isinstance(given, list) else [given])
    return [read_call(Keys(call if isinstance(call, dict) else {}, name), left) for call in calls]


def read_call(outer: Keys, left: list[Leftover]) -> ToolCall:
    outer.take("type")
    call_id = outer.text("id", *CALL_IDS)
    path, function = outer.entry("function")
    keys = Keys(function, path) if isinstance(function := parsed(function), dict) else outer
    name, arguments = keys.take("name"), keys.take("arguments", "args", "parameters", "input")
    if keys is outer and name is None:  # {"function": NAME, "arguments": ...}
        name = function
    elif keys is outer and function is not None:
        left.append(Leftover(path, function, "answer"))
    if not isinstance(name, str):
        raise RecordError("malformed conversation: a tool call is not an object with a name")
    rest = outer.leftovers("answer") + (keys.leftovers("answer") if keys is not outer else [])
    if arguments is None and (objects := [key for key, value, _ in rest if isinstance(parsed(value), dict)]):
        raise RecordError(f"malformed conversation: a tool call has no arguments, but {objects[0][:80]}")
    left += rest
    return ToolCall(name, {} if arguments is None else parsed(arguments), call_id)


def definitions(given: Any) -> list[Any]:
    """Each tool's definition, with its schema under `parameters`."""
    given = parsed(given, python=True)
    tools = []
    for tool in map(parsed, given if isinstance(given, list) else [given]):
        if not isinstance(tool, dict):
            if tool not in EMPTY:
                tools.append(tool)
        elif key := next((key for key in tool if plain_name(str(key)) == "functiondeclarations"), None):
            tools += definitions(tool[key]) + definitions({name: tool[name] for name in tool if name != key})
        elif "input_schema" in tool and "parameters" not in tool:
            tools.append({"parameters" if key == "input_schema" else key: tool[key] for key in tool})
        elif tool:
            tools.append(tool)
    return tools
