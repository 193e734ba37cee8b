import gzip
import json
import os
import pty
import re
import select
import subprocess
import sys
import warnings
from dataclasses import replace

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from transformers import AutoTokenizer

from tests.runs import GPT2, build, cli, read_jsonl, tree, write_jsonl
from tokloom.cli.main import main
from tokloom.export.formats.table import DOCUMENT_FORMATS

EOS = 50256
TEXTS = [
    f"  Document {at} {'<|endoftext|>' * (at % 5 == 0)} é\r\n" + "word " * (at % 50) for at in range(300)
]
TEXTS.append("")


@pytest.fixture(scope="module")
def ordinary():
    """tiktoken's own reading of GPT-2's files."""
    ranks = data_gym_to_mergeable_bpe_ranks(
        *(hf_hub_download(GPT2, name) for name in ("merges.txt", "vocab.json"))
    )
    return tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={}
    ).encode_ordinary


@pytest.fixture
def corpus(tmp_path):
    write_jsonl(tmp_path / "in/b.jsonl", [{"text": text} for text in TEXTS[100:]])
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": text} for text in TEXTS[:100]])
    return tmp_path / "in"


@pytest.fixture
def documents(ordinary):
    return [[*ordinary(text), EOS] for text in TEXTS]


def tokenise(*words):
    main(["tokenise", *map(str, words)])


def flat(documents):
    return [token for document in documents for token in document]


def test_the_demo_corpus_has_tiktokens_ids(tmp_path, demo, ordinary):
    tokenise(demo / "corpus.jsonl", tmp_path, "--output-format", "bin")
    wanted = flat([*ordinary(row["text"]), EOS] for row in read_jsonl(demo / "corpus.jsonl"))
    assert np.fromfile(tmp_path / "train.bin", np.uint16).tolist() == wanted


def test_the_real_corpus_has_tiktokens_ids(tmp_path, data, ordinary):
    cli("tokenise", data / "text/corpus", tmp_path, "--output-format", "bin")
    ids, position = np.fromfile(tmp_path / "train.bin", np.uint16), 0
    for file in sorted(data.glob("text/corpus/*")):
        for line in gzip.decompress(file.read_bytes()).splitlines():
            wanted = [*ordinary(json.loads(line)["text"]), EOS]
            assert ids[position : position + len(wanted)].tolist() == wanted
            position += len(wanted)
    assert position == len(ids) == 34_567_136


def test_an_estimate_is_within_its_margin(data):
    said = cli("count", data / "text/corpus").stdout.replace(",", "")
    tokens, margin = map(int, re.search(r"about (\d+) tokens ± (\d+)", said).groups())
    assert abs(tokens - 34_567_136) <= margin < 0.02 * tokens


def test_stories_end_at_their_separator_and_are_split(tmp_path, data):
    source = data / "text/tinystories_sample.txt"
    done = cli("tokenize", source, tmp_path / "one", "--val-share", 0.01, "--output-format", "bin")
    ends = [
        int((np.fromfile(tmp_path / f"one/{split}.bin", np.uint16) == EOS).sum())
        for split in ("train", "val")
    ]
    assert sum(ends) == 2317
    assert 10 <= ends[1] <= 40
    assert "separator" in done.stderr

    build(tmp_path / "staged", "corpus", data=source.parent, source=source.name)
    for name in ("train.bin", "val.bin"):
        assert (tmp_path / "staged/export/bin" / name).read_bytes() == (tmp_path / "one" / name).read_bytes()


@pytest.mark.parametrize("form", ["bin", "arrow"])
@pytest.mark.slow
def test_modes_workers_and_batches_change_no_byte(tmp_path, either, form):
    ways = [
        ["--num-workers", 2],
        ["--mode", "batch", "--batch-size", 7, "--no-checkpoint"],
        ["--mode", "streaming", "--checkpoint-interval", 1, "--max-memory-gb", 0.4],
    ]
    sizes = either.value(["--chunk-size", 15], ["--chunk-size", 3000, "--documents", "line"])
    for number, way in enumerate(ways):
        flags = "--output-format", form, "--test-share", 0.2, *sizes
        cli("tokenise", either.path("corpus.jsonl", "text/tatoeba"), tmp_path / str(number), *flags, *way)
    assert tree(tmp_path / "0") == tree(tmp_path / "1") == tree(tmp_path / "2")


@pytest.mark.parametrize(
    ("form", "compression"),
    [("arrow", "none"), ("arrow", "zstd"), ("parquet", "gzip"), ("parquet", "snappy")],
)
def test_datasets_opens_the_tables_and_long_documents_lose_nothing(
    tmp_path, corpus, documents, form, compression
):
    flags = "--output-format", form, "--compression", compression, "--max-seq-length", 16, "--chunk-size", 120
    tokenise(corpus, tmp_path / "out", *flags)
    files = sorted(map(str, tmp_path.glob(f"out/train-*.{form}")))
    rows = getattr(datasets.Dataset, "from_parquet" if form == "parquet" else "from_file")
    rows = [
        row for file in files for row in (rows(file, cache_dir=tmp_path) if form == "parquet" else rows(file))
    ]
    assert len(files) == 3
    assert [row["input_ids"] for row in rows] == [
        ids[at : at + 16] for ids in documents for at in range(0, len(ids), 16)
    ]
    assert (rows[-1]["file"], rows[-1]["index"], rows[-1]["line"]) == ("b.jsonl", 200, 201)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.slow
def test_megatron_reads_whole_documents_from_either_command(tmp_path, corpus, wide):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    name = "FacebookAI/xlm-roberta-base" if wide else GPT2
    reference = AutoTokenizer.from_pretrained(name)
    wanted = [ids if wide else [*ids, EOS] for ids in reference(TEXTS, split_special_tokens=True).input_ids]
    tokenise(
        corpus, tmp_path / "one", "--output-format", "megatron", "--max-seq-length", 8, "--tokenizer", name
    )
    keys = {
        "source": ".",
        "pack": {"max_len": 8, "overflow": "drop"},
        "sample__val_share": 0,
    }
    build(
        tmp_path / "staged",
        "corpus",
        data=corpus,
        export__formats=["megatron"],
        tokenise__tokenizer=name,
        **keys,
    )
    for folder in ("one", "staged/export/megatron"):
        read = IndexedDataset(str(tmp_path / folder / "train"))
        assert [read[at].tolist() for at in range(len(read))] == wanted
        assert read.document_indices.tolist() == list(range(len(TEXTS) + 1))
        assert read[0].dtype == (np.int32 if wide else np.uint16)


def test_llmc_files_count_their_tokens_and_go_on_in_the_next_when_full(
    tmp_path, corpus, documents, monkeypatch
):
    monkeypatch.setitem(DOCUMENT_FORMATS, "llmc", replace(DOCUMENT_FORMATS["llmc"], max_tokens=5000))
    tokenise(corpus, tmp_path / "out", "--output-format", "llmc")
    ids, files = [], sorted(tmp_path.glob("out/train*.bin"))
    for file in files:
        own = np.fromfile(file, np.uint16, offset=1024).tolist()
        assert np.fromfile(file, np.int32, 256).tolist() == [20240520, 1, len(own), *[0] * 253]
        ids += own
    assert (ids, len(files)) == (flat(documents), -(-len(ids) // 5000))


@pytest.mark.parametrize(
    ("compression", "form"),
    [("None", "arrow"), ("zstd", "arrow"), ("gzip", "parquet"), ("snappy", "parquet")],
)
def test_a_compression_alone_chooses_the_format_that_has_it(tmp_path, corpus, capsys, compression, form):
    tokenise(corpus, tmp_path / "out", "--compression", compression)
    (file,) = tmp_path.glob(f"out/train-*.{form}")
    assert ("writing Parquet" in capsys.readouterr().err) == (form == "parquet")
    assert form == "arrow" or pq.read_metadata(file).row_group(0).column(0).compression == compression.upper()


@pytest.mark.slow
def test_a_large_vocabulary_is_written_as_uint32(tmp_path, qwen_files, corpus):
    tokenise(
        corpus,
        tmp_path / "out",
        "--output-format",
        "bin",
        "--tokenizer",
        qwen_files,
        "--eos-token",
        "<|endoftext|>",
    )
    wanted = AutoTokenizer.from_pretrained(qwen_files)(TEXTS, split_special_tokens=True).input_ids
    assert np.fromfile(tmp_path / "out/train.bin", np.uint32).tolist() == flat(
        [*ids, 151643] for ids in wanted
    )


def test_a_bare_tokenizer_file_gets_its_usual_eos(tmp_path, data, corpus):
    tokenise(corpus, tmp_path / "out", "--output-format", "bin", "--tokenizer", data / "tokenizers/gpt_neox")
    assert np.count_nonzero(np.fromfile(tmp_path / "out/train.bin", np.uint16) == 0) == len(TEXTS)


def test_files_named_for_a_split_keep_it(tmp_path, ordinary):
    for name in ("train", "validation", "test"):
        write_jsonl(tmp_path / f"in/{name}.jsonl", [{"body": name, "id": "x"}])
    flags = "--output-format", "bin", "--text-field", "body", "--no-append-eos"
    tokenise(tmp_path / "in/*.jsonl", tmp_path / "out", *flags)
    for split, name in (("train", "train"), ("val", "validation"), ("test", "test")):
        assert np.fromfile(tmp_path / f"out/{split}.bin", np.uint16).tolist() == ordinary(name)


def test_a_rerun_replaces_only_its_own_files_and_mixes_in_nothing_old(tmp_path, corpus, documents, capsys):
    out = tmp_path / "out"
    write_jsonl(out / "notes.jsonl", ["mine"])
    tokenise(corpus, out, "--val-share", 0.5)
    tokenise(corpus, out, "--output-format", "bin")
    assert "reused 1 of 1" in capsys.readouterr().out
    (corpus / "a.jsonl").unlink()
    tokenise(corpus, out, "--output-format", "bin", "--no-append-eos")
    assert np.fromfile(out / "train.bin", np.uint16).tolist() == flat(ids[:-1] for ids in documents[100:])
    assert sorted(path.name for path in out.glob("*.*") if path.is_file()) == [
        "manifest.json",
        "notes.jsonl",
        "train.bin",
        "train.origins",
    ]
    capsys.readouterr()
    tokenise(corpus, out, "--output-format", "bin", "--no-append-eos", "--no-resume")
    assert "reused 0 of 1" in capsys.readouterr().out


def test_a_file_that_tokloom_did_not_write_is_not_replaced(tmp_path, corpus):
    write_jsonl(tmp_path / "out/train.bin", ["mine"])
    assert "train.bin" in cli("tokenise", corpus, tmp_path / "out", "--output-format", "bin", status=2).stderr
    assert read_jsonl(tmp_path / "out/train.bin") == ["mine"]


def test_bad_lines_are_listed_and_too_many_fail(tmp_path, corpus, documents):
    with open(corpus / "a.jsonl", "a") as file:
        file.write('{"text": null}\n{"text": "cut\n')
    tokenise(corpus, tmp_path / "out", "--output-format", "bin")
    assert np.fromfile(tmp_path / "out/train.bin", np.uint16).tolist() == flat(documents)
    assert [(row["file"], row["line"]) for row in read_jsonl(tmp_path / "out/rejected.jsonl")] == [
        ("a.jsonl", 101),
        ("a.jsonl", 102),
    ]
    before = tree(tmp_path / "out")
    assert "--max-rejected" in cli("tokenise", corpus, tmp_path / "out", "--max-rejected", 0, status=2).stderr
    assert tree(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["nothing", "out"], "no such file"),
        (["in", "in/out"], "another OUT"),
        (["in", "out", "--compression", "gzip", "--output-format", "arrow"], "arrow has no gzip"),
        (["in", "out", "--text-field", "txt"], "--text-field"),
        (["in", "out", "--num-workers", "0"], "--num-workers"),
    ],
)
def test_a_mistake_names_its_cure(corpus, words, said):
    assert said in cli("tokenise", *words, cwd=corpus.parent, status=2).stderr.splitlines()[-1]


@pytest.mark.parametrize("flags", [[], ["--exact", "--sample-size", "5"]])
def test_count_is_exact_on_request_or_when_the_sample_would_be_everything(corpus, documents, capsys, flags):
    main(["count", str(corpus), *flags])
    assert f"{len(flat(documents)):,} tokens in 301 documents" in capsys.readouterr().out


WAITING = """
import os, time
def encode(text):
    open("started", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    return [1, 2]
"""


def test_monitor_tells_alive_from_dead_from_finished(tmp_path, corpus):
    (tmp_path / "waiting.py").write_text(WAITING)
    words = [
        "tokenise",
        "in",
        "out",
        "--tokenizer",
        "waiting:encode",
        "--trust-remote-code",
        "--no-append-eos",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "tokloom", *words], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as run:
        try:
            while run.poll() is None and not (tmp_path / "started").exists():
                os.sched_yield()
            assert cli("monitor", "out", cwd=tmp_path).stdout.startswith("alive")
        finally:
            run.kill()
    assert cli("monitor", "out", cwd=tmp_path, status=1).stdout.startswith("dead")
    (tmp_path / "go").touch()
    cli(*words, "--checkpoint-dir", "points", cwd=tmp_path)
    for where in (["out", "--continuous"], ["elsewhere", "--checkpoint-dir", "points"]):
        assert cli("monitor", *where, cwd=tmp_path).stdout.startswith("finished: 602 tokens in 301 documents")


@pytest.mark.parametrize("plain", [False, True])
def test_progress_on_a_terminal_is_a_live_bar_unless_it_is_switched_off(tmp_path, corpus, plain):
    ours, theirs = pty.openpty()
    words = ["tokenise", corpus, tmp_path / "out", "--report-interval", "100", *["--no-rich-ui"] * plain]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([sys.executable, "-m", "tokloom", *words], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 2**16).decode()
    while "left" not in shown and select.select([ours], [], [], 0)[0]:
        shown += os.read(ours, 2**16).decode()
    os.close(ours)
    os.close(theirs)
    assert all(words in shown for words in ("documents/s", "tokens/s", "MB", "left"))
    assert ("\x1b[" in shown) != plain


def test_empty_documents_without_an_eos_are_dropped_but_are_not_bad(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": text} for text in ("", "Hello world", "")])
    build(tmp_path / "out", "corpus", data=tmp_path / "in", pack__append_eos=False, sample__val_share=0)
    assert [row["line"] for row in read_jsonl(tmp_path / "out/pack/dropped.jsonl")] == [1, 3]
    assert np.fromfile(tmp_path / "out/export/bin/train.bin", np.uint16).tolist() == [15496, 995]
    main(["verify", str(tmp_path / "out")])
