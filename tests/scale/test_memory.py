"""max_memory_gb holds for the inputs that are hardest on it, or the run says what it would take."""

import json
import os
import re
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

import tokloom
from benchmarks.measure import measure
from tests.runs import GPT2, SMOLLM2, build, cli, write_jsonl, write_photo
from tests.scale.support import documents, the_error
from tokloom.core.settings import TokeniseSettings
from tokloom.tokenizer import engines
from tokloom.tokenizer.engines import tokenise_texts
from tokloom.tokenizer.resolve import resolve

TOKLOOM = sys.executable, "-m", "tokloom"


def advised(stderr):
    return float(re.search(r"max-memory-gb\) to ([\d.]+\d|\d)", the_error(stderr))[1])


@pytest.mark.parametrize("form", ["parquet", "arrow"])
@pytest.mark.slow
def test_large_pages_of_images_are_read_within_the_limit(tmp_path, tokenizer, form):
    photo = write_photo(tmp_path / "photo.jpg", 0).read_bytes()
    (tmp_path / "data").mkdir()
    for file in range(3):
        rows = [{"image": {"bytes": photo + os.urandom(70_000)}, "text": "Noise."} for _ in range(2200)]
        table, path = pa.Table.from_pylist(rows), tmp_path / f"data/part-{file}.{form}"
        if form == "parquet":
            pq.write_table(table, path)
        else:
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
    words = "run", "--data", "data", "--out", "out", "--sample-size", 400, "--image-max-length", 4
    words += f"-Stokenise.tokenizer={tokenizer}", "-Sruntime.workers=4"
    resolve(TokeniseSettings(tokenizer=str(tokenizer)))
    least = advised(cli(*words, "-Sruntime.max_memory_gb=0.3", cwd=tmp_path, status=2).stderr)
    for limit in (least, 1.5):
        options = f"-Sruntime.max_memory_gb={limit}", f"-Sruntime.work_dir=work{limit}"
        assert measure([*TOKLOOM, *words, *options], cwd=tmp_path).megabytes * 1e6 < limit * 2**30
    assert least < 0.7 and len(tokloom.load(tmp_path / "out")) == 400


@pytest.mark.slow
def test_a_document_of_60_mb_fits_into_1_gb(tmp_path):
    words = " ".join(one["text"] for one in documents(0, 100))
    text = f"{words} 😀\n" * (60_000_000 // len(words))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text(
        json.dumps({"text": text}, ensure_ascii=False) + '\n{"text": "b"}\n'
    )
    resolve(TokeniseSettings(tokenizer=GPT2))
    one_pass = "tokenise", "data", "tokens", "--output-format", "bin", "--max-memory-gb"
    staged = "run", "--preset", "corpus", "--data", "data", "--out", "out", "-Ssample.val_share=0"
    for command in ((*one_pass, 1), (*staged, "-Sruntime.max_memory_gb=1")):
        assert measure([*TOKLOOM, *command], cwd=tmp_path).megabytes * 1e6 < 2**30
    line = AutoTokenizer.from_pretrained(GPT2)(f"{words} 😀\n", verbose=False).input_ids
    for path in ("tokens/train.bin", "out/export/bin/train.bin"):
        assert np.array_equal(np.fromfile(tmp_path / path, np.uint16)[:-3], np.tile(line, text.count("\n")))
    tokens = len(line) * text.count("\n") + 1
    assert f"{tokens:,} tokens, {tokens - 1:,} supervised" in (tmp_path / "out/report.html").read_text()
    refusal = cli(*one_pass, 0.5, cwd=tmp_path, status=2).stderr
    assert "a.jsonl" in refusal and 1 <= advised(refusal) < 1.5


def test_a_conversation_too_long_for_the_limit_is_refused_by_its_line(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [{"prompt": "Q", "answer": "word " * size} for size in (1, 10**6)])
    with pytest.raises(tokloom.UserError, match=r"a\.jsonl:2: a record of 5 MB needs about"):
        build(tmp_path / "out", "chat", data=tmp_path / "data", runtime__max_memory_gb=1)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", [GPT2, SMOLLM2, "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_text_tokenised_in_stretches_has_the_ids_of_the_whole(monkeypatch, name, fast):
    monkeypatch.setattr(engines, "LONG", 4000)
    monkeypatch.setattr(engines, "BATCH_CHARACTERS", 4000)
    monkeypatch.setattr(engines, "STRETCH", 1100)
    draw = np.random.default_rng(0)
    texts = ["short", " ".join(draw.choice(np.array(engines.AWKWARD, object), 900)), "x" * 5000, "end"]
    ids = tokenise_texts(resolve(TokeniseSettings(tokenizer=name)), texts, fast=fast).ids
    wanted = AutoTokenizer.from_pretrained(name)(texts, split_special_tokens=True, verbose=False).input_ids
    assert [ids.entry(at).tolist() for at in range(len(texts))] == wanted


@pytest.mark.parametrize("trim", [False, True])
def test_a_mask_for_rows_of_128k_tokens_is_refused_with_the_alternative(tmp_path, tokenizer, trim):
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": "x" * 2**17}])
    keys = {"pack__max_len": 2**17, "tokenise__tokenizer": tokenizer, "sample__val_share": 0}
    build(tmp_path / "out", "corpus", data=tmp_path / "data", **keys)
    with pytest.raises(tokloom.UserError, match=r'131,072 tokens would take .* isolation="positions"'):
        tokloom.loader(tmp_path / "out", isolation="mask", trim=trim)
    assert next(iter(tokloom.loader(tmp_path / "out")))["input_ids"].shape == (2, 2**17)
