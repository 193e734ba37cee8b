"""Conversations as other tools write them, for tests to read."""

import json

RAIN = {"name": "rain", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
OSLO, ROME = ({"name": "rain", "arguments": {"city": city}} for city in ("Oslo", "Rome"))


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def turn(role, *parts, **more):
    return {"role": role, "parts": list(parts), **more}


def asking(*content, **more):
    answer = said("assistant", [{"type": "text", "text": "A"}])
    return {"messages": [said("user", list(content)), answer], **more}


def _openai(call, number):
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    return {"id": number, "type": "function", "function": function}


WITH_IDS = {
    "openai": {
        "tools": [RAIN],
        "messages": [
            said("user", "Q"),
            said("assistant", None, tool_calls=[_openai(OSLO, "1"), _openai(ROME, "2")]),
            said("tool", "no", tool_call_id="1"),
            said("tool", "yes", tool_call_id="2"),
        ],
    },
    "langchain": {
        "messages": [
            said("user", "Q", tools=json.dumps([RAIN])),
            said(
                "ai",
                "",
                tool_calls=[
                    {"name": "rain", "args": call["arguments"], "id": number, "type": "tool_call"}
                    for call, number in ((OSLO, "1"), (ROME, "2"))
                ],
            ),
            said("tool", "no", tool_call_id="1"),
            said("tool", "yes", tool_call_id="2"),
        ],
    },
    "anthropic": {
        "tools": [{"name": "rain", "input_schema": RAIN["parameters"]}],
        "messages": [
            said("user", "Q"),
            said(
                "assistant",
                [
                    {"type": "tool_use", "id": number, "name": "rain", "input": call["arguments"]}
                    for call, number in ((OSLO, "1"), (ROME, "2"))
                ],
            ),
            said(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "1", "content": "no"},
                    {"type": "tool_result", "tool_use_id": "2", "content": [{"type": "text", "text": "yes"}]},
                ],
            ),
        ],
    },
}


def _calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"properties": {key: {"type": "string"} for key in arguments}}
    messages = [said("user", "Q"), said("assistant", "", tool_calls=[call])]
    return {"messages": messages, "tools": [{"name": name, "parameters": schema}]}


CALLING = [_calling("rain", city="Oslo"), _calling("play", genre="jazz")]
