"""Text models by name: ids against `apply_chat_template`, and labels against what the model must generate."""

import copy
import itertools
import json
import random
import re
from typing import NamedTuple

import jinja2
import numpy as np
import pytest
import transformers

import tokloom
from tests.runs import SMOLLM2, build, cli, slow_unless, write_jsonl
from tests.training.support import built, chat, supervised_texts
from tests.training.test_conversations import template
from tokloom.cli.main import main


class Family(NamedTuple):
    """What its template is known to do, from reading it."""

    stops: str
    lacks: str = ""  # what it has no place for
    reasoning: str = "reasoning_content"


NO_TOOLS = "definitions calls results"
FAMILIES = {
    "smollm3": Family("<|im_end|>", "calls reasoning"),
    "olmo2": Family("<|endoftext|>", f"{NO_TOOLS} reasoning"),
    "granite3_3": Family("<|end_of_text|>", "calls reasoning"),
    "llama3_1": Family("<|eot_id|>", "reasoning parallel beside"),
    "llama3_2": Family("<|eot_id|>", "reasoning parallel beside"),
    "qwen2_5": Family("<|im_end|>", "reasoning"),
    "qwen3": Family("<|im_end|>"),
    "gemma2": Family("<end_of_turn>", f"{NO_TOOLS} reasoning system repeats"),
    "gemma3": Family("<end_of_turn>", f"{NO_TOOLS} reasoning repeats"),
    "mistral_v0_2": Family("</s>", f"{NO_TOOLS} reasoning system repeats"),
    "mistral_nemo": Family("</s>", "reasoning beside"),
    "mistral_small3_2": Family("</s>", "reasoning beside"),
    "phi3_5": Family("<|end|>", f"{NO_TOOLS} reasoning"),
    "phi4_reasoning": Family("<|im_end|>", f"{NO_TOOLS} reasoning"),
    "deepseek_v3": Family("<｜end▁of▁sentence｜>", "definitions reasoning beside"),
    "deepseek_r1": Family("<｜end▁of▁sentence｜>", "definitions"),
    "gpt_oss": Family("<|return|> <|call|>", "parallel", "thinking"),
    "glm4_5": Family("<|user|> <|observation|>"),
    # Vision models, on text alone.
    "qwen3_vl": Family("<|im_end|>", "reasoning"),
    "qwen3_5": Family("<|im_end|>"),
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [
    {"type": "function", "function": {"name": "rain", "description": "Rain today", "parameters": SCHEMA}}
]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content, *cities):
    calls = [
        {"id": f"call_{city}", "type": "function", "function": {"name": "rain", "arguments": {"city": city}}}
        for city in cities
    ]
    return said("assistant", content, tool_calls=calls)


def result(city):
    return said("tool", f'Wet in "{city}"', tool_call_id=f"call_{city}")


ASK, ANSWER = said("user", "Is it raining?"), said("assistant", "Yes, everywhere.")
CONVERSATIONS = {
    "one": chat("Name a colour.", "Teal, or 緑."),
    "system": {
        "messages": [said("system", "Be a zyzzyva."), *chat("One?", "First.", "Two?", "Second.")["messages"]]
    },
    "several": chat("Say Yes.", "Yes.", "Say Yes.", "Yes.", "assistant\n42", "42"),
    "padded": chat("  One? \n", " First. ", "\nTwo?", "Second.\n\n"),
    "empty": chat("", "First.", "Two?", "", "Three?", "Third."),
    "reasoning": {
        "messages": [
            *(ASK, said("assistant", "First.", reasoning_content="Early thought")),
            *(said("user", "Two?"), said("assistant", "Second.", reasoning_content="Late thought")),
        ]
    },
    "a call": {"messages": [ASK, calling("", "Oslo"), result("Oslo"), ANSWER], "tools": TOOLS},
    "a last call": {"messages": [ASK, calling("Let me look.", "Oslo")], "tools": TOOLS},
    "parallel": {
        "messages": [ASK, calling("", "Oslo", "Rome"), *map(result, ("Oslo", "Rome")), ANSWER],
        "tools": TOOLS,
    },
}


def random_conversation(seed, takes_text_beside_calls):
    """Each string is unique, so that a test can tell where it went."""
    draw, numbers = random.Random(seed), itertools.count(1000)

    def answer(content="", cities=()):
        message = calling(content, *cities) if cities else said("assistant", content)
        return message | ({"reasoning_content": f"Thought {next(numbers)}"} if draw.random() < thinks else {})

    thinks, has_tools = draw.choice([0, 0.5, 1]), draw.random() < 0.6
    messages = [said("system", f"System {next(numbers)}")] * draw.randint(0, 1)
    for _ in range(draw.randint(1, 4)):
        messages.append(said("user", f"Question {next(numbers)}"))
        for _ in range(draw.randint(0, 2) * has_tools):
            cities = [str(next(numbers)) for _ in range(draw.choice([1, 1, 2, 3]))]
            call = answer(cities=cities)
            if takes_text_beside_calls and "reasoning_content" not in call and draw.random() < 0.3:
                call["content"] = f"Aside {next(numbers)}"
            messages += [call, *map(result, cities)]
        messages.append(answer(draw.choice(["Answer", "Answer", "(Answer", "$"]) + str(next(numbers))))
    return {"messages": messages} | ({"tools": TOOLS} if has_tools else {})


def one_call_each(messages):
    for message in messages:
        for at, call in enumerate(message.get("tool_calls", ())):
            yield (message if at == 0 else said("assistant", "")) | {"tool_calls": [call]}
            yield from (one for one in messages if one.get("tool_call_id") == call["id"])
        if "tool_calls" not in message and message["role"] != "tool":
            yield message


def as_documented(name, row):
    """What a user who knows the model would pass; what its template lacks, as the docs write it.

    Each answer's `wanted` are the strings that it must hold.
    """
    family, messages, tools = FAMILIES[name], copy.deepcopy(row["messages"]), row.get("tools")
    if "parallel" in family.lacks:
        messages = list(one_call_each(messages))
    if tools and "definitions" in family.lacks:
        system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        text = "\n\n".join([*system, f"<tools>\n{json.dumps(tools[0])}\n</tools>"])
        messages, tools = [said("system", text), *messages], None
    for message in messages:
        cities = [call["function"]["arguments"]["city"] for call in message.get("tool_calls", ())]
        message["wanted"] = [message.get("reasoning_content", ""), message["content"].strip(), *cities]
        thought = message.pop("reasoning_content", None)
        if thought and "reasoning" not in family.lacks:
            message[family.reasoning] = thought
        elif thought and not (cities and "beside" in family.lacks):
            message["content"] = "\n\n".join(
                filter(None, [f"<think>\n{thought}\n</think>", message["content"]])
            )
        if "tool_calls" in message and "calls" in family.lacks:
            calls = [
                f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>"
                for call in message.pop("tool_calls")
            ]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        for call in message.get("tool_calls", ()) if "deepseek" in name else ():
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            message["content"] = message["content"] or (None if name == "deepseek_v3" else "")
        if message["role"] == "tool" and "results" in family.lacks:
            message |= said("user", f"<tool_response>\n{message['content']}\n</tool_response>")
    if messages[0]["role"] == "system" and "system" in family.lacks:
        messages[:2] = [said("user", f"{messages[0]['content']}\n\n{messages[1]['content']}")]
    for at in reversed(range(1, len(messages))) if "repeats" in family.lacks else ():
        if messages[at]["role"] == messages[at - 1]["role"]:
            messages[at - 1]["content"] += "\n" + messages.pop(at)["content"]
    return messages, tools


def runs_of(labels):
    return np.flatnonzero(np.diff(labels != -100, prepend=False, append=False)).reshape(-1, 2).tolist()


# With this scope the tests of one family run one after another, and so load its tokenizer once.
QUICK = "llama3_1", "qwen3", "mistral_v0_2", "mistral_nemo", "phi3_5", "granite3_3"
each_family = pytest.mark.parametrize("name", slow_unless(FAMILIES, *QUICK), scope="session")


@each_family
def test_each_answer_is_supervised_once_and_whole_after_its_official_prompt(tmp_path, models, name):
    words, family = transformers.AutoTokenizer.from_pretrained(models / name), FAMILIES[name]
    if (models / name / "chat_template.json").exists():
        words.chat_template = json.loads((models / name / "chat_template.json").read_text())["chat_template"]
    stops, takes_text = family.stops.split(), "beside" not in family.lacks
    typed = f"Type {stops[0]} or {words.eos_token} here."
    rows = [row for case, row in CONVERSATIONS.items() if takes_text or case != "a last call"]
    rows += [random_conversation(seed, takes_text) for seed in range(30)]
    write_jsonl(tmp_path / "data/a.jsonl", [*rows, chat(typed, typed)])
    thinks = {"enable_thinking": True} if name == "qwen3_5" else {}
    keys = {"tokenise__template_kwargs": [f"{key}=true" for key in thinks]}
    keys |= {"pack__max_len": 512, "pack__overflow": "split"}
    build(out := tmp_path / "out", "chat", data=tmp_path / "data", model=models / name, **keys)
    *examples, spelt = tokloom.load(out)

    def ids_of(messages, tools, **options):
        if any(message["content"] is None for message in messages):  # which apply_chat_template would remove
            text = jinja2.Template(words.chat_template).render(
                messages=messages, **words.special_tokens_map, **options
            )
            return words.encode(text, add_special_tokens=False)
        return words.apply_chat_template(messages, tools=tools, return_dict=False, **options, **thinks)

    for index, row in enumerate(rows):
        messages, tools = as_documented(name, row)
        own = [example for example in examples if example.origin.index == index]
        runs = [(one.input_ids.tolist(), *run) for one in own for run in runs_of(one.labels)]
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        assert len(runs) == len(answers), row
        for at, (ids, start, stop) in zip(answers, runs, strict=True):
            assert ids[:start] == ids_of(messages[:at], tools, add_generation_prompt=True), row
            assert words.convert_ids_to_tokens(ids[stop - 1]) in stops, row
            answer = words.decode(ids[start:stop])
            assert [answer.count(text) > 0 for text in messages[at]["wanted"]] == [True] * len(
                messages[at]["wanted"]
            )
            assert answer.count(words.convert_ids_to_tokens(ids[stop - 1])) == 1, row
        # They are as few as can be: no example could have gone on as the next.
        for earlier, later in itertools.pairwise(own):
            stop = runs_of(earlier.labels)[-1][1]
            assert earlier.input_ids[:stop].tolist() != later.input_ids[:stop].tolist(), row
        # Where the official rendering has the last answer whole after its prompt, it is the last example.
        whole, (ids, start, stop) = ids_of(messages, tools), runs[-1]
        if whole[:stop] == ids[:stop]:
            assert ids == whole, row
        else:
            assert (
                name in ("deepseek_v3", "deepseek_r1", "glm4_5", "gpt_oss", "qwen3_5") or "mistral" in name
            ), row

    plain = ids_of(chat("Type or here.")["messages"], None, add_generation_prompt=True)
    special = set(words.convert_tokens_to_ids([*stops, words.eos_token]))
    prompt = spelt.input_ids[: runs_of(spelt.labels)[0][0]]
    assert [token for token in prompt if token in special] == [token for token in plain if token in special]
    assert sum(token in special for token in spelt.labels) == 1 and typed in supervised_texts(spelt, words)[0]

    metrics = json.loads((out / "metrics.json").read_text())
    assert not any(kind["supervised"] for kind in metrics.get("dropped_strings", {}).values())
    said_so = {"definitions": "definitions_as_text", "calls": "call_as_text", "results": "result_as_text"}
    said_so |= {"reasoning": "reasoning_as_text", "system": "system_as_user", "parallel": "calls_apart"}
    reported = {kind for kind in said_so if said_so[kind] in metrics["own_rendering"]}
    assert reported == set(family.lacks.split()) - {"repeats", "beside"}


@pytest.mark.slow
def test_reasoning_that_the_prompt_leaves_no_place_for_stops_and_each_fix_works(tmp_path, models):
    write_jsonl(tmp_path / "data/a.jsonl", [CONVERSATIONS["one"], *[CONVERSATIONS["reasoning"]] * 2])
    words = "run", "--model", models / "qwen3", "--data", "data", "--out", "out"
    off = "-Stokenise.template_kwargs=[enable_thinking=false]"
    refusal = cli(*words, off, cwd=tmp_path, status=2).stderr
    finding = "a.jsonl:2: the chat template dropped earlier reasoning"
    finding += ' (2 times, 2 in supervised answers, like "Early thought")'
    assert f"error: {finding}; set tokenise.template_kwargs to" in refusal
    assert f"warning: {finding}" in cli(*words, off, "-Stokenise.allow_dropped=true", cwd=tmp_path).stderr
    assert "Early thought" in (tmp_path / "out/report.html").read_text()
    assert "warning" not in cli(*words, off, "-Ssource.ignore=[reasoning]", cwd=tmp_path).stderr


@pytest.mark.parametrize("ids", [("", ""), ("call_0123456789_a", "call_0123456789_b")])
def test_calls_get_ids_that_mistral_accepts_and_results_keep_their_call(tmp_path, models, ids):
    text = json.dumps(CONVERSATIONS["parallel"]).replace("call_Oslo", ids[0]).replace("call_Rome", ids[1])
    row = json.loads(text)
    if ids[0]:
        row["messages"][2:4] = row["messages"][3:1:-1]
    examples = built(tmp_path, [row], model=models / "mistral_small3_2")
    text = examples.decode(examples[0].input_ids)
    calls = dict(re.findall(r'\[CALL_ID\] ?(\w{9})\[ARGS\] ?{"city": "(\w+)', text))
    assert calls == dict(re.findall(r'RESULTS\] ?(\w{9})\[TOOL_CONTENT\] ?Wet in "(\w+)', text))
    assert sorted(calls.values()) == ["Oslo", "Rome"]


@pytest.mark.parametrize(
    ("name", "given", "answer"),
    [
        ("qwen3", {"enable_thinking": False}, "Teal.<|im_end|>"),
        ("smollm3", {"enable_thinking": False}, "Teal.<|im_end|>"),
        ("llama3_1", {"date_string": "2 May 2020"}, "Teal.<|eot_id|>"),
    ],
)
@pytest.mark.slow
def test_template_kwargs_reach_the_template_and_its_generation_prompt(tmp_path, models, name, given, answer):
    keys = {"model": models / name, "tokenise__template_kwargs": [f"{key}={given[key]}" for key in given]}
    (example,) = built(tmp_path, [row := chat("Colour?", "Teal.")], **keys)
    words = transformers.AutoTokenizer.from_pretrained(models / name)
    assert example.input_ids.tolist() == words.apply_chat_template(
        row["messages"], return_dict=False, **given
    )
    assert supervised_texts(example, words) == [answer]
    main(["verify", str(tmp_path / "out"), "--against-source"])
    with pytest.raises(tokloom.UserError, match=f"does not read .*; did you mean {next(iter(given))}"):
        built(tmp_path, [row], model=models / name, tokenise__template_kwargs=[f"{next(iter(given))}s=1"])


@pytest.mark.slow
def test_a_system_prompt_that_changes_the_generation_prompt_changes_the_labels(tmp_path, models):
    rows = [chat("Q", "Teal.", system="Be brief. /no_think"), chat("Q", "<think>\n\n</think>\nTeal.")]
    examples = built(tmp_path, rows, model=models / "smollm3")
    assert [examples.decode(one.labels) for one in examples] == [
        "Teal.<|im_end|>",
        "<think>\n\n</think>\nTeal.<|im_end|>",
    ]
    assert examples.stores.tokens.meta.findings == []


@pytest.fixture(scope="module")
def smollm2():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.mark.slow
def test_special_tokens_are_added_and_matched_in_all_text(tmp_path, smollm2):
    words, tokens = copy.deepcopy(smollm2), ["<plan>", "<repo_name>"]
    words.add_tokens(tokens[:1], special_tokens=True)
    rows = [chat("Q <repo_name>", "<plan>A"), {"text": "<plan> of <repo_name>x"}]
    examples = built(tmp_path, rows, model=SMOLLM2, tokenise__special_tokens=tokens)
    assert examples[0].input_ids.tolist() == words.apply_chat_template(rows[0]["messages"], return_dict=False)
    assert examples[1].text_ids.tolist() == words.encode(rows[1]["text"])
    assert examples.vocabulary.size == len(examples.tokenizer()) == len(words) == len(smollm2) + 1
    main(["verify", str(tmp_path / "out"), "--against-source"])


@pytest.mark.slow
def test_a_template_named_tool_use_serves_conversations_with_tools(tmp_path, smollm2):
    words = copy.deepcopy(smollm2)
    for_tools = "{{ tools | tojson }}" + template(
        "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    )
    words.chat_template = {"default": template("{{ m.content }}"), "tool_use": for_tools}
    words.save_pretrained(tmp_path / "model")
    rows = [CONVERSATIONS["one"], CONVERSATIONS["a call"]]
    examples = built(tmp_path, rows, model=tmp_path / "model")
    for example, row in zip(examples, rows, strict=True):
        for official in (words, examples.tokenizer()):
            assert (
                example.input_ids.tolist()
                == official.apply_chat_template(row["messages"], row.get("tools"))["input_ids"]
            )
    assert examples.stores.tokens.meta.findings == []


TURN = "<|im_start|>{{ m.role }}:{{ m.content }}"
EACH = "{% for m in messages %}"
PROMPT = "{{ '<|im_start|>assistant:' if add_generation_prompt }}"


@pytest.mark.parametrize(
    "source",
    [
        EACH + TURN + "{{ '<|im_end|>' if not loop.last or add_generation_prompt }}{% endfor %}" + PROMPT,
        EACH + "{{ '<|im_end|>' if not loop.first }}" + TURN + "{% endfor %}<|im_end|>" + PROMPT,
        "{% macro all() %}" + EACH + TURN + "<|im_end|>{% endfor %}{% endmacro %}{{ all() | trim }}" + PROMPT,
        "{% for at in range(messages | length) %}{% set m = messages[at] %}"
        + TURN
        + "<|im_end|>{% endfor %}"
        + PROMPT,
    ],
    ids=["left open", "closed by the next", "in a macro", "by index"],
)
def test_the_rule_holds_for_templates_of_other_shapes(tmp_path, smollm2, source):
    (tmp_path / "own.jinja").write_text(source)
    (example,) = built(
        tmp_path, [chat("One", "First", "Two", "Second")], tokenise__chat_template=tmp_path / "own.jinja"
    )
    assert supervised_texts(example, smollm2) == ["First<|im_end|>", "Second<|im_end|>"]


@pytest.mark.parametrize(
    ("prompt", "answers"),
    [
        ("", [["<|im_start|>assistant:First<|im_end|>", "<|im_start|>assistant:Second<|im_end|>"]]),
        ("{{ '<|im_start|>other:' if add_generation_prompt }}", [["First<|im_end|>"], ["Second<|im_end|>"]]),
    ],
    ids=["none", "another header"],
)
def test_an_answer_follows_the_generation_prompt_whatever_that_is(tmp_path, smollm2, prompt, answers):
    (tmp_path / "own.jinja").write_text(EACH + TURN + "<|im_end|>{% endfor %}" + prompt)
    examples = built(
        tmp_path, [chat("One", "First", "Two", "Second")], tokenise__chat_template=tmp_path / "own.jinja"
    )
    assert [supervised_texts(example, smollm2) for example in examples] == answers


def test_results_that_a_template_writes_within_the_calls_turn_are_not_supervised(tmp_path, smollm2):
    source = (
        EACH
        + "{% if m.role != 'tool' %}"
        + TURN
        + "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}"
        "<issue_start>{{ loop.nextitem.content if not loop.last }}{% endif %}"
        "{{ '<|im_end|>' if not (m.tool_calls and loop.last) }}{% endif %}{% endfor %}" + PROMPT
    )
    (tmp_path / "own.jinja").write_text(source)
    (example,) = built(tmp_path, [CONVERSATIONS["a call"]], tokenise__chat_template=tmp_path / "own.jinja")
    call, answer = supervised_texts(example, smollm2)
    assert call.endswith('"Oslo"}}<issue_start>') and answer == "Yes, everywhere.<|im_end|>"
