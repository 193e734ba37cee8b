"""Pairs and labelled answers: every layout gives the official ids, with only the answers supervised."""

import json

import pytest
import torch

import tokloom
from tests.objectives.support import ASK, PINK, WHITE, labelled, made, official, pairs
from tests.runs import SMOLLM2, build, read_jsonl, write_jsonl
from tests.sources.messages import said
from tests.sources.saving import parquet, save
from tests.training.support import supervised_texts
from tokloom import UserError

pytestmark = pytest.mark.usefixtures("no_report")

HISTORY = [said("system", "Be brief."), said("user", "Hello."), said("assistant", "Hi."), ASK]
SPOKEN = "\n\nHuman: Hello.\n\nAssistant: Hi.\n\nHuman: Snow?\n\nAssistant:"
TEXTS = {"chosen": "White.", "rejected": "Pink, I think."}


def sharegpt(message):
    return {
        "from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"),
        "value": message["content"],
    }


# Each row, and the prompt that it means.
LAYOUTS = {
    "strings": ({"prompt": "Snow?", **TEXTS}, [ASK]),
    "TRL, explicit": ({"prompt": HISTORY, "chosen": [WHITE], "rejected": [PINK]}, HISTORY),
    "TRL, implicit": ({"chosen": [*HISTORY, WHITE], "rejected": [*HISTORY, PINK]}, HISTORY),
    "UltraFeedback": (
        {"prompt": "Snow?", "chosen": [ASK, WHITE], "rejected": [ASK, PINK], "messages": [ASK, WHITE]},
        [ASK],
    ),
    "a prompt beside conversations with more": (
        {"prompt": "Snow?", "chosen": [*HISTORY, WHITE], "rejected": [*HISTORY, PINK]},
        HISTORY,
    ),
    "LLaMA-Factory, ShareGPT": (
        {
            "conversations": list(map(sharegpt, HISTORY)),
            "chosen": sharegpt(WHITE),
            "rejected": sharegpt(PINK),
        },
        HISTORY,
    ),
    "LLaMA-Factory, Alpaca": (
        {"system": "Be brief.", "history": [["Hello.", "Hi."]], "instruction": "Snow?", "input": "", **TEXTS},
        HISTORY,
    ),
    "HH": ({side: f"{SPOKEN} {text}" for side, text in TEXTS.items()}, HISTORY[1:]),
    "HH with a prompt": (
        {"prompt": SPOKEN, **{side: f" {text}" for side, text in TEXTS.items()}},
        HISTORY[1:],
    ),
    "ms-swift": ({"messages": [*HISTORY, WHITE], "rejected_response": "Pink, I think."}, HISTORY),
    "the chosen answer twice": ({"messages": [ASK, WHITE], **TEXTS}, [ASK]),
    "one whole side": ({"chosen": [ASK, WHITE], "rejected": "Pink, I think."}, [ASK]),
    "a system column": (
        {"system": "Be brief.", "chosen": [*HISTORY[1:], WHITE], "rejected": [*HISTORY[1:], PINK]},
        HISTORY,
    ),
    "OpenAI": (
        {"input": {"messages": [ASK]}, "preferred_output": [WHITE], "non_preferred_output": [PINK]},
        [ASK],
    ),
    "messages as strings": ({"chosen": json.dumps([ASK, WHITE]), "rejected": str([ASK, PINK])}, [ASK]),
}


def test_every_layout_gives_the_official_ids_and_supervises_only_the_answers(tmp_path, smollm2_words, capsys):
    examples = made(tmp_path, "preference", [row for row, _ in LAYOUTS.values()])
    assert len(examples) == len(LAYOUTS)
    for example, (name, (_, prompt)) in zip(examples, LAYOUTS.items(), strict=True):
        assert list(example.sequences) == ["chosen", "rejected"]
        for sequence, answer in zip(example.sequences.values(), (WHITE, PINK), strict=True):
            assert sequence.input_ids.tolist() == official(smollm2_words, [*prompt, answer]), name
            assert supervised_texts(sequence, smollm2_words) == [answer["content"] + "<|im_end|>"], name
    assert not any(field.is_content for field in examples.stores.sample.meta.sources[0].unused)


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_tables_give_the_same_pairs(tmp_path, name, smollm2_words):
    content = 'prompt,chosen,rejected\nSnow?,White.,"Pink, I think."\n'
    save(tmp_path / "data", {name: content if "csv" in name else parquet([LAYOUTS["TRL, explicit"][0]])})
    build(tmp_path / "out", "chat", data=tmp_path / "data", model=SMOLLM2, objective="preference")
    (example,) = tokloom.load(tmp_path / "out")
    prompt = [ASK] if "csv" in name else HISTORY
    assert example.sequences["rejected"].input_ids.tolist() == official(smollm2_words, [*prompt, PINK])


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_the_real_files_are_kept_whole_with_the_official_ids(tmp_path, data, name, smollm2_words):
    source = f"{name}_en_demo.json"
    keys = {"model": SMOLLM2, "objective": "preference"}
    build(tmp_path / "out", "chat", data=data / "preference", source=source, **keys)
    examples, rows = tokloom.load(tmp_path / "out"), json.loads((data / "preference" / source).read_text())
    assert len(examples) == len(rows) == 300
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    for example, row in zip(examples, rows, strict=True):
        if name == "kto":
            assert example.fields == {"label": row["label"]}
            expected = {"completion": row["messages"]}
        else:
            turns = {side: [*row["conversations"], row[side]] for side in ("chosen", "rejected")}
            expected = {
                side: [said(roles[one["from"]], one["value"]) for one in turns[side]] for side in turns
            }
        for role, messages in expected.items():
            sequence = example.sequences[role]
            assert sequence.input_ids.tolist() == official(smollm2_words, messages)
            (answer,) = supervised_texts(sequence, smollm2_words)
            assert answer.strip() == (messages[-1]["content"] + "<|im_end|>").strip()


@pytest.mark.parametrize(
    ("case", "answers"),
    [
        ("dpo-trl", [["White.", "Pink."]]),
        ("hh", [["White.", "Pink."]]),
        ("dpo-sharegpt-multi", [["CHOSEN white.", "Pink."]]),
        ("kto-label", [["White."], ["BAD pink."]]),
    ],
)
def test_the_shared_cases_read_right(tmp_path, data, case, answers, smollm2_words):
    if not (folder := data.parent / "cases" / case / "data").is_dir():
        pytest.skip("needs the cases beside the real data")
    build(tmp_path / "out", "chat", data=folder, model=SMOLLM2, objective="preference")
    examples = tokloom.load(tmp_path / "out")
    supervised = [
        [supervised_texts(one, smollm2_words) for one in example.sequences.values()] for example in examples
    ]
    assert supervised == [[[f"{text}<|im_end|>"] for text in own] for own in answers]


def test_plain_texts_are_supervised_from_where_they_differ(tmp_path, smollm2_words):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black today."}
    (example,) = made(tmp_path, "preference", [row])
    for side, answer in (("chosen", " blue."), ("rejected", " black today.")):
        assert example.sequences[side].input_ids.tolist() == smollm2_words.encode(row[side] + "<|im_end|>")
        assert supervised_texts(example.sequences[side], smollm2_words) == [answer + "<|im_end|>"]


def test_answers_that_lost_their_prompt_are_not_taken_for_plain_texts(tmp_path):
    rows = [{"prompt": "Snow?", **TEXTS}, {"prompt": "", **TEXTS}, {"prompt": None, **TEXTS}, TEXTS]
    assert len(made(tmp_path, "preference", rows, sample__max_rejected=1)) == 1
    reasons = [row["reason"].partition(":")[0] for row in read_jsonl(tmp_path / "out/sample/rejected.jsonl")]
    assert reasons == ["empty prompt", "empty prompt", "no shared prompt"]


def test_an_answer_of_several_turns_is_supervised_without_the_tools_result(tmp_path, smollm2_words):
    call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}
    rows = [{"messages": [*HISTORY, call, said("tool", "white"), WHITE], "kto_tag": "false"}]
    (example,) = made(tmp_path, "preference", rows)
    called, answered = supervised_texts(example.sequences["completion"], smollm2_words)
    assert "look" in called and answered == "White.<|im_end|>" and example.fields == {"label": False}


BAD = {
    "equal sides: chosen and rejected are the same": {"prompt": "Snow?", "chosen": "A", "rejected": "A"},
    "no shared prompt: the sides differ": {
        "chosen": [ASK, WHITE],
        "rejected": [said("user", "Coal?"), WHITE],
    },
    "the prompt ends with an answer": {"messages": [ASK, said("assistant", "It is")], **TEXTS},
    "empty answer: rejected": {"prompt": "Snow?", "chosen": "A", "rejected": ""},
    "empty answer": {"chosen": f"{SPOKEN} A", "rejected": SPOKEN},
    "an image in an answer": {
        "prompt": "?",
        "chosen": "A",
        "rejected": said("assistant", [{"type": "image"}]),
    },
    "malformed label": {"prompt": "Snow?", "completion": "White.", "label": 3},
}


def test_a_bad_pair_is_rejected_with_its_reason(tmp_path):
    examples = made(
        tmp_path, "preference", [*pairs(2), *BAD.values()], sample={"max_rejected": 1, "unsupported": "drop"}
    )
    reasons = [line["reason"] for line in read_jsonl(tmp_path / "out/sample/rejected.jsonl")]
    assert len(examples) == 2 and all(wanted in reason for wanted, reason in zip(BAD, reasons, strict=True))


def test_a_pair_is_truncated_and_dropped_as_one(tmp_path, smollm2_words):
    limit = len(official(smollm2_words, [ASK], add_generation_prompt=True)) + 4
    rows = [
        {"prompt": "Snow?", "chosen": "No", "rejected": "a b c d e f"},
        {"prompt": "Snow?", "chosen": "a b c d e", "rejected": "a b c d f"},
        {"prompt": "Snow? " * 9, **TEXTS},
    ]
    (example,) = made(tmp_path, "preference", rows, text_max_len=limit, sample__max_rejected=1)
    whole = official(smollm2_words, [ASK, said("assistant", "a b c d e f")])
    assert example.sequences["rejected"].input_ids.tolist() == whole[:limit]
    assert [one.cut for one in example.sequences.values()] == [0, len(whole) - limit]
    reasons = [line["reason"] for line in read_jsonl(tmp_path / "out/pack/dropped.jsonl")]
    assert len(reasons) == 2 and all(reason.startswith("equal sides after truncation") for reason in reasons)

    assert (
        len(
            made(
                tmp_path,
                "preference",
                [rows[0], *pairs(1)[:0], rows[0] | {"rejected": "a"}],
                pack__max_len=limit,
                pack__overflow="drop",
            )
        )
        == 1
    )
    assert [line["index"] for line in read_jsonl(tmp_path / "out/pack/dropped.jsonl")] == [0]
    assert sum(len(batch["chosen"]["input_ids"]) for batch in tokloom.loader(tmp_path / "out")) == 1


def test_the_answers_to_one_prompt_share_a_split(tmp_path):
    rows = [row | {"completion": f"Answer {again}"} for row in labelled(30) for again in range(3)]
    splits = [example.split for example in made(tmp_path, "preference", rows, sample__val_share=0.4)]
    assert set(splits) == {"train", "val"} and splits[::3] == splits[1::3] == splits[2::3]


@pytest.mark.parametrize("workers", [0, 1])
def test_row_i_of_each_roles_batch_is_one_record(tmp_path, workers):
    examples = made(
        tmp_path,
        "preference",
        [row | {"id": at} for at, row in enumerate(pairs(5))],
        source={"path": "rows.jsonl", "keep": ["id"]},
    )
    seen = []
    for batch in tokloom.loader(tmp_path / "out", batch_size=2, num_workers=workers):
        batch = batch.to("cpu")
        for at, number in enumerate(batch.fields["id"]):
            seen.append(number)
            for role, sequence in examples[number].sequences.items():
                real = batch[role]["attention_mask"][at].bool()
                assert batch[role]["input_ids"][at, real].tolist() == sequence.input_ids.tolist()
                assert batch[role]["labels"][at, real].tolist() == sequence.labels.tolist()
    assert sorted(seen) == list(range(5)) != seen
    in_order = list(tokloom.loader(tmp_path / "out", shuffle=False))
    positions = sum(batch[role]["input_ids"].numel() for batch in in_order for role in batch)
    assert examples.pack.meta.splits["train"].positions == positions


def test_a_rank_without_a_record_gets_a_filler_with_nothing_to_learn(tmp_path):
    made(tmp_path, "preference", labelled(1))
    own, filler = (next(iter(tokloom.loader(tmp_path / "out", rank=rank, world_size=2))) for rank in (0, 1))
    assert own["label"].tolist() == [True] and not own.is_filler and (own["completion"]["labels"] >= 0).any()
    assert filler.is_filler and (filler["completion"]["labels"] == -100).all()


@pytest.mark.slow
def test_pairs_about_images_give_the_processors_tensors(tmp_path, qwen_files, qwen):
    from PIL import Image
    from transformers import AutoImageProcessor, AutoProcessor

    rows = [
        {"images": ["0.png", "1.png"], "prompt": "<image>And <image>?", **TEXTS},
        {"images": ["2.png"], "chosen": [ASK, WHITE], "rejected": [ASK, PINK]},
    ]
    made(tmp_path, "preference", rows, model=qwen_files)
    (batch,) = tokloom.loader(tmp_path / "out", shuffle=False)
    processor = AutoProcessor.from_pretrained(qwen_files)
    processor.image_processor = AutoImageProcessor.from_pretrained(qwen_files, backend="pil")
    image, photos = {"type": "image"}, [Image.open(tmp_path / f"data/{at}.png") for at in range(3)]
    prompts = [[image, {"type": "text", "text": "And "}, image, {"type": "text", "text": "?"}]]
    prompts.append([image, {"type": "text", "text": "Snow?"}])
    for role, answer in (("chosen", WHITE), ("rejected", PINK)):
        texts = processor.apply_chat_template([[said("user", parts), answer] for parts in prompts])
        wanted = processor(text=texts, images=photos, padding=True, return_tensors="pt")
        assert all(torch.equal(batch[role][name], tensor) for name, tensor in wanted.items())
        loss = qwen(**wanted, labels=batch[role]["labels"]).loss
        assert qwen(**batch[role]).loss.item() == pytest.approx(loss.item(), rel=1e-4)


def test_pairs_and_labelled_answers_are_not_mixed(tmp_path):
    write_jsonl(tmp_path / "data/b.jsonl", labelled(1))
    with pytest.raises(UserError, match="2 pairs and 1 labelled answer, which no trainer takes together"):
        made(tmp_path, "preference", pairs(2), source=["rows.jsonl", "b.jsonl"])


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"pack__strategy": "best"}, "pack.strategy"),
        ({"pack__overflow": "split"}, "pack.overflow"),
        ({"export__formats": ["bin"]}, "export.formats"),
        ({"tokenise__train_on": "all"}, "tokenise.train_on"),
        ({"tokenise__passage_prefix": "A"}, "tokenise.passage_prefix"),
        ({"source": {"path": "rows.jsonl", "fields": {"positive": "a"}}}, "source.fields.positive"),
    ],
)
def test_a_setting_that_would_break_a_pair_is_refused(tmp_path, keys, named):
    with pytest.raises(UserError, match=f"^{named}: "):
        made(tmp_path, "preference", pairs(1), **keys)
