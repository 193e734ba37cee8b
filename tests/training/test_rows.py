"""The pack stage, its rows and their export."""

from collections import Counter

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import tokloom
from tests.runs import GPT2, SMOLLM2, SMOLVLM, build, read_jsonl, write_jsonl
from tests.training.support import ONE_TILE, built, chat, pictured
from tokloom.dataset.rows import Rows

PATCHES = {"encode__encoder": "patches", "encode__model": None, "image_max_len": 48}
CODES = {"encode__encoder": "codes", "encode__model": None, "encode__codebook_size": 16, "image_max_len": 36}


@pytest.mark.parametrize(
    "keys",
    [
        PATCHES,
        {**PATCHES, "tokenise__tokenizer": "google-bert/bert-base-uncased"},
        {"tokenise__tokenizer": SMOLVLM, "image_max_len": 320, "encode__lazy": True},
        {**CODES, "pack__append_eos": False},
        {**CODES, "vbpe__num_merges": 8},
    ],
    ids=["patches", "a tokenizer with its own ends", "tiles", "codes", "merges"],
)
def test_planned_sizes_are_those_of_the_examples(tmp_path, keys):
    write_jsonl(
        tmp_path / "data/pairs.jsonl", [{"image": f"{at}.png", "caption": "a " * 70**at} for at in (0, 1)]
    )
    write_jsonl(tmp_path / "data/texts.jsonl", [{"text": "Short."}, {"text": "long " * 99}])
    rows = [*pictured(6), chat("<image>A", "B", "<image>C", "D " * 99, images=["0.png", "1.png"])]
    dataset = built(
        tmp_path, rows, source=["pairs.jsonl", "rows.jsonl", "texts.jsonl"], text_max_len=64, **keys
    )
    assert len(dataset) == 11
    assert dataset.pack_array("lengths").tolist() == [len(example.input_ids) for example in dataset]
    spans = [[image.start, image.stop] for example in dataset for image in example.images]
    assert dataset.pack_array("spans").tolist() == spans
    for example in dataset:
        assert all((example.labels[image.start : image.stop] == -100).all() for image in example.images)


@pytest.mark.parametrize("strategy", ["best", "concat", "pad"])
def test_splitting_loses_no_token_and_parts_no_image(tmp_path, strategy):
    keys = {"pack__strategy": strategy, "pack__overflow": "split", "pack__max_len": 90, "pack__max_images": 1}
    dataset = built(tmp_path, pictured(12), tokenise__tokenizer=SMOLVLM, **ONE_TILE, **keys)
    parts = {}
    for row in Rows(dataset):
        assert len(row.input_ids) <= 90 and len(row.images) <= 1
        assert (row.input_ids == dataset.vocabulary.image_token).sum() == 64 * len(row.images)
        for image in row.images:
            border, text = (
                "<fake_token_around_image>",
                dataset.decode(row.input_ids[image.start : image.stop]),
            )
            assert text == f"{border}<global-img>{'<image>' * 64}{border}"
        borders = np.cumsum(row.lengths)[:-1]
        for piece, ids, labels in zip(
            row.pieces, *(np.split(a, borders) for a in (row.input_ids, row.labels)), strict=True
        ):
            assert labels[0] == -100
            parts[piece.record, piece.start] = ids
    assert len(parts) > len(dataset) == 12
    together = np.concatenate([parts[key] for key in sorted(parts)])
    assert together.tolist() == [token for example in dataset for token in example.input_ids]


@pytest.mark.parametrize("strategy", ["pad", "fixed", "greedy", "binpack", "balanced", "best", "concat"])
def test_each_record_is_in_rows_of_its_own_split_or_dropped(tmp_path, strategy):
    rows = [
        {"text": f"{at} " + "word " * (at * 7 % 40), "split": ("train", "val", "test")[at % 3]}
        for at in range(60)
    ]
    dataset = built(
        tmp_path,
        rows,
        tokenise__tokenizer=GPT2,
        pack={"strategy": strategy, "max_len": 32, "overflow": "drop"},
    )
    seen = [row["index"] for row in read_jsonl(tmp_path / "out/pack/dropped.jsonl")]
    assert len(seen) == 60 - len(dataset) > 0
    for split in ("train", "val", "test"):
        for row in tokloom.loader(tmp_path / "out", split).dataset.rows:
            assert {rows[piece.origin.index]["split"] for piece in row.pieces} == {split}
            seen += [piece.origin.index for piece in row.pieces if piece.start == 0]
    assert sorted(seen) == list(range(60))


def test_mix_sets_the_shares_of_the_training_tokens_and_says_how(tmp_path):
    for name, count in (("few", 20), ("many", 200)):
        rows = [{"text": f"{name} {at}" + " word" * (at % 9), "split": "train"} for at in range(count)]
        write_jsonl(
            tmp_path / f"data/{name}.jsonl",
            [{"text": "word " * 99, "split": "train"}, *rows, {"text": name, "split": "val"}],
        )
    keys = {"pack__mix": [3, 1], "pack__max_len": 64, "pack__overflow": "drop", "tokenise__tokenizer": GPT2}
    summary = build(
        tmp_path / "out", "chat", data=tmp_path / "data", source=["few.jsonl", "many.jsonl"], **keys
    )
    tokens, uses = Counter(), Counter()
    for row in Rows(tokloom.load(tmp_path / "out", "train")):
        for piece in row.pieces:
            tokens[piece.origin.file] += piece.stop - piece.start
            uses[piece.origin.file, piece.origin.index] += 1
    assert tokens["few.jsonl"] / tokens.total() == pytest.approx(0.75, abs=0.01)
    assert f"{uses.total() - len(uses):,} repeated, 0 left out" in summary
    assert f"0 repeated, {220 - len(uses)} left out" in summary
    assert sum(len(row.pieces) for row in Rows(tokloom.load(tmp_path / "out", "val"))) == 2
    assert len(read_jsonl(tmp_path / "out/pack/dropped.jsonl")) == 2


@pytest.mark.parametrize(("form", "compression"), [("parquet", "none"), ("arrow", "zstd")])
def test_datasets_opens_the_packed_rows(tmp_path, form, compression):
    keys = {"export__formats": [form], "export__compression": compression, "export__chunk_size": 2}
    examples = built(tmp_path, pictured(9), pack__max_len=160, **PATCHES, **keys)
    files = sorted(map(str, (tmp_path / "out/export" / form).glob(f"train-*.{form}")))
    read = datasets.Dataset.from_parquet if form == "parquet" else datasets.Dataset.from_file
    options = {"cache_dir": str(tmp_path / "cache")} if form == "parquet" else {}
    table = datasets.concatenate_datasets([read(file, **options) for file in files])
    assert len(files) > 1
    assert sorted(index for row in table for index in row["index"]) == list(range(9))
    for row in table:
        members = [examples[index] for index in row["index"]]
        for name in ("input_ids", "labels"):
            assert row[name] == [token for example in members for token in example[name]]
        assert row["seq_lengths"] == [len(example.input_ids) for example in members]
        assert row["position_ids"] == [at for length in row["seq_lengths"] for at in range(length)]
        assert row["images"] == [image.hash for example in members for image in example.images]
        assert row["line"] == [index + 1 for index in row["index"]]


def test_a_row_holds_its_pieces_of_the_official_tokens(tmp_path_factory):
    words = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    texts = st.text("ab é語\n.", min_size=1, max_size=90).map(lambda text: f"x{text}")
    records = st.builds(lambda text: {"text": text}, texts) | st.builds(chat, texts, texts)

    @settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(records, min_size=1, max_size=8), st.integers(8, 200), st.sampled_from(["concat", "best"])
    )
    def check(rows, max_len, strategy):
        keys = {"pack__max_len": max_len, "pack__strategy": strategy, "pack__overflow": "split"}
        examples = built(tmp_path_factory.mktemp("rows"), rows, **keys)
        labels = {example.record: example.labels.tolist() for example in examples}
        for row in Rows(examples):
            ids, wanted = [], []
            for record, start, stop, origin in row.pieces:
                if messages := (source := rows[origin.index]).get("messages"):
                    whole, own = words.apply_chat_template(messages, return_dict=False), labels[record]
                else:
                    whole = own = [*words.encode(source["text"]), words.eos_token_id]
                ids, wanted = ids + whole[start:stop], [*wanted, -100, *own[start + 1 : stop]]
            assert (row.input_ids.tolist(), row.labels.tolist()) == (ids, wanted)

    check()
