"""Each short cut for conversations against the long way that it replaces."""

from unittest.mock import patch

import jinja2.sandbox
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model.test_text import FAMILIES, each_family
from tests.runs import slow_unless
from tokloom.chat import rendering
from tokloom.chat.chat import Mode
from tokloom.chat.chat import chat_tokenizer as loaded
from tokloom.chat.escapes import RESERVED
from tokloom.chat.loss_mask import SpanEncoder
from tokloom.chat.rendering import Message, Sandbox
from tokloom.chat.shapes import Shapes
from tokloom.core.errors import RecordError
from tokloom.core.settings import Fields, TokeniseSettings
from tokloom.sources.fields.unused import FieldLog
from tokloom.sources.layouts.slots import Slots
from tokloom.sources.layouts.turns import TurnReader
from tokloom.sources.options import ReadOptions
from tokloom.sources.records import PlainConversations, records
from tokloom.store.record import RecordSequence, ToolCall, Turn
from tokloom.tokenizer.engines import AWKWARD
from tokloom.tokenizer.resolve import resolve

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
WORDS = (
    " ",
    "\n",
    "\n\n",
    "\t",
    "é",
    "e\u0301",
    "▁",
    "<",
    "<think>",
    "</think>",
    "<image>",
    "<|im_end|>",
    "</s>",
    "<|end|>",
    "12½",
)
pieces = st.sampled_from([*WORDS, *AWKWARD]) | st.text(
    st.characters(codec="utf-8", exclude_characters=RESERVED)
)
texts = st.lists(pieces, max_size=4).map("".join)


@st.composite
def conversations(draw):
    turns = [Turn("system", (draw(texts),))] if draw(st.booleans()) else []
    for number in range(draw(st.integers(1, 3))):
        turns.append(Turn("user", (draw(texts),)))
        if not draw(st.integers(0, 3)):
            call = ToolCall("find", {"query": draw(texts)}, f"{number:09}")
            turns += [Turn("assistant", (), (call,)), Turn("tool", (draw(texts),), call_id=call.id)]
        turns.append(Turn("assistant", (draw(texts),), reasoning=draw(st.just("") | texts)))
    return RecordSequence(tuple(turns))


def comparable(chat):
    if isinstance(chat, RecordError):
        return str(chat)
    return [[value.tolist() if isinstance(value, np.ndarray) else value for value in one] for one in chat]


def chat_tokenizer(model):
    return loaded(resolve(TokeniseSettings(tokenizer=str(model))))


@pytest.mark.parametrize(
    "name",
    slow_unless([*FAMILIES, "smolvlm2", "llava_1_5", "llava_next"], "qwen3", "phi3_5", "llava_1_5"),
    scope="session",
)
def test_a_fast_batch_equals_the_reference_on_each_conversation(models, name):
    chat = chat_tokenizer(models / name)

    @quick
    @given(
        st.lists(conversations(), min_size=1, max_size=4),
        st.sampled_from(["assistant", "last", "all"]),
        st.none() | st.integers(20, 400),
    )
    def check(batch, train_on, max_len):
        fast, _ = chat.encode_all(batch, Mode(train_on, max_len, fast=True))
        with patch.object(Shapes, "example", return_value=None):
            slow = [chat.encode_all([one], Mode(train_on, max_len))[0][0] for one in batch]
        assert list(map(comparable, fast)) == list(map(comparable, slow))

    check()


@pytest.mark.parametrize(
    "name",
    slow_unless(
        ["qwen3", "llama3_1", "gpt_oss", "gemma3", "phi3_5", "llava_1_5", "llava_next", "smolvlm2"],
        "qwen3",
        "phi3_5",
        "llava_1_5",
    ),
    scope="session",
)
def test_the_reference_is_left_only_the_text_that_the_tokens_do_not_spell(models, name, monkeypatch):
    slow, by_reference = [], SpanEncoder.by_reference
    monkeypatch.setattr(
        SpanEncoder, "by_reference", lambda *given: slow.append(given[1]) or by_reference(*given)
    )
    answers = "Teal, or 緑.", "cafe\u0301", "👍🏽 \n\n    done"
    batch = [RecordSequence((Turn("user", ("Well?",)), Turn("assistant", (text,)))) for text in answers]
    _, notes = chat_tokenizer(models / name).encode_all(batch, Mode(fast=True))
    # Qwen's normaliser composes the accent.
    assert (notes, [answers[1] in text for text in slow]) == ([], [True] * (name == "qwen3"))


@each_family
def test_each_example_takes_work_that_is_linear_in_the_turns(models, name, monkeypatch):
    chat, render, rendered = chat_tokenizer(models / name), rendering.Renderer.render, []
    monkeypatch.setattr(
        rendering.Renderer, "render", lambda *given: rendered.append(len(given[1])) or render(*given)
    )
    call = ToolCall("find", {"query": "rain"}, "call12345")
    exchange = (
        Turn("user", ("Well?",)),
        Turn("assistant", (), (call,)),
        Turn("tool", ("Wet",), call_id=call.id),
    )
    work = []
    for count in (10, 100):
        examples = chat.encode(RecordSequence((*exchange, Turn("assistant", ("Yes.",))) * count), Mode())
        work.append(sum(rendered) / len(examples))
        rendered.clear()
    assert work[1] <= 11 * work[0]


OBJECTS = "message", "mapping", "text", "loop", "space", "[1]"
ATTRIBUTES = "role", "missing", "items", "pop", "_index", "__class__", "format", "strip", "index", "_iterator"


@pytest.mark.parametrize("subject", OBJECTS)
def test_the_sandbox_allows_and_refuses_what_jinjas_own_does(subject):
    def outcome(environment, use):
        source = "{% set space = namespace(role=1) %}{% for _ in [0] %}{{ " + use + " }}{% endfor %}"
        content = {"role": "user", "items": 2, "__class__": 3}
        try:
            template = environment.from_string(source)
            return template.render(message=Message(7, content), mapping=content, text=" {0.__class__} ")
        except Exception as error:
            return type(error)

    for name in ATTRIBUTES:
        for use in (" is defined", " is number", "()", "('role')"):
            use = f"{subject}.{name}{use}"
            assert outcome(Sandbox(), use) == outcome(jinja2.sandbox.ImmutableSandboxedEnvironment(), use), (
                use
            )


roles = st.sampled_from(["user", "assistant", "system", "human", "gpt", "tool", "User", "function_call", ""])
messages = st.sampled_from([("role", "content"), ("from", "value")]).flatmap(
    lambda keys: st.fixed_dictionaries({keys[0]: roles, keys[1]: texts | st.none()})
)


@settings(quick, max_examples=300)
@given(st.lists(messages, max_size=3), st.booleans())
def test_plain_messages_are_read_as_any_others_are(listed, literal):
    def outcome(reader):
        try:
            return reader.read(listed, "messages"), reader.slots._found, reader.left
        except RecordError as error:
            return str(error)

    general = TurnReader((), [], Slots(literal))
    general._plain = lambda messages: []
    assert outcome(TurnReader((), [], Slots(literal))) == outcome(general)


spoken = st.sampled_from([("role", "content"), ("from", "value")]).flatmap(
    lambda keys: st.lists(
        st.fixed_dictionaries({keys[0]: roles, keys[1]: texts | st.just("data:image/png;base64,AAAA")}),
        max_size=2,
    ).map(lambda listed: [*listed, {keys[0]: "assistant", keys[1]: "Yes."}])
)
others = st.dictionaries(
    st.sampled_from(
        ["id", "source", "system", "split", "text", "tools", "image", "score", "conversations", "a.b"]
    ),
    st.none() | st.integers(0, 2) | texts | st.just({"note": "Some words that say quite a lot more."}),
    max_size=2,
)


@settings(quick, max_examples=500)
@given(
    st.sampled_from(["messages", "conversations", "talk"]),
    spoken,
    others,
    st.sampled_from([Fields(), Fields(conversation="talk"), Fields(group="id")]),
    st.booleans(),
)
def test_plain_conversations_are_read_as_any_others_are(key, listed, more, fields, images):
    row, logs = more | {key: listed}, (FieldLog(), FieldLog())
    options = ReadOptions(format="jsonl", objective="next_token", fields=fields, images=images)
    short = PlainConversations(options, logs[0]).records(row) or records(row, "a.jsonl", options, logs[0])
    assert (short, logs[0].summary()) == (records(row, "a.jsonl", options, logs[1]), logs[1].summary())


def test_the_commonest_rows_take_the_short_cut():
    plain = PlainConversations(ReadOptions(format="jsonl", objective="next_token"), FieldLog())
    assert plain.records(
        {"id": 7, "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}
    )
