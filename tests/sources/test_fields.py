"""Every field of a record is used or named."""

import copy
import json
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sources.messages import CALLING, WITH_IDS, said
from tests.sources.saving import WRITERS, accounted, jsonl, parquet, save, tar, texts, written
from tokloom.core.errors import UserError
from tokloom.sources.fields.names import USUAL

CHAT = [said("user", "Q"), said("assistant", "A")]
PROSE = "Some words of prose."
LAYOUTS = [
    {"text": "T"},
    {"image": "a.jpg", "caption": "C"},
    {"image": {"path": "a.jpg"}, "sentences": [{"raw": "C"}]},
    {"instruction": "I", "input": "X", "output": "O", "history": [["q", "a"]]},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
    {
        "image": "a.jpg",
        "conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}],
    },
    {"images": ["a.jpg"], "texts": [{"user": "Q", "assistant": "A"}]},
    {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
    {
        "system": [{"type": "text", "text": "S"}],
        "messages": [
            said(
                "user", [{"type": "image_url", "image_url": {"url": "a.jpg"}}, {"type": "text", "text": "Q"}]
            ),
            said("assistant", [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]),
        ],
    },
    {
        "systemInstruction": {"parts": [{"text": "S"}]},
        "contents": [
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {}}}]},
            {"role": "model", "parts": [{"text": "A"}]},
        ],
    },
    CALLING[0],
    *WITH_IDS.values(),
]
# Unknown names, and every name that has a meaning somewhere.
KEYS = sorted(
    USUAL
    | {"note", "Extra Info", "name", "id", "value", "parts", "data", "source", "args", "function", "user"}
    | {"weight", "label", "chosen", "tool_calls", "tool_call_id", "reasoning_content", "thought", "bytes"}
)
CONTAINERS = {
    "a.jsonl": lambda row: jsonl([row]),
    "a.json": lambda row: json.dumps({"data": [row]}, indent=1),
    "a.tar": lambda row: tar({"k.json": json.dumps(row).encode()}),
}


def _mappings(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _mappings(item)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_a_planted_word_reaches_the_record_or_its_field_is_named(layout, data):
    row = copy.deepcopy(layout)
    mapping = data.draw(st.sampled_from(list(_mappings(row))))
    key = data.draw(st.sampled_from([key for key in KEYS if key not in mapping]))
    mapping[key] = data.draw(
        st.sampled_from(["zyzzyva", "A zyzzyva is here.", ["zyzzyva"], {"a": "zyzzyva"}])
    )
    name = data.draw(st.sampled_from(list(CONTAINERS)))
    with tempfile.TemporaryDirectory() as folder:
        try:
            rows, unused = accounted(save(folder, {name: CONTAINERS[name](row), "a.jpg": ""}), name)
        except UserError as refusal:
            assert key in str(refusal) or "zyzzyva" in str(refusal)
            return
    is_named = any(key in field.name for field in unused.values())
    assert is_named or any(row["error"] or "zyzzyva" in row["text"] + "".join(row["images"]) for row in rows)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("text_only", [False, True])
def test_a_column_is_counted_over_all_rows_and_placed_by_its_first_prose(tmp_path, name, text_only):
    rows = [{"id": at, "text": f"Text {at} " * 30, "note": "", "empty": None} for at in range(3200)]
    rows[2900]["note"], rows[3000]["note"], rows[3100]["note"] = "short", PROSE, "Later words of prose."
    _, unused = accounted(save(tmp_path, {name: written(name, rows)}), text_only=text_only)
    unused.pop("version", None)  # beside the rows of wrapped.json
    assert [(field.name, field.count, field.is_content) for field in unused.values()] == [
        ("note", 3, True),
        ("id", 3200, False),
    ]
    lines = {"a.jsonl": ":3001", "comma.csv": ":3002", "a.parquet": ""}
    assert unused["note"].first.startswith(name + lines.get(name, ""))


@pytest.mark.parametrize(
    ("more", "warned"),
    [
        (
            {"url": "https://example.org/a b c d", "score": 0.5, "id": "a-1", "source": "Common Crawl News"},
            [],
        ),
        ({"meta": {"license": "Creative Commons Attribution", "n": 1}, "vector": [0.5] * 9}, []),
        ({"prompt": "Q", "text": "<s>Q [/INST] A</s>"}, []),
        ({"meta": {"abstract": PROSE}, "备注": "这是一段没有空格的文字"}, ["meta", "备注"]),
        (
            {"choices": ["red", "blue"], "hint": "red", "image": None, "mask_image": "b.png"},
            ["choices", "hint", "mask_image"],
        ),
    ],
)
def test_ids_scores_urls_and_repeats_are_quiet_and_content_is_not(tmp_path, more, warned):
    _, unused = accounted(save(tmp_path, {"a.jsonl": jsonl([{"messages": CHAT, **more}])}))
    assert set(unused) == set(more) - {"image"}
    assert [name for name, field in unused.items() if field.is_content] == warned


def test_turn_and_part_keys_are_named_by_their_path_and_can_be_kept_or_ignored(tmp_path):
    part = {"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}
    rows = [{"id": 7, "messages": [said("user", [part], name="Ada"), said("assistant", "A", critique=PROSE)]}]
    save(tmp_path, {"a.jsonl": jsonl(rows)})
    assert list(accounted(tmp_path)[1]) == [
        "messages.critique",
        "id",
        "messages.content.cache_control",
        "messages.name",
    ]
    (row,), unused = accounted(tmp_path, keep=("id", "messages.name"), ignore=("critique", "cache_control"))
    assert (json.loads(row["fields"]), unused) == ({"id": 7, "messages.name": ["Ada", None]}, {})
    with pytest.raises(UserError, match=r"source\.keep: no record of a\.jsonl has idd; did you mean id"):
        accounted(tmp_path, keep=("idd",))


@pytest.mark.parametrize("write", [jsonl, parquet])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"fields": {"text": "qa.0.q"}}, ["Q1"]),
        ({"fields": {"text": "qa.-1.q"}}, ["Q2"]),
        ({"fields": {"text": "qa.q"}}, ["Q1", "Q2"]),
        ({"fields": {"text": ("Title", "qa.q", "text")}}, ["T\nQ1\nQ2\nX"]),
        ({"fields": {"text": "meta.inner"}}, ["J"]),
        ({"fields": {"text": "a.b"}}, ["D"]),
        ({"ignore": ("caption",)}, ["X"]),
        ({"ignore": ("text",)}, ["Y"]),
    ],
)
def test_a_name_may_be_a_path_or_a_list(tmp_path, write, settings, expected):
    row = {"title": "T", "qa": [{"q": "Q1"}, {"q": "Q2"}], "text": "X", "caption": "Y"}
    save(tmp_path, {"a": write([row | {"meta": '{"inner": "J"}', "a.b": "D"}])})
    assert texts(tmp_path, "a", **settings) == expected


def test_what_a_path_leaves_of_a_column_is_named(tmp_path):
    save(tmp_path, {"a.jsonl": jsonl([{"doc": {"body": "B", "abstract": PROSE}}])})
    _, unused = accounted(tmp_path, fields={"text": "doc.body"})
    assert "set source.keep to [doc]" in unused["doc"].advice
    with pytest.raises(UserError, match=r"did you mean doc\.body"):
        accounted(tmp_path, fields={"text": "doc.bdoy"})


@pytest.mark.parametrize(
    ("name", "good", "bad", "stops"),
    [
        ("label", True, False, True),
        ("kto_tag", "true", "false", True),
        ("label", 1, 0, True),
        ("thumbs", 1, -1, True),
        ("quality", "good", "bad", True),
        ("whatever", True, False, True),
        ("is_rejected", False, True, True),
        ("label", True, True, False),
        ("label", 3, 0, False),
        ("turn", 1, 0, False),
        ("has_code", True, False, False),
    ],
)
def test_a_label_that_marks_a_bad_answer_stops_the_run_however_late(tmp_path, name, good, bad, stops):
    rows = [{"messages": CHAT, name: good}] * 150 + [{"messages": CHAT, name: bad}]
    save(tmp_path, {"a.jsonl": jsonl(rows)})
    if stops:
        with pytest.raises(UserError, match=f"{name} seems to mark.*objective: preference"):
            accounted(tmp_path)
    else:
        assert accounted(tmp_path)[1][name].count == 151


def test_one_title_that_ends_like_a_sound_file_stops_nothing(tmp_path):
    rows = [{"text": "x", "title": title} for title in ("Mills", "Song.mp3")]
    assert accounted(save(tmp_path, {"a.jsonl": jsonl(rows)}))[1]["title"].count == 2


@pytest.mark.parametrize(
    ("folder", "path"),
    [
        *(("flickr8k", path) for path in ("captions.txt", "Flickr8k.token.txt", "dataset_flickr8k.json")),
        *(("flickr8k", path) for path in ("train.jsonl", "llava_sft.json")),
        *((folder, "auto") for folder in ("coco", "hf_imagefolder", "webdataset", "parquet_chat")),
        *((folder, ".") for folder in ("llava", "openai_messages", "sharegpt", "alpaca", "reasoning")),
        ("text", "corpus"),
        ("text", "c4_demo.jsonl"),
    ],
)
def test_real_data_gets_no_warning(data, folder, path):
    rows, unused = accounted(data / folder, path)
    assert rows and not any(row["error"] for row in rows)
    assert [field for field in unused.values() if field.is_content] == []


@pytest.mark.parametrize("path", ["captions.jsonl", "conversations.json", "corpus.jsonl"])
def test_the_demo_gets_no_warning(demo, path):
    rows, unused = accounted(demo, path)
    assert rows and not any(row["error"] for row in rows)
    assert [field for field in unused.values() if field.is_content] == []


def test_real_reasoning_is_kept(data):
    (file,) = (data / "reasoning").glob("*.jsonl")
    for line, text in zip(file.read_bytes().splitlines(), texts(data / "reasoning"), strict=True):
        parts = (part for message in json.loads(line)["messages"] for part in message["content"])
        expected = [part["value"] for part in parts if part["type"] == "reasoning"]
        assert (
            [turn["reasoning"] for turn in json.loads(text)["turns"] if "reasoning" in turn] == expected != []
        )


@pytest.mark.parametrize("name", ["dpo_en_demo.json", "kto_en_demo.json"])
def test_real_preference_data_stops(data, name):
    with pytest.raises(UserError, match="objective: preference"):
        accounted(data / "preference", name)
