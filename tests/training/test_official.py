"""The demo's and real conversations against the official templates and processors."""

import io
import json
import re

import numpy as np
import pytest
import transformers
from PIL import Image
from pyarrow import parquet

import tokloom
from tests import tiny_models
from tests.runs import SMOLLM2, SMOLVLM, build
from tests.training.support import supervised_texts
from tokloom.files.images import open_image

PICTURED = {
    "flickr8k/llava_sft.json": "flickr8k/Images",
    "llava/multi_images.json": "llava/images",
    "llava/single_image.json": "llava/images",
    "llava/single_image_has_text_only.json": "llava/images",
    "openai_messages/mllm_demo.json": "openai_messages",
    "parquet_chat/example_training_data.parquet": None,
}
DEMO = "conversations.json"
FOLDERS = {**PICTURED, DEMO: "."}
SHAREGPT = "sharegpt/glaive_toolcall_en_demo.json"
TEXTS = [SHAREGPT, "alpaca/alpaca_en_demo.json"]
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def records(data, name):
    path = data / name
    return parquet.read_table(path).to_pylist() if path.suffix == ".parquet" else json.loads(path.read_text())


def turns_of(row):
    """Roles and texts, with tools written out as docs/conversations.md says."""
    if "messages" in row:
        return [(turn["role"], turn["content"]) for turn in row["messages"]]
    if "prompt" in row:
        return [("user", "<image>" + row["prompt"]), ("assistant", row["answer"])]
    if "instruction" in row:
        return [
            ("user", "\n".join(filter(None, [row["instruction"], row["input"]]))),
            ("assistant", row["output"]),
        ]
    turns = [("system", row["system_prompt"])] if "system_prompt" in row else []
    if tools := json.loads(row.get("tools") or "[]"):
        turns.append(("system", "\n".join(["<tools>", *map(dumps, tools), "</tools>"])))
    for turn in row["conversations"]:
        text = re.sub(r"^<image>\n|\n<image>$", "<image>", turn["value"])
        if turn["from"] == "function_call":
            text = f"<tool_call>\n{dumps(json.loads(text))}\n</tool_call>"
        turns.append((ROLES[turn["from"]], text))
    return turns


def typed(turns):
    def parts(text):
        pieces = filter(None, re.split("(<image>)", text))
        return [{"type": "image"} if one == "<image>" else {"type": "text", "text": one} for one in pieces]

    return [{"role": role, "content": parts(text)} for role, text in turns]


def photos_of(data, name, row):
    listed = row.get("images") or row.get("image") or []
    listed = [listed] if isinstance(listed, str) else listed
    files = [
        one["bytes"] if isinstance(one, dict) else (data / FOLDERS[name] / one).read_bytes() for one in listed
    ]
    # Making a transparent image opaque is a deliberate difference, which tests/vision covers.
    opened = [Image.open(io.BytesIO(file)) for file in files]
    return [one if one.mode == "RGB" else open_image(file) for one, file in zip(opened, files, strict=True)]


def cases(data, out, names, few=0, **keys):
    """Examples with turns and photos. `few` takes so many of each set with images, a fifth of others."""
    sources = [{"path": name, "name": name, "images": PICTURED.get(name) or True} for name in names]
    build(out, "chat", data=data, source=sources, pack__strategy="pad", pack__max_len=2**15, **keys)
    examples, rows = tokloom.load(out, data=data), {name: records(data, name) for name in names}
    assert len(examples) == sum(map(len, rows.values()))
    for example in examples:
        name, index = example.origin.source, example.origin.index
        if not few or (index % 5 == 0 if name in TEXTS else index < few):
            yield example, turns_of(rows[name][index]), photos_of(data, name, rows[name][index])


def check(example, turns, official, tokenizer, end, collate=None):
    assert example.input_ids.tolist() == list(official["input_ids"][0]), example.origin
    answers = [(text + end).strip() for role, text in turns if role == "assistant"]
    # A space before an answer is in its first token.
    assert [text.strip() for text in supervised_texts(example, tokenizer)] == answers, example.origin
    if example.images:
        batch = collate(example)
        for name in official.keys() & {"pixel_values", "pixel_attention_mask", "image_grid_thw"}:
            assert np.array_equal(batch[name], official[name]), (example.origin, name)
        assert "pixel_values" in official


def collator(out, data):
    """From an example to the loader's batch of its row; these results have one example in each."""
    made = []

    def collate(example):
        loader = made[0] if made else tokloom.loader(out, None, data=data)
        made.append(loader)
        rows = loader.dataset
        return loader.collate_fn([rows[rows.rows.dataset.records.tolist().index(example.record)]])

    return collate


@pytest.mark.parametrize(
    ("names", "budget", "options"),
    [
        ([*PICTURED, *TEXTS], 64, {"size": {"longest_edge": 512}}),
        (["openai_messages/mllm_demo.json"], None, {}),
    ],
    ids=["one tile", "own size"],
)
@pytest.mark.slow
def test_smolvlm_examples_equal_its_processors(either, tmp_path, names, budget, options):
    data, names = either.folder, either.value([DEMO], names)
    processor, out = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil"), tmp_path / "out"
    collate = collator(out, data)
    for example, turns, photos in cases(data, out, names, 3 if budget else 1, image_max_len=budget):
        text = processor.apply_chat_template(typed(turns), tokenize=False)
        official = processor(text=text, images=[photos], **options) if photos else processor.tokenizer([text])
        check(example, turns, official, processor.tokenizer, "<end_of_utterance>", collate)


@pytest.mark.slow
def test_qwen_examples_equal_its_template_and_image_processor(
    either, tmp_path, qwen_files, qwen_words, qwen_keys
):
    data, names, out = either.folder, either.value([DEMO], [*PICTURED, *TEXTS]), tmp_path / "out"
    template = json.loads((qwen_files / "chat_template.json").read_text())["chat_template"]
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(qwen_files)
    collate, size = collator(out, data), {"shortest_edge": 3136, "longest_edge": 196 * 1024}
    for example, turns, photos in cases(data, out, names, 3, image_max_len=1024, **qwen_keys):
        text = qwen_words.apply_chat_template(typed(turns), chat_template=template, tokenize=False)
        official = dict(images(photos, size=size)) if photos else {}
        counts = iter(np.prod(grid) // 4 for grid in official.get("image_grid_thw", ()))
        text = re.sub(r"<\|image_pad\|>", lambda pad, counts=counts: pad[0] * next(counts), text)
        check(example, turns, {**official, **qwen_words([text])}, qwen_words, "<|im_end|>", collate)


@pytest.mark.slow
def test_smollm2_examples_equal_its_template(data, tmp_path, smollm2_words):
    for example, turns, _ in cases(data, tmp_path / "out", TEXTS, tokenise__tokenizer=SMOLLM2):
        messages = [{"role": role, "content": text} for role, text in turns]
        check(example, turns, smollm2_words.apply_chat_template([messages]), smollm2_words, "<|im_end|>")


def test_llava_examples_equal_its_processors(either, tmp_path):
    data, folder, out = either.folder, tiny_models.llava(tmp_path / "llava"), tmp_path / "out"
    processor, collate = (
        transformers.AutoProcessor.from_pretrained(folder, backend="pil"),
        collator(out, data),
    )
    names = either.value([DEMO], ["llava/single_image_has_text_only.json", "openai_messages/mllm_demo.json"])
    for example, turns, photos in cases(
        data, out, names, 3, tokenise__tokenizer=folder, encode__model=folder
    ):
        official = processor(text=processor.apply_chat_template(typed(turns)), images=photos or None)
        check(example, turns, official, processor.tokenizer, "<|im_end|>", collate)


@pytest.mark.slow
def test_a_template_that_knows_tools_is_given_them(data, qwen_files, tmp_path, qwen_words):
    folder, rows = qwen_files, records(data, SHAREGPT)
    keys = {"tokenise__tokenizer": folder, "tokenise__chat_template": folder / "tokenizer_config.json"}
    calls = 0
    for example, turns, _ in cases(data, tmp_path / "out", [SHAREGPT], **keys):
        row = rows[example.origin.index]
        messages = [
            {"role": "assistant", "tool_calls": [{"function": json.loads(turn["value"])}]}
            if turn["from"] == "function_call"
            else {"role": ROLES[turn["from"]], "content": turn["value"]}
            for turn in row["conversations"]
        ]
        calls += sum("tool_calls" in message for message in messages)
        tools = [{"type": "function", "function": tool} for tool in json.loads(row.get("tools") or "[]")]
        official = qwen_words.apply_chat_template([messages], tools=tools or None)
        check(example, turns, official, qwen_words, "<|im_end|>")
    assert calls > 100
