"""A setting changes every export that has a place for it. Otherwise the run says so, or refuses it."""

from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.runs import read_jsonl, tree, write_jsonl, write_photo
from tests.safety.support import call, put, run, texts_of, tokenise
from tokloom.core.settings import Settings

STREAMS = ("bin", "llmc", "megatron")


@pytest.fixture
def two_sources():
    for name, count in (("a", 20), ("b", 300)):
        rows = [{"text": f"{name}{number:03}" * 2} for number in range(count)]
        write_jsonl(Path(f"data/{name}.jsonl"), [*rows, {"text": f"held {name}", "split": "val"}])
    return "source=[a.jsonl, b.jsonl]", "sample.val_share=0"


def test_mix_gives_every_export_the_same_documents_as_the_rows(byte_tokenizer, two_sources):
    formats = "export.formats=[bin, llmc, megatron, parquet]"
    run(byte_tokenizer, *two_sources, "pack.mix=[3, 1]", formats, "save_tensors=true")
    rows = pq.read_table("out/export/parquet/train-00000.parquet")["input_ids"].to_pylist()
    np.concatenate(rows).astype(np.uint16).tofile("rows.bin")
    wanted = texts_of("rows.bin")
    assert Counter(text[0] for text in wanted) == {"a": 240, "b": 80}
    for form in STREAMS:
        skip = 1024 * (form == "llmc")
        assert texts_of(f"out/export/{form}/train.bin", skip) == wanted
        assert texts_of(f"out/export/{form}/val.bin", skip) == ["held a", "held b"]
    dense = np.load("out/text_input_ids.npy")[np.load("out/splits.npy") == 0]
    assert [bytes(row.tolist()).decode() for row in dense] == wanted
    call("verify", "out")
    shown = call("show", "out", "--bin", "export/bin/train.bin", "--token", 9 * 100).stdout
    assert f"token 0 of {wanted[100][0]}.jsonl:{int(wanted[100][1:4]) + 1}" in shown


def test_without_append_eos_both_commands_write_none(byte_tokenizer):
    write_jsonl(Path("data/a.jsonl"), [{"text": "ab"}, {"text": "c"}])
    run(byte_tokenizer, "pack.append_eos=false", "sample.val_share=0")
    tokenise(byte_tokenizer, "data", "tokens", "--output-format", "bin", "--no-append-eos")
    for folder in ("out/export/bin", "tokens"):
        assert np.fromfile(f"{folder}/train.bin", np.uint16).tolist() == list(b"abc")


# A change of every parameter that is about the tokens. The data has captions and conversations.
CHANGES = [
    *("sample_size=5", "seed=1", "text_max_len=40", "image_max_len=9", "source=[a.jsonl]"),
    *("sample.val_share=0.6", "sample.test_share=0.4", "sample.dedup=true", "sample.own_splits=replace"),
    "sample.split_seed=1",
    *("tokenise.prefix=Query: ", "tokenise.eos_token=!", "tokenise.train_on=last"),
    *("tokenise.chat_template=other.jinja", "encode.codebook_size=3", "encode.dtype=float16"),
    *("tokenise.template_kwargs=[tone=dry]", "tokenise.special_tokens=[photo]", "pack.image_prompt=Say it."),
    *(
        "vbpe.num_merges=1",
        "vbpe.method=being",
        "pack.max_len=45",
        "pack.append_eos=false",
        "pack.mix=[1, 0]",
    ),
    *("pack.image_start=#", "pack.image_end=#", "pack.vocab_pad=400", "pack.vocab_end=500"),
    *("export.compression=zstd", "export.chunk_size=1", "export.mode=pt", "export.name=other"),
    *("filter.min_chars=9", "filter.max_chars=9", "filter.min_image_side=40"),
    *("filter.max_image_aspect=2", "filter.languages=[de]", 'filter.where=["split == train"]'),
    *("filter.steps=[\"datatrove:RegexFilter(regex_exp='photo')\"]", "filter.decontaminate=[bench.txt]"),
    "filter.exclude=[origins.txt]",
    *("pack.repeat=[2, 1]", "pack.max_tokens=200", "export.shuffle=true", "export.part_tokens=100"),
]
# These arrange rows or batches, which only arrow and parquet hold; choose the models; or are limits.
OTHERS = {
    *("batch_size", "pack.strategy", "pack.max_images", "pack.overflow", "pack.separator", "data"),
    *(
        "tokenise.tokenizer",
        "encode.encoder",
        "encode.model",
        "encode.codebook",
        "vbpe.merges",
        "encode.lazy",
    ),
    *("save_tensors", "export.formats", "export.max_dense_gb", "sample.max_rejected"),
    *("tokenise.trust_remote_code", "encode.device", "model"),
    *("sample.unsupported", "sample.allow_leaks", "sample.max_leaked", "tokenise.allow_dropped"),
    *("objective", "tokenise.passage_prefix"),  # these need other data, which tests/objectives has
    "filter.repeated_lines",  # which needs documents
    # These need clips, which tests/clips has.
    *("filter.min_seconds", "filter.max_seconds"),
    *(f"video.{key}" for key in ("fps", "max_frames", "max_pixels", "sound", "prompt")),
    *(f"audio.{key}" for key in ("max_seconds", "language", "task", "prompt", "codebooks")),
}


def test_every_parameter_is_in_one_of_those_lists():
    values = msgspec.to_builtins(Settings())
    keys = {f"{name}.{key}" for name, own in values.items() if isinstance(own, dict) for key in own}
    keys |= {name for name, own in values.items() if not isinstance(own, dict)}
    listed = OTHERS | {change.partition("=")[0] for change in CHANGES}
    assert {key for key in keys if not key.startswith("runtime.")} == listed


@pytest.mark.parametrize("forms", [STREAMS, ("arrow", "parquet"), ("being_vl",)])
def test_a_change_reaches_the_export_or_is_named(byte_tokenizer, no_report, forms):
    """One build serves all formats that take the same settings."""
    talk = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "QAqa", strict=True)
    ]
    for name, first in (("a", 0), ("b", 8)):
        images = [write_photo(Path(f"data/{at}.png"), at).name for at in range(first, first + 8)]
        rows = [{"image": image, "text": "A photo. " * 6, "split": "train"} for image in images[:4]]
        rows += [{"image": image, "messages": talk, "split": "test"} for image in images[4:6]]
        rows += [{"image": image, "messages": talk, "split": "train"} for image in images[6:]]
        write_jsonl(Path(f"data/{name}.jsonl"), [*rows, rows[0]])
    write_photo(Path("data/1.png"), 1, (90, 30))
    put("data/bench.txt", b"A photo. " * 6)
    put("data/origins.txt", b"a.jsonl:2")
    put("other.jinja", b"{% for m in messages %}[{{ m.content }}]{{ eos_token }}{% endfor %}")
    base = "source=[a.jsonl, b.jsonl]", "image_max_len=16", "encode.codebook_size=4", "vbpe.num_merges=4"
    base += f"export.formats=[{', '.join(forms)}]", "pack.max_len=128", "pack.overflow=drop"
    base += ("tokenise.train_on=all",) * (forms == STREAMS)

    def files(form):
        return {name: digest for name, digest in tree(f"out/export/{form}").items() if "manifest" not in name}

    run(byte_tokenizer, *base, preset="vbpe")
    before = {form: files(form) for form in forms}
    for change in CHANGES:
        done = run(byte_tokenizer, *base, change, preset="vbpe", status=None)
        named = "filter: no record" if "languages" in change else change.partition("=")[0]
        for form in forms:
            assert named in done.stderr or (not done.status and files(form) != before[form]), (change, form)


def test_mix_reaches_being_vls_files(byte_tokenizer):
    for name, count in (("a", 2), ("b", 14)):
        images = [write_photo(Path(f"data/{name}{at}.png"), count + at).name for at in range(count)]
        write_jsonl(Path(f"data/{name}.jsonl"), [{"image": image, "text": "Photo"} for image in images])
    keys = "image_max_len=4", "encode.codebook_size=4", "vbpe.num_merges=0", "sample.val_share=0"
    run(byte_tokenizer, *keys, "source=[a.jsonl, b.jsonl]", "pack.mix=[1, 1]", preset="vbpe")
    lines = read_jsonl(Path("out/export/being_vl/dataset_base.jsonl"))
    assert Counter(line["image"][0] for line in lines) == {"a": 8, "b": 8}


@pytest.mark.parametrize(
    "change", ["pack.vocab_pad=400", "vbpe.method=being", "encode.dtype=float16", "export.compression=gzip"]
)
def test_a_setting_that_could_change_nothing_is_refused(byte_tokenizer, two_sources, change):
    said = run(byte_tokenizer, *two_sources, change, status=2).stderr
    assert f"{change.partition('=')[0]}: it has no effect without" in said


@pytest.mark.parametrize("content", [b"", b"# to do\n", b"{}", b"---\n"])
def test_an_empty_config_file_is_refused(content):
    assert (
        "holds none of tokloom's parameters"
        in call("run", "--config", put("c.yaml", content), status=2).stderr
    )
    assert [path.name for path in Path().iterdir()] == ["c.yaml"]
