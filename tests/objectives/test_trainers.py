"""TRL's trainers take `to_datasets` as it is. The recipes are those of docs/training.md."""

import json
import math
import re

import datasets
import pytest
import torch
import transformers as t
import trl
from PIL import Image

import tokloom
from tests import tiny_models
from tests.objectives.support import ASK, PINK, WHITE, labelled, made, official, pairs, questions, triplets
from tests.runs import ROOT, SMOLLM2, SMOLVLM, build
from tests.sources.messages import said
from tests.training.support import chat, pictured
from tokloom import UserError
from tokloom.cli.main import main

pytestmark = pytest.mark.usefixtures("no_report")

RECIPES = dict(
    re.findall(r"### (\w+)[^\n]*`[^#]*?```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
)
CHATS = [chat(f"What is {at} + 1?", f"It is {at + 1}.", "Sure?", "Yes" + "!" * at) for at in range(6)]


def saved_llama(folder, seed):
    config = t.LlamaConfig(**tiny_models.LANGUAGE, vocab_size=49152, initializer_range=0.3, eos_token_id=2)
    torch.manual_seed(seed)
    t.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    return [saved_llama(tmp_path_factory.mktemp("llama"), seed) for seed in range(2)]


@pytest.fixture
def settings(tmp_path):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "learning_rate": 1e-2}
    return {
        "output_dir": str(tmp_path / "trained"),
        "max_steps": 2,
        "per_device_train_batch_size": 8,
        **quiet,
        **plain,
    }


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def first_loss(trainer):
    trainer.train()
    return losses(trainer)[0]


def cooked(name, folder, model, **names):
    """Run a recipe on the result in `folder`, and give the names that it defined."""
    names |= {"tokloom": tokloom, "model": model, "examples": tokloom.load(folder / "out")}
    before = [weights.detach().clone() for weights in model.parameters()]
    exec(RECIPES[name].replace('"intermediate"', repr(str(folder / "out"))), names)
    names["is_trained"] = not all(map(torch.equal, before, model.parameters()))
    return names


@pytest.mark.slow
def test_packed_sft_has_the_loss_of_trls_own_preparation(tmp_path, llamas, settings):
    examples = made(tmp_path, "next_token", CHATS, pack__max_len=150)
    rows = examples.to_datasets()
    assert rows.column_names == ["input_ids", "labels", "seq_lengths"] and 1 < len(rows) < len(CHATS)
    assert rows.cache_files and not rows.cache_files[0]["filename"].startswith(str(tmp_path / "out"))
    done = cooked(
        "Supervised", tmp_path, t.AutoModelForCausalLM.from_pretrained(llamas[0]), settings=settings
    )
    assert done["is_trained"] and len(losses(done["trainer"])) == 2

    # SmolLM2's template, with the answers marked for TRL.
    words = t.AutoTokenizer.from_pretrained(SMOLLM2)
    system = words.apply_chat_template([ASK], tokenize=False).partition("<|im_start|>user")[0]
    words.chat_template = system + (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    )
    arguments = trl.SFTConfig(assistant_only_loss=True, **settings)
    own = trl.SFTTrainer(
        llamas[0], arguments, train_dataset=datasets.Dataset.from_list(CHATS), processing_class=words
    )
    assert losses(done["trainer"])[0] == pytest.approx(first_loss(own), rel=1e-5)


def test_dpo_has_the_loss_of_trls_own_preparation(tmp_path, llamas, settings):
    examples = made(tmp_path, "preference", records := pairs(6))
    assert examples.to_datasets().column_names == ["prompt", "chosen", "rejected"]
    done = cooked("DPO", tmp_path, t.AutoModelForCausalLM.from_pretrained(llamas[0]), settings=settings)
    assert done["is_trained"] and losses(done["trainer"])[0] == pytest.approx(math.log(2), rel=1e-4)

    def loss_on(rows, words):
        """Against another reference, since the model's own gives log 2 on any data."""
        policy, reference = map(t.AutoModelForCausalLM.from_pretrained, llamas)
        arguments = trl.DPOConfig(**settings)
        return first_loss(
            trl.DPOTrainer(policy, reference, arguments, train_dataset=rows, processing_class=words)
        )

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    own = datasets.Dataset.from_list(
        [{key: [said(roles[key], row[key])] for key in roles} for row in records]
    )
    wanted = loss_on(own, t.AutoTokenizer.from_pretrained(SMOLLM2))
    assert loss_on(examples.to_datasets(), examples.tokenizer()) == pytest.approx(wanted, rel=1e-5)
    assert abs(wanted - math.log(2)) > 0.01


def test_kto_trains_on_labelled_answers(tmp_path, llamas, settings):
    rows = made(tmp_path, "preference", labelled(8)).to_datasets()
    assert rows.column_names == ["prompt", "completion", "label"] and list(rows["label"]) == [True, False] * 4
    done = cooked("KTO", tmp_path, t.AutoModelForCausalLM.from_pretrained(llamas[0]), settings=settings)
    assert done["is_trained"] and len(losses(done["trainer"])) == 2


def test_grpo_generates_from_the_prompts_and_rewards_with_the_kept_columns(tmp_path, llamas, settings):
    records = [row | {"answer": "e"} for row in questions(4)]
    made(tmp_path, "prompt", records, source={"path": "rows.jsonl", "keep": ["answer"]})
    settings |= {"num_generations": 4, "max_completion_length": 1}
    done = cooked("GRPO", tmp_path, t.AutoModelForCausalLM.from_pretrained(llamas[0]), settings=settings)
    rewards = [entry["reward"] for entry in done["trainer"].state.log_history if "reward" in entry]
    assert done["is_trained"] and len(rewards) == 2 and 0 < sum(rewards) < 2


def test_the_contrastive_recipe_learns(tmp_path, llamas):
    examples = made(tmp_path, "contrastive", triplets(6), tokenise__prefix="Q: ")
    done = cooked("Embeddings", tmp_path, t.AutoModel.from_pretrained(llamas[0]))
    assert done["is_trained"] and done["scores"].shape == (6, 12)
    assert examples.to_datasets()[1] == {
        "anchor": "Q: query 1",
        "positive": "passage 1",
        "negative_1": "other 1",
    }


@pytest.mark.parametrize("objective", ["next_token", "preference"])
@pytest.mark.slow
def test_with_images_the_trainers_processor_makes_the_same_ids(tmp_path, qwen_files, objective, settings):
    folder = tiny_models.qwen2_5_vl(tmp_path / "qwen", qwen_files)
    records = pictured(4) if objective == "next_token" else pairs(3, images=["1.png"])
    examples = made(tmp_path, objective, records, model=folder)
    rows, processor = examples.to_datasets(), t.AutoProcessor.from_pretrained(folder)
    trainer, config = (
        (trl.SFTTrainer, trl.SFTConfig) if objective == "next_token" else (trl.DPOTrainer, trl.DPOConfig)
    )
    trainer = trainer(str(folder), args=config(**settings), train_dataset=rows, processing_class=processor)
    for example, row in zip(examples, rows, strict=True):
        batch = trainer.data_collator([row])
        assert batch["input_ids"][0, batch["attention_mask"][0].bool()].tolist() == example.input_ids.tolist()
    assert math.isfinite(first_loss(trainer))


def test_with_images_each_supervised_answer_is_a_row_and_each_image_is_upright_and_opaque(
    tmp_path, qwen_files
):
    (tmp_path / "data").mkdir()
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new("RGBA", (60, 30), (0, 0, 0, 0)).save(tmp_path / "data/clear.png", exif=exif)
    record = chat("<image>A?", "B.", "C?", "D.", "E?", "F.", image="clear.png")
    record["messages"][3]["weight"] = 0
    first, last = made(tmp_path, "next_token", [record], model=qwen_files).to_datasets()
    assert [(len(row["prompt"]), row["completion"][0]["content"][0]["text"]) for row in (first, last)] == [
        (1, "B."),
        (5, "F."),
    ]
    assert last["images"][0].size == (30, 60) and last["images"][0].getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.slow
def test_tools_and_template_variables_reach_the_trainer_and_differences_are_named(tmp_path, caplog):
    (template := tmp_path / "own.jinja").write_text(
        "{{ mood }}{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    tool = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
    calls = [
        {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"far": far}}]} for far in (2, 0.3)
    ]
    records = [{"prompt": [ASK], "chosen": [call], "rejected": [PINK], "tools": [tool]} for call in calls]
    records.append({"prompt": "<|im_end|>", "chosen": [WHITE], "rejected": [PINK]})
    keys = {"tokenise__chat_template": template, "tokenise__template_kwargs": ["mood=calm"]}
    keys["source"] = {"path": "rows.jsonl", "formatted": False}
    examples = made(tmp_path, "preference", records, **keys)
    with pytest.raises(UserError, match=r"becomes that token.*exact=False"):
        examples.to_datasets()
    row = examples.to_datasets(exact=False)[0]
    options = {"tools": json.loads(row["tools"]), **row["chat_template_kwargs"]}
    assert (
        official(examples.tokenizer(), row["prompt"] + row["chosen"], **options)
        == examples[0].input_ids.tolist()
    )
    assert "tool call, as in rows.jsonl:2" in caplog.text and "that token, as in rows.jsonl:3" in caplog.text


def test_only_the_asked_split_is_given_and_a_new_result_is_not_served_from_the_cache(tmp_path):
    for count in (20, 30):
        examples = made(tmp_path, "preference", pairs(count), sample__val_share=0.3)
        for rows, split in (
            (examples.to_datasets(), "train"),
            (tokloom.load(tmp_path / "out", "val").to_datasets(), "val"),
        ):
            wanted = [f"It is {example.origin.index + 1}." for example in examples if example.split == split]
            assert [answer[0]["content"] for answer in rows["chosen"]] == wanted
    with pytest.raises(UserError, match="no rows in split 'test'"):
        examples.to_datasets("test")


def test_plain_pairs_stay_plain_and_are_not_mixed_with_conversations(tmp_path):
    plain = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    (row,) = made(tmp_path, "preference", [plain]).to_datasets()
    assert row == {"prompt": "The sky is", "chosen": " blue.", "rejected": " black."}
    with pytest.raises(UserError, match="mixes plain texts and conversations"):
        made(tmp_path, "preference", [plain, *pairs(1)]).to_datasets()


@pytest.mark.slow
def test_the_real_pairs_reach_trl_with_the_same_ids(tmp_path, data, llamas, settings):
    keys = {"source": "dpo_en_demo.json", "model": SMOLLM2, "objective": "preference"}
    build(tmp_path / "out", "chat", data=data / "preference", **keys)
    examples, arguments = tokloom.load(tmp_path / "out"), trl.DPOConfig(max_length=None, **settings)
    rows, words = examples.to_datasets(), examples.tokenizer()
    prepared = trl.DPOTrainer(
        llamas[0], args=arguments, train_dataset=rows, processing_class=words
    ).train_dataset
    for example, row in zip(examples, prepared, strict=True):
        for role, sequence in example.sequences.items():
            assert row["prompt_ids"] + row[f"{role}_ids"] == sequence.input_ids.tolist()


def test_a_default_sft_config_trains_on_short_rows_and_is_told_about_long_ones(tmp_path, llamas, settings):
    def trainer(rows, **keys):
        examples = made(tmp_path, "next_token", rows, **keys)
        options = {
            "train_dataset": examples.to_datasets().shuffle(0),
            "processing_class": examples.tokenizer(),
        }
        return trl.SFTTrainer(llamas[0], trl.SFTConfig(**settings), **options)

    assert math.isfinite(first_loss(trainer(CHATS, pack__max_len=150)))
    with pytest.raises(UserError, match="max_length=None"):
        trainer(CHATS * 5)


def test_a_trl_that_ignores_seq_lengths_gets_only_unpacked_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "__version__", "0.24.0")
    with pytest.raises(UserError, match=r"TRL 0\.24\.0 ignores seq_lengths"):
        made(tmp_path, "next_token", CHATS).to_datasets()
    assert len(made(tmp_path, "next_token", CHATS, pack__strategy="pad").to_datasets()) == len(CHATS)


@pytest.mark.parametrize("max_len", [None, 30])
def test_a_caption_is_the_same_answer_in_the_loader_and_in_to_datasets(tmp_path, max_len):
    caption = "A picture of noise, in many colours, and with no shape that one could name, or care to."
    keys = {
        "model": SMOLVLM,
        "pack__image_prompt": "Say it.",
        "tokenise__prefix": "Here: ",
        "image_max_len": 64,
    }
    examples = made(
        tmp_path, "next_token", [{"images": ["1.png"], "text": caption}], text_max_len=max_len, **keys
    )
    (row,), processor = examples.to_datasets(), t.AutoProcessor.from_pretrained(SMOLVLM)
    assert row["prompt"] == [said("user", [{"type": "image"}, {"type": "text", "text": "Say it."}])]
    text = processor.apply_chat_template(row["prompt"] + row["completion"])
    ids = processor(text=text, images=row["images"], size={"longest_edge": 512})["input_ids"][0]
    assert examples[0].input_ids.tolist() == (ids[:-2] if max_len else ids)
    supervised = examples.decode(examples[0].labels)
    assert bool(examples[0].cut) == bool(max_len) and f" Here: {caption}<end_of_utterance>".startswith(
        supervised
    )
    main(["verify", str(tmp_path / "out"), "--against-source"])


def test_a_bare_caption_is_not_given_as_a_conversation(tmp_path):
    keys = {"tokenise__tokenizer": SMOLVLM, "encode__encoder": "patches", "encode__model": None}
    with pytest.raises(UserError, match="a bare caption becomes a conversation"):
        made(tmp_path, "next_token", [{"images": ["1.png"], "text": "Noise."}], **keys).to_datasets()


def test_pairs_keep_to_text_max_len(tmp_path):
    words = t.AutoTokenizer.from_pretrained(SMOLLM2)
    limit = len(official(words, [ASK], add_generation_prompt=True)) + 5
    rows = [{"prompt": [ASK], "chosen": "a b c d e f g", "rejected": "No"}]
    (row,) = made(tmp_path, "preference", rows, text_max_len=limit).to_datasets()
    assert (row["chosen"][0]["content"], row["rejected"][0]["content"]) == ("a b c", "No")
    assert len(official(words, row["prompt"] + row["chosen"])) == limit
    (row,) = made(
        tmp_path, "preference", [{"chosen": "a b c d e f", "rejected": "a b x"}], text_max_len=5
    ).to_datasets()
    assert row == {"prompt": "a b", "chosen": " c d", "rejected": " x"}
