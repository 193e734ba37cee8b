"""Text models by name: ids against `apply_chat_template`, and labels against what the model must generate."""

import copy
import json
import re
from typing import NamedTuple

import jinja2
import numpy as np
import pytest
import transformers

import tokloom
from tests.runs import SMOLLM2, build, cli, read_jsonl, slow_unless, write_jsonl
from tests.training.support import built, chat, supervised_texts
from tests.training.test_conversations import template
from tokloom.cli.main import main


class Family(NamedTuple):
    """What its template is known to do, from reading it."""

    stops: str
    lacks: str = ""  # what it has no place for
    drops: str = ""  # the kinds that it drops from CONVERSATIONS
    reasoning: str = "reasoning_content"


NO_TOOLS = "definitions calls results"
FAMILIES = {
    "smollm3": Family("<|im_end|>", "calls reasoning"),
    "olmo2": Family("<|endoftext|>", f"{NO_TOOLS} reasoning"),
    "granite3_3": Family("<|end_of_text|>", "calls reasoning"),
    "llama3_1": Family("<|eot_id|>", "reasoning", "text_beside_call"),
    "llama3_2": Family("<|eot_id|>", "reasoning", "text_beside_call"),
    "qwen2_5": Family("<|im_end|>", "reasoning"),
    "qwen3": Family("<|im_end|>", "", "earlier_reasoning"),
    "gemma2": Family("<end_of_turn>", f"{NO_TOOLS} reasoning system repeats"),
    "gemma3": Family("<end_of_turn>", f"{NO_TOOLS} reasoning repeats"),
    "mistral_v0_2": Family("</s>", f"{NO_TOOLS} reasoning system repeats"),
    "mistral_nemo": Family("</s>", "reasoning", "system_prompt text_beside_call"),
    "mistral_small3_2": Family("</s>", "reasoning", "text_beside_call"),
    "phi3_5": Family("<|end|>", f"{NO_TOOLS} reasoning"),
    "phi4_reasoning": Family("<|im_end|>", f"{NO_TOOLS} reasoning"),
    "deepseek_v3": Family("<｜end▁of▁sentence｜> <｜tool▁call▁end｜>", "definitions reasoning", "tool_call"),
    "deepseek_r1": Family("<｜end▁of▁sentence｜>", "definitions", "earlier_reasoning last_reasoning"),
    "gpt_oss": Family("<|return|> <|call|> <|end|>", "", "earlier_reasoning tool_call", "thinking"),
    "glm4_5": Family("<|user|> <|observation|>", "", "earlier_reasoning"),
    # Vision models, on text alone.
    "qwen3_vl": Family("<|im_end|>", "reasoning"),
    "qwen3_5": Family("<|im_end|>", "", "earlier_reasoning"),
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


def as_documented(name, row):
    """What a user who knows the model would pass; what its template lacks, as the docs write it."""
    family, messages, tools = FAMILIES[name], copy.deepcopy(row["messages"]), row.get("tools")
    if tools and "definitions" in family.lacks:
        messages, tools = [said("system", f"<tools>\n{json.dumps(tools[0])}\n</tools>"), *messages], None
    for message in messages:
        if thought := message.pop("reasoning_content", None):
            inline = {"content": f"<think>\n{thought}\n</think>\n\n{message['content']}"}
            message |= inline if "reasoning" in family.lacks else {family.reasoning: thought}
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
def test_ids_equal_the_templates_and_labels_are_what_the_model_generates(tmp_path, models, name):
    words, family = transformers.AutoTokenizer.from_pretrained(models / name), FAMILIES[name]
    if (models / name / "chat_template.json").exists():
        words.chat_template = json.loads((models / name / "chat_template.json").read_text())["chat_template"]
    stops = family.stops.split()
    typed = f"Type {stops[0]} or {words.eos_token} here."
    rows = [*CONVERSATIONS.values(), chat(typed, typed)]
    write_jsonl(tmp_path / "data/a.jsonl", rows)
    keys = {"sample__unsupported": "drop", "tokenise__allow_dropped": True}
    build(out := tmp_path / "out", "chat", data=tmp_path / "data", model=models / name, **keys)
    *examples, spelt = tokloom.load(out)
    refused = [row["reason"] for row in read_jsonl(out / "pack/dropped.jsonl")]
    assert refused == [
        "the chat template refused it: This model only supports single tool-calls at once!"
    ] * ("llama" in name)

    def ids_of(messages, tools, **options):
        if any(message["content"] is None for message in messages):  # which apply_chat_template would remove
            text = jinja2.Template(words.chat_template).render(
                messages=messages, **words.special_tokens_map, **options
            )
            return words.encode(text, add_special_tokens=False)
        return words.apply_chat_template(messages, tools=tools, return_dict=False, **options)

    for example in examples:
        case, ids = list(CONVERSATIONS)[example.origin.index], example.input_ids.tolist()
        messages, tools = as_documented(name, CONVERSATIONS[case])
        appended = [stops["tool_calls" in messages[-1]]] if name == "glm4_5" else []
        assert ids == ids_of(messages, tools) + words.convert_tokens_to_ids(appended), case

        answers, runs = (
            [at for at, one in enumerate(messages) if one["role"] == "assistant"],
            runs_of(example.labels),
        )
        assert len(runs) == len(answers), case
        for at, (start, stop) in zip(answers, runs, strict=True):
            assert words.convert_ids_to_tokens(ids[stop - 1]) in stops, case
            thinks = {"enable_thinking": True} if "reasoning_content" in messages[at] else {}
            prompt = ids_of(messages[:at], tools, add_generation_prompt=True, **thinks)
            if prompt[:-4] == ids[: len(prompt[:-4])]:
                # Its last token may merge with the answer's first, and `<think>` may be missing.
                shared = next((n for n, token in enumerate(prompt) if token != ids[n]), len(prompt))
                assert start == shared, case
            else:  # the template has since moved the system prompt or the tools
                assert name.startswith("mistral") and ids[start - 1] == prompt[-1], case
        assert words.decode(ids[runs[-1][1] :]).strip() in ("", words.eos_token), case

    plain = ids_of(chat("Type or here.", "Type or here.")["messages"], None) + words.convert_tokens_to_ids(
        stops[:1] * (name == "glm4_5")
    )
    special = set(words.convert_tokens_to_ids([*stops, words.eos_token]))
    assert [token for token in spelt.input_ids if token in special] == [
        token for token in plain if token in special
    ]
    assert typed in supervised_texts(spelt, words)[0]

    metrics = json.loads((out / "metrics.json").read_text())
    assert set(metrics.get("dropped_strings", ())) == set(family.drops.split())
    said_so = {"definitions": "definitions_as_text", "calls": "call_as_text", "results": "result_as_text"}
    said_so |= {"reasoning": "reasoning_as_text", "system": "system_as_user"}
    assert {kind for kind in said_so if said_so[kind] in metrics["own_rendering"]} == set(
        family.lacks.split()
    ) - {"repeats"}


@pytest.mark.slow
def test_a_loss_in_a_supervised_answer_stops_and_both_fixes_work(tmp_path, models):
    write_jsonl(tmp_path / "data/a.jsonl", [CONVERSATIONS["one"], *[CONVERSATIONS["reasoning"]] * 2])
    words = "--preset", "chat", "--model", models / "qwen3"
    refusal = cli("run", *words, "--data", "data", "--out", "out", cwd=tmp_path, status=2).stderr
    done = cli("run", *words, "--data", "data", "--out", "out", "-Stokenise.allow_dropped=true", cwd=tmp_path)
    finding = "a.jsonl:2: the chat template dropped earlier reasoning"
    finding += ' (2 times, 2 in supervised answers, like "Early thought")'
    assert f"error: {finding}; set tokenise.train_on to last" in refusal
    assert f"warning: {finding}; set tokenise.train_on to last" in done.stderr
    assert finding in cli("check", "data", *words, cwd=tmp_path).stdout
    assert "Early thought" in (tmp_path / "out/report.html").read_text()
    figures = json.loads((tmp_path / "out/metrics.json").read_text())["dropped_strings"]["earlier_reasoning"]
    assert (figures["count"], figures["supervised"], figures["example"]) == (2, 2, "Early thought")
    done = cli("run", *words, "--data", "data", "--out", "out", "-Stokenise.train_on=last", cwd=tmp_path)
    assert "warning" not in done.stderr and "dropped earlier reasoning (2 times, like" in done.stdout


@pytest.mark.slow
def test_reasoning_inside_the_content_is_missed_too(tmp_path, models):
    examples = built(
        tmp_path,
        [chat("Q", "<think>\nA zyzzyva.\n</think>\n\nA")],
        model=models / "deepseek_r1",
        tokenise__allow_dropped=True,
    )
    (tally,) = examples.stores.tokens.meta.findings
    assert (tally.kind, tally.supervised, tally.example) == ("last_reasoning", 1, "A zyzzyva.")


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
        EACH + TURN + "<|im_end|>{% endfor %}",
        EACH + TURN + "<|im_end|>{% endfor %}{{ '<|im_start|>other:' if add_generation_prompt }}",
        "{% macro all() %}" + EACH + TURN + "<|im_end|>{% endfor %}{% endmacro %}{{ all() | trim }}" + PROMPT,
        "{% for at in range(messages | length) %}{% set m = messages[at] %}"
        + TURN
        + "<|im_end|>{% endfor %}"
        + PROMPT,
    ],
    ids=["left open", "closed by the next", "no prompt", "a wrong prompt", "in a macro", "by index"],
)
def test_the_rule_holds_for_templates_of_other_shapes(tmp_path, smollm2, source):
    (tmp_path / "own.jinja").write_text(source)
    (example,) = built(
        tmp_path, [chat("One", "First", "Two", "Second")], tokenise__chat_template=tmp_path / "own.jinja"
    )
    assert supervised_texts(example, smollm2) == ["First<|im_end|>", "Second<|im_end|>"]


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
