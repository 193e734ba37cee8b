"""Text that is in the model's format already, and prompts for a model that has none."""

import numpy as np
import pytest
import transformers
from tokenizers.processors import TemplateProcessing

import tokloom
from tests.objectives.support import made
from tests.runs import GPT2, SMOLLM2, cli, write_jsonl
from tests.training.support import chat, supervised_texts
from tokloom import UserError
from tokloom.cli.main import main

BERT, T5, ROBERTA = "google-bert/bert-base-uncased", "google/flan-t5-small", "FacebookAI/roberta-base"
PROMPT = "<|im_start|>user\nA tree?<|im_end|>\n<|im_start|>assistant\n"


def source(formatted):
    return {"source": {"path": "rows.jsonl", "formatted": formatted}}


def checked(tmp_path, objective, rows, name=SMOLLM2, **keys):
    examples = made(tmp_path, objective, rows, tokenise__tokenizer=name, **keys)
    main(["verify", str(tmp_path / "out"), "--against-source"])
    return examples, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    "row", [{"text": PROMPT}, chat(PROMPT, "Oak."), {"prompt": PROMPT, "completion": "Oak."}]
)
def test_a_quarter_of_the_records_stop_the_run_and_fewer_stay_text(tmp_path, row):
    others = [{"text": f"Plain {number}"} for number in range(4)]
    with pytest.raises(
        UserError, match=r"rows.jsonl:4: .*<\|im_start\|>, as 1 of the 4 .*source.formatted: true"
    ):
        made(tmp_path, "next_token", [*others[:3], row])
    for rows, keys in (([*others, row], {}), ([row], source(False))):
        examples = made(tmp_path, "next_token", rows, **keys)
        assert np.count_nonzero(examples[-1].input_ids == 1) == (0 if "text" in row else 3)
        assert [(one.kind, one.count) for one in examples.stores.tokens.meta.findings] == [
            ("special_as_text", 1)
        ]


def test_each_source_answers_for_itself(tmp_path):
    write_jsonl(tmp_path / "data/plain.jsonl", [{"text": "a<|im_end|>b"}])
    sources = [{"path": "rows.jsonl", "formatted": True}, {"path": "plain.jsonl", "formatted": False}]
    formatted, plain = made(tmp_path, "next_token", [{"text": "a<|im_end|>b"}], source=sources)
    assert (formatted.input_ids.tolist().count(2), plain.input_ids.tolist().count(2)) == (2, 1)


@pytest.mark.parametrize("append_eos", [True, False])
def test_a_document_has_one_bos_and_one_eos(tmp_path, append_eos):
    folder = tmp_path / "bos_alone"
    words = transformers.AutoTokenizer.from_pretrained(ROBERTA).backend_tokenizer
    words.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    texts = ["<s>a<mask></s>", "a<mask></s>", "<s>a<mask></s>\n", "<s>a<mask>"]
    keys = {"pack__append_eos": append_eos, "export__formats": ["bin"], **source(True)}
    examples, _ = checked(tmp_path, "next_token", [{"text": text} for text in texts], str(folder), **keys)
    wanted = ["<s>a<mask></s>", "<s>a<mask></s>", "<s>a<mask></s>\n", "<s>a<mask>" + "</s>" * append_eos]
    assert [examples.decode(example.input_ids) for example in examples] == wanted
    assert examples.decode(np.fromfile(tmp_path / "out/export/bin/train.bin", np.uint16)) == "".join(wanted)


def test_the_one_pass_command_asks_too(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"text": "a<|endoftext|>b<|endoftext|>"}, {"text": "c"}])
    words = "tokenise", "in.jsonl", "out", "--output-format", "bin"
    assert "-S source.formatted=true" in cli(*words, cwd=tmp_path, status=2).stderr
    cli(*words, "-S", "source.formatted=true", cwd=tmp_path)
    assert np.fromfile(tmp_path / "out/train.bin", np.uint16).tolist() == [64, 50256, 65, 50256, 66, 50256]
    main(["verify", str(tmp_path / "out"), "--against-source"])


@pytest.mark.parametrize("ending", ["", "<|im_end|>"])
@pytest.mark.parametrize("objective", ["next_token", "preference", "prompt"])
def test_a_completion_is_supervised_after_its_prompt(tmp_path, objective, ending):
    row = {"prompt": PROMPT}
    row |= {
        "next_token": {"completion": "Oak." + ending},
        "preference": {"chosen": "Oak." + ending, "rejected": "No"},
    }.get(objective, {})
    (example,), words = checked(tmp_path, objective, [row], **source(True))
    answer = "" if objective == "prompt" else "Oak.<|im_end|>"
    assert example.input_ids.tolist() == words.encode(PROMPT + answer)
    assert "".join(supervised_texts(example, words)) == answer
    if objective != "next_token":
        assert tokloom.load(tmp_path / "out").to_datasets()[0]["prompt"] == PROMPT


@pytest.mark.parametrize(
    ("objective", "name", "row", "wanted"),
    [
        ("classify", BERT, {"text": "[CLS] a [SEP] b [SEP]", "label": 1}, ["[CLS] a [SEP] b [SEP]"]),
        (
            "contrastive",
            BERT,
            {"anchor": "[CLS] a [MASK]", "positive": "b [SEP]\n"},
            ["[CLS] a [MASK] [SEP]", "[CLS] b [SEP]"],
        ),
        (
            "seq2seq",
            T5,
            {"input": "a <extra_id_0></s>", "target": "<extra_id_0> b"},
            ["a <extra_id_0></s>", "<extra_id_0> b</s>"],
        ),
    ],
)
def test_the_other_objectives_match_special_tokens_and_double_none(tmp_path, objective, name, row, wanted):
    (example,), words = checked(tmp_path, objective, [row], name, **source(True))
    ids = [sequence.input_ids.tolist() for sequence in example.sequences.values()]
    assert ids == words(wanted, add_special_tokens=False)["input_ids"]


def test_a_model_without_a_template_takes_plain_prompts_as_they_are(tmp_path):
    (example,), words = checked(tmp_path, "prompt", [{"prompt": "Answer: "}], GPT2)
    assert example.input_ids.tolist() == words.encode("Answer: ")
    (example,), _ = checked(tmp_path, "next_token", [{"prompt": "Answer: ", "completion": "blue"}], GPT2)
    assert example.input_ids.tolist() == words.encode("Answer: ") + words.encode("blue<|endoftext|>")
    assert supervised_texts(example, words) == ["blue<|endoftext|>"]
    (example,), _ = checked(tmp_path, "next_token", [chat("Q", "A")], GPT2)
    assert words.decode(example.input_ids) == "User: Q\nAssistant: A<|endoftext|>\n"
