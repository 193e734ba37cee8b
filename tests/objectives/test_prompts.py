"""Prompts end with the generation prompt, and their batches go straight into `generate`."""

import pytest
import torch

import tokloom
from tests.objectives.support import ASK, WHITE, made, official, questions
from tests.runs import read_jsonl
from tests.sources.messages import said
from tokloom import UserError

pytestmark = pytest.mark.usefixtures("no_report")

KEEP = {"source": {"path": "rows.jsonl", "keep": ["answer"]}}


def test_a_prompt_is_the_conversation_through_the_generation_prompt(tmp_path, smollm2_words):
    history = [said("system", "Be brief."), ASK, WHITE, said("user", "Sure?")]
    rows = [
        {"problem": "Snow?", "answer": "white"},
        {"prompt": history},
        {"messages": [*history, said("assistant", "Yes.")]},
        {
            "system": "Be brief.",
            "prompt": "\n\nHuman: Snow?\n\nAssistant: White.\n\nHuman: Sure?\n\nAssistant:",
        },
    ]
    examples = made(tmp_path, "prompt", rows, **KEEP)
    for example, messages in zip(examples, [[ASK], history, history, history], strict=True):
        assert example.input_ids.tolist() == official(smollm2_words, messages, add_generation_prompt=True)
        assert (example.labels == -100).all()
    assert [example.fields for example in examples[::2]] == [
        {"answer": "white"},
        {"answer": None, "reference": "Yes."},
    ]


def test_an_answer_that_is_not_kept_stops_the_run(tmp_path):
    with pytest.raises(
        UserError, match=r"answer is not used .* to carry it along, set source.keep to \[answer\]"
    ):
        made(tmp_path, "prompt", questions(2))


def test_a_prompt_is_dropped_rather_than_cut(tmp_path):
    rows = [{"prompt": "Snow?"}, {"prompt": "Snow? " * 50}]
    assert len(made(tmp_path, "prompt", rows, text_max_len=64, sample__max_rejected=1)) == 1
    (dropped,) = read_jsonl(tmp_path / "out/pack/dropped.jsonl")
    assert dropped["reason"].startswith("prompt longer than text_max_len")


def test_batches_are_padded_on_the_left_as_the_tokenizer_pads_them(tmp_path, smollm2_words):
    made(tmp_path, "prompt", rows := questions(3), **KEEP)
    (batch,) = tokloom.loader(tmp_path / "out", batch_size=3, shuffle=False)
    asked = [[said("user", row["prompt"])] for row in rows]
    texts = smollm2_words.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    wanted = smollm2_words(texts, padding=True, padding_side="left", return_tensors="pt")
    assert batch.keys() == wanted.keys() and all(torch.equal(batch[name], wanted[name]) for name in wanted)
    assert batch.fields == {"answer": ["1", "2", "3"]}


def test_a_batch_with_images_generates_what_each_prompt_does_alone(tmp_path, qwen_files, qwen):
    rows = [
        {"images": ["0.png"], "prompt": "What?"},
        {"images": ["1.png"], "prompt": "And what is this one?"},
    ]
    made(tmp_path, "prompt", rows, model=qwen_files)

    def answers(batch_size):
        batches = tokloom.loader(tmp_path / "out", batch_size=batch_size, shuffle=False)
        return torch.cat(
            [qwen.generate(**batch, max_new_tokens=3, do_sample=False)[:, -3:] for batch in batches]
        )

    assert torch.equal(answers(2), answers(1))
