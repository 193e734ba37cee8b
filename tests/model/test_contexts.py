"""A conversation that becomes several examples, everywhere in a result, and agent traces in their layouts."""

import json
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
import pytest
import transformers

import tokloom
from tests.model.test_text import ANSWER, ASK, CONVERSATIONS, TOOLS, calling, result, runs_of, said
from tests.objectives.support import made, official
from tests.runs import SMOLLM2, build, read_jsonl
from tests.training.support import built, chat, supervised_texts
from tokloom import UserError
from tokloom.cli.main import main

END = "<|im_end|>"
# ChatML that keeps only the last answer's reasoning.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def words():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture
def forgetful(tmp_path):
    (tmp_path / "own.jinja").write_text(FORGETFUL)
    return {"tokenise__chat_template": tmp_path / "own.jinja"}


def thinking(number, answers, **fields):
    texts = [(f"Q{number}.{at}?", f"<think>t{number}.{at}</think>A{number}.{at}") for at in range(answers)]
    return chat(*(text for exchange in texts for text in exchange), **fields)


def answers_of(rows):
    return [one["content"] + END for row in rows for one in row["messages"] if one["role"] == "assistant"]


@pytest.mark.parametrize("strategy", ["best", "pad", "concat"])
def test_rows_exports_and_tools_hold_each_example_once(tmp_path, forgetful, words, strategy, capsys):
    rows = [thinking(number, 1 + number % 3) for number in range(20)]
    keys = {"pack__strategy": strategy, "pack__max_len": 100, "sample__val_share": 0.3, "save_tensors": True}
    examples, out = built(tmp_path, rows, export__formats=["parquet"], **keys, **forgetful), tmp_path / "out"
    assert [text for example in examples for text in supervised_texts(example, words)] == answers_of(rows)
    for example in examples:
        turns = rows[example.origin.index]["messages"][: 2 * example.number + 2]
        assert example.input_ids.tolist() == official(words, turns, chat_template=FORGETFUL)
    assert len({(example.origin, example.split) for example in examples}) == len(rows)

    train = tokloom.load(out)
    wanted = np.concatenate([example.labels[example.labels != -100] for example in train])
    exported = np.concatenate(pq.read_table(out / "export/parquet/train-00000.parquet")["labels"].to_pylist())
    loaded = np.concatenate([batch["labels"].flatten() for batch in tokloom.loader(out)])
    assert sorted(exported[exported != -100]) == sorted(loaded[loaded != -100])
    if strategy != "concat":  # which cuts examples, and so loses the label at a row's start
        assert sorted(loaded[loaded != -100]) == sorted(wanted)
    assert np.load(out / "text_attention_mask.npy").sum(1).tolist() == [len(one.input_ids) for one in train]

    added = sum(len(one.input_ids) for one, later in pairwise(examples) if later.number)
    figures = json.loads((out / "metrics.json").read_text())["split_conversations"]
    assert figures == {"records": 13, "examples": 32, "added_tokens": added}
    main(["verify", str(out), "--against-source"])
    capsys.readouterr()
    main(["show", str(out), "--row", "0", "--json"])
    shown = json.loads(capsys.readouterr().out)
    for piece in shown["pieces"]:
        ids = examples[piece["example"]].input_ids[piece["offset"] :][: piece["stop"] - piece["start"]]
        assert shown["input_ids"][piece["start"] : piece["stop"]] == ids.tolist()


def test_each_example_has_the_images_up_to_its_answer(tmp_path, forgetful):
    row = chat("<image>A?", "<think>x</think>B", "<image>C?", "D", images=["1.png", "2.png"])
    examples = built(tmp_path, [row, row], image_max_len=64, **forgetful)
    assert [[image.place for image in one.images] for one in examples] == [["1.png"], ["1.png", "2.png"]] * 2
    (packed,) = tokloom.loader(tmp_path / "out").dataset.rows
    assert sorted(piece.input_ids.tolist() for piece in packed.apart()) == sorted(
        one.input_ids.tolist() for one in examples
    )
    assert len(packed.images) == 6
    main(["verify", str(tmp_path / "out"), "--against-source"])


def test_under_all_no_earlier_turn_is_supervised_again(tmp_path, forgetful, words):
    first, second = built(tmp_path, [thinking(0, 2)], tokenise__train_on="all", **forgetful)
    assert supervised_texts(first, words) == [
        f"user\nQ0.0?{END}\n<|im_start|>assistant\n<think>t0.0</think>A0.0{END}\n"
    ]
    assert supervised_texts(second, words)[0].startswith("<|im_start|>user\nQ0.1?")


def test_truncation_keeps_the_exchanges_whose_examples_fit_and_overflow_drops_all(tmp_path, forgetful, words):
    lengths = [len(example.input_ids) for example in built(tmp_path, [thinking(0, 3)], **forgetful)]
    kept = built(tmp_path, [thinking(0, 3)], text_max_len=lengths[1], **forgetful)
    assert [(len(one.input_ids), one.cut) for one in kept] == [(lengths[0], 0), (lengths[1], lengths[2])]
    rows, keys = [thinking(0, 3), thinking(1, 1)], {"pack__max_len": lengths[1], **forgetful}
    with pytest.raises(UserError, match=f"pack.max_len: {lengths[2]}"):
        built(tmp_path, rows, **keys)
    assert [one.origin.index for one in built(tmp_path, rows, pack__overflow="drop", **keys)] == [1]
    assert len(read_jsonl(tmp_path / "out/pack/dropped.jsonl")) == 1


def test_an_answer_does_not_merge_with_its_header(tmp_path, words):
    row = chat("One?", "\n\nFirst", "Two?", "Second", "Three?", "   Third")
    examples = built(tmp_path, [row])
    runs = [
        (one.input_ids[:start].tolist(), words.decode(one.input_ids[start:stop]))
        for one in examples
        for start, stop in runs_of(one.labels)
    ]
    prompts = [official(words, row["messages"][:at], add_generation_prompt=True) for at in (1, 3, 5)]
    assert runs == list(zip(prompts, answers_of([row]), strict=True)) and len(examples) == 2
    main(["verify", str(tmp_path / "out"), "--against-source"])


def test_a_side_that_no_one_sequence_holds_stops_and_the_advice_works(tmp_path, forgetful):
    rows = [{"chosen": thinking(0, 2)["messages"], "rejected": chat("Q0.0?", "No")["messages"]}]
    with pytest.raises(UserError, match=r"rewrites earlier answers.*tokenise\.train_on: last"):
        made(tmp_path, "preference", rows, **forgetful)
    assert len(made(tmp_path, "preference", rows, tokenise__train_on="last", **forgetful)) == 1


def test_a_conversation_whose_examples_would_be_huge_is_refused(tmp_path, forgetful, monkeypatch):
    monkeypatch.setattr("tokloom.chat.contexts.MAX_CHARACTERS", 10_000)
    with pytest.raises(UserError, match="record too large: its examples"):
        built(tmp_path, [thinking(0, 2000)], **forgetful)


@pytest.mark.slow
def test_every_call_and_reasoning_trace_of_the_real_data_is_supervised_once(tmp_path, data, models):
    printed = build(tmp_path / "out", "chat", data=data / "reasoning", model=models / "qwen3")
    examples, rows = tokloom.load(tmp_path / "out"), read_jsonl(next(data.glob("reasoning/*.jsonl")))
    supervised = [""] * len(rows)
    for example in examples:
        supervised[example.origin.index] += examples.decode(example.labels)
    for row, text in zip(rows, supervised, strict=True):
        parts = [part for message in row["messages"] for part in message["content"]]
        traces = [part["value"].strip() for part in parts if part["type"] == "reasoning"]
        assert [text.count(trace) for trace in traces] == list(map(traces.count, traces))
        assert text.count('<tool_call>\n{"name"') == sum(part["type"] == "tool_call" for part in parts)
    assert sum(text.count('<tool_call>\n{"name"') for text in supervised) == 68
    assert "split 16 conversations into 36 examples" in printed


CALL = {"name": "rain", "arguments": {"city": "Oslo"}}
THOUGHT = {
    "messages": [ASK, calling("", "Oslo") | {"reasoning_content": "Hm."}, result("Oslo"), ANSWER],
    "tools": TOOLS,
}
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ASK["content"]}]},
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "rain", "arguments": '{"city":"Oslo"}'},
    {"type": "function_call_output", "call_id": "c", "output": result("Oslo")["content"]},
    {"type": "reasoning", "summary": [], "encrypted_content": "abc"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER["content"]}]},
]
FLAT_TOOLS = [{"type": "function", **TOOLS[0]["function"]}]
PARALLEL = CONVERSATIONS["parallel"]
SAME = {
    "the Responses API": ({"messages": ITEMS, "tools": FLAT_TOOLS}, THOUGHT),
    "its input and output": ({"input": ITEMS[:1], "output": ITEMS[1:], "tools": FLAT_TOOLS}, THOUGHT),
    "a think block": (
        {**THOUGHT, "messages": [ASK, calling("<think>Hm.</think>", "Oslo"), *THOUGHT["messages"][2:]]},
        THOUGHT,
    ),
    "xLAM": (
        {"query": ASK["content"], "answers": json.dumps([CALL]), "tools": json.dumps([TOOLS[0]["function"]])},
        {"messages": [ASK, calling("", "Oslo")], "tools": TOOLS},
    ),
    "results out of order": (
        {**PARALLEL, "messages": [PARALLEL["messages"][at] for at in (0, 1, 3, 2, 4)]},
        PARALLEL,
    ),
}


@pytest.mark.parametrize("name", ["qwen3", pytest.param("gpt_oss", marks=pytest.mark.slow)])
def test_an_agents_trace_means_the_same_in_each_layout(tmp_path, models, name):
    rows = [row for pair in SAME.values() for row in pair]
    ids = [[] for _ in rows]
    for example in built(tmp_path, rows, model=models / name):
        ids[example.origin.index].append(example.input_ids.tolist())
    assert dict(zip(SAME, ids[::2], strict=True)) == dict(zip(SAME, ids[1::2], strict=True))


def test_a_rejected_response_replaces_all_that_follows_the_question(tmp_path, words):
    (pair,) = made(tmp_path, "preference", [CONVERSATIONS["a call"] | {"rejected_response": "No."}])
    chosen, rejected = pair.sequences.values()
    assert supervised_texts(rejected, words) == ["No." + END] and len(supervised_texts(chosen, words)) == 2
    assert "Oslo" not in words.decode(rejected.input_ids)


def test_a_pairs_masks_start_where_its_shared_tokens_end(tmp_path, models):
    rows = [{"prompt": "Cost?", "chosen": "12 euros.", "rejected": "$12"}]
    (pair,) = made(tmp_path, "preference", rows, model=models / "mistral_v0_2")
    chosen, rejected = pair.sequences.values()
    shared = next(
        at
        for at, ids in enumerate(zip(chosen.input_ids, rejected.input_ids, strict=False))
        if ids[0] != ids[1]
    )
    assert runs_of(chosen.labels)[0][0] == runs_of(rejected.labels)[0][0] == shared


@pytest.mark.parametrize("objective", ["prompt", "next_token", "preference"])
def test_a_prefill_ends_the_prompt(tmp_path, words, objective):
    prompt = [ASK, said("assistant", "I think")]
    answers = {
        "prompt": {},
        "next_token": {"completion": " so."},
        "preference": {"chosen": " so.", "rejected": " not."},
    }
    (example,) = made(tmp_path, objective, [{"prompt": prompt} | answers[objective]])
    ids = official(words, prompt, continue_final_message=True)
    assert example.input_ids[: len(ids)].tolist() == ids
    assert supervised_texts(example, words) == ([] if objective == "prompt" else [" so." + END])
    assert objective != "prompt" or len(example.input_ids) == len(ids)
    main(["verify", str(tmp_path / "out"), "--against-source"])


def test_a_prefill_beside_a_reference_is_a_prompt(tmp_path):
    (example,) = made(tmp_path, "auto", [{"prompt": [ASK, said("assistant", "<think>")], "target": 10}])
    assert list(example.sequences) == ["prompt"]


@pytest.mark.parametrize("objective", ["prompt", "next_token"])
def test_each_row_is_rendered_with_its_own_template_kwargs(tmp_path, models, objective):
    words = transformers.AutoTokenizer.from_pretrained(models / "qwen3")
    given = [{"enable_thinking": False}, '{"enable_thinking": true}', {"enable_thinking": None, "mood": 1}]
    rows = [{"messages": [ASK, ANSWER], "chat_template_kwargs": kwargs} for kwargs in given]
    examples = made(
        tmp_path, objective, rows, model=models / "qwen3", tokenise__template_kwargs=["enable_thinking=false"]
    )
    for example, thinks in zip(examples, (False, True, False), strict=True):
        prompt = example.input_ids[: (runs_of(example.labels) or [[None]])[0][0]]
        assert prompt.tolist() == official(words, [ASK], add_generation_prompt=True, enable_thinking=thinks)
    assert [(one.kind, one.example) for one in examples.stores.tokens.meta.findings] == [
        ("unread_kwarg", "mood")
    ]


@pytest.mark.slow
def test_r1_keeps_what_stands_before_a_closing_tag(tmp_path, models):
    examples = built(
        tmp_path, [chat("Q", "Hm.\n</think>\n\nA"), chat("Q", "A")], model=models / "deepseek_r1"
    )
    answers = [examples.decode(example.labels[:-1]) for example in examples]
    assert answers == ["Hm.\n</think>\n\nA", "</think>\n\nA"]
