"""A .bin file that is written in blocks, against the same file in one."""

import hashlib
import os

import numpy as np
import pytest

import tokloom
from tests.runs import cli, tree
from tests.scale.support import Job
from tokloom.cli.main import main
from tokloom.export import streams
from tokloom.export.documents import Documents, runs_of
from tokloom.files import parts
from tokloom.store import manifest


@pytest.mark.parametrize("form", ["bin", "llmc", "megatron"])
@pytest.mark.parametrize("more", [[], ["-Sexport.shuffle=true"], ["-Sexport.part_tokens=30000"]])
def test_blocks_change_only_the_hash_in_the_manifest(tmp_path, corpus, monkeypatch, form, more):
    job = Job([*corpus.words, "--output-format", form, *more], corpus.keys)
    for name in ("whole", "blocks"):
        (tmp_path / name).mkdir()
        job.redo(tmp_path / name)
        monkeypatch.setattr(manifest, "HASH_BLOCK", 2**14)
        monkeypatch.setattr(parts, "BUFFER", 2**12)
    whole, blocks = tree(tmp_path / "whole/out"), tree(out := tmp_path / "blocks/out")
    assert whole.pop("manifest.json") != blocks.pop("manifest.json") and whole == blocks

    name, file = next(one for one in manifest.read_manifest(out).files.items() if one[0].endswith(".bin"))
    content = (out / name).read_bytes()
    digests = (hashlib.sha256(content[at : at + 2**14]).digest() for at in range(0, len(content), 2**14))
    assert (file.block, file.sha256) == (2**14, hashlib.sha256(b"".join(digests)).hexdigest())
    main(["verify", str(out)])
    assert len(tokloom.load(out)) == 600


def test_verify_and_the_next_run_notice_a_changed_block(tmp_path, corpus, monkeypatch):
    monkeypatch.setattr(manifest, "HASH_BLOCK", 2**14)
    corpus.redo(tmp_path)
    with open(tmp_path / "out/train.bin", "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"\0\0\0\0")
    checked = cli("verify", "out", cwd=tmp_path, status=1)
    assert "train.bin: its SHA-256 is not the manifest's" in checked.stdout + checked.stderr
    assert "changed since tokloom wrote it" in cli(*corpus.words, cwd=tmp_path, status=2).stderr


def test_short_documents_origins_reach_the_main_process_a_few_at_a_time():
    parts = [Documents("train", None, None, np.arange(10_000), 100_000)] * 100
    runs = runs_of(parts, streams.INDEXED_TOKENS, streams.INDEXED_TOKENS // streams.INDEXED_DOCUMENTS)
    assert [at for run in runs for at in range(100)[run]] == list(range(100))
    assert max(len(parts[run]) for run in runs) == 4
