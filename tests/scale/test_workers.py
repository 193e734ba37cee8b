"""Packing, exporting, reporting and verifying give the same on workers as in the main process."""

import gzip
import json
import os
import sys
import time

import pytest

import tokloom
from benchmarks.measure import ROOT, measure
from tests.runs import build, settings_for, tree, write_jsonl, write_photo
from tests.scale.support import documents
from tokloom.cli.main import main
from tokloom.export import job, tables
from tokloom.pipeline.all_stages import STAGES
from tokloom.runner import runner
from tokloom.runner.runner import Runner

FORMATS = ["bin", "llmc", "megatron", "arrow", "parquet"]
PRESETS = {
    "corpus": {"source": "corpus.jsonl", "pack__max_len": 64, "export__formats": FORMATS},
    "captions": {"source": "captions.jsonl", "save_tensors": True, "export__formats": ["parquet"]},
}


@pytest.fixture
def data(tmp_path):
    photos = [write_photo(tmp_path / f"data/{at}.png", at) for at in range(40)]
    write_jsonl(tmp_path / "data/captions.jsonl", [{"image": one.name, "text": one.stem} for one in photos])
    write_jsonl(tmp_path / "data/corpus.jsonl", documents(0, 1000))
    return tmp_path / "data"


def use_workers(monkeypatch):
    """Returns the list to which each call that is sent to a worker is added."""
    sent, submit = [], Runner._submit
    monkeypatch.setattr(runner, "SMALL_BYTES", 1)
    monkeypatch.setattr(tables, "SMALL_BYTES", 1)
    monkeypatch.setattr(job, "BATCH_TOKENS", 2**12)
    monkeypatch.setattr(Runner, "_submit", lambda self, work: sent.append(work) or submit(self, work))
    return sent


@pytest.mark.parametrize("preset", PRESETS)
def test_the_stages_write_the_same_bytes(tmp_path, monkeypatch, data, tokenizer, preset):
    keys = {"data": data, "sample_size": "all", "sample__val_share": 0.2, "tokenise__tokenizer": tokenizer}
    build(tmp_path / "alone", preset, **keys, **PRESETS[preset])
    sent = use_workers(monkeypatch)
    build(tmp_path / "spread", preset, **keys, **PRESETS[preset], runtime__workers=2)
    assert sent and tree(tmp_path / "spread") == tree(tmp_path / "alone")
    main(["verify", str(tmp_path / "spread")])


@pytest.mark.parametrize("form", FORMATS)
def test_the_one_pass_writes_the_same_bytes(tmp_path, monkeypatch, data, tokenizer, form):
    def tokenise(out, count):
        flags = [
            "--tokenizer",
            tokenizer,
            "--output-format",
            form,
            "--val-share",
            0.2,
            "--num-workers",
            count,
        ]
        main(list(map(str, ["tokenise", data / "corpus.jsonl", tmp_path / out, *flags])))
        return tree(tmp_path / out)

    alone, sent = tokenise("alone", 1), use_workers(monkeypatch)
    assert tokenise("spread", 2) == alone
    assert sent or form not in ("arrow", "parquet")
    main(["verify", str(tmp_path / "spread")])


def test_small_files_that_unpack_into_several_shards_keep_their_numbering(tmp_path, tokenizer):
    (folder := tmp_path / "data").mkdir()
    counts = {f"{at:02d}.jsonl.gz": 150 + 70 * at for at in range(8)}
    for name, count in counts.items():
        lines = (json.dumps({"text": f"{name} {at} " + "a" * 4000}) + "\n" for at in range(count))
        (folder / name).write_bytes(gzip.compress("".join(lines).encode()))
    build(tmp_path / "staged", "corpus", data=folder, tokenise__tokenizer=tokenizer)
    main(["tokenise", str(folder), str(tmp_path / "once"), "--tokenizer", str(tokenizer)])
    expected = [(name, at, at + 1) for name, count in counts.items() for at in range(count)]
    for result in ("staged", "once"):
        assert [one.origin[1:] for one in tokloom.load(tmp_path / result, "all")] == expected


@pytest.mark.slow
def test_the_worker_count_recovers_after_a_stage_that_needed_more_memory(tmp_path):
    settings = settings_for(tmp_path / "out", runtime__workers=3, runtime__max_memory_gb=4)
    with Runner(settings.runtime) as runner:
        assert set(runner.map(process_of, range(9), memory=2 * 2**30)) == {os.getpid()}
        assert len(set(runner.map(process_of, range(9))) - {os.getpid()}) == 3


def process_of(_):
    time.sleep(0.2)
    return os.getpid()


def test_the_benchmark_times_every_stage(tmp_path, data, tokenizer):
    flags = "--preset", "corpus", "--data", data / "corpus.jsonl", "-S", f"tokenise.tokenizer={tokenizer}"
    output = measure([sys.executable, ROOT / "benchmarks/usage.py", "run", *flags], tmp_path).output
    assert {f"serial {stage.__name__}" for stage in STAGES} <= json.loads(output.splitlines()[-1]).keys()
