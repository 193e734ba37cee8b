"""Inputs that would take endless time or memory, each in processes with a cap on both."""

import json
import random
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer

import tokloom
from benchmarks.measure import measure
from tests.runs import GPT2, command, read_jsonl, write_jsonl
from tests.scale.support import the_error
from tests.stored.make import save_byte_tokenizer
from tests.training.support import chat
from tokloom import UserError
from tokloom.export.documents import part_starts


def capped(seconds, *words):
    """`tokloom run`, of which the kernel kills a process after so much CPU time or at 3 GB of data."""
    caps = "bash", "-c", f'ulimit -t {seconds} -d {3 * 2**20} && exec "$@"', "-"
    return [
        *caps,
        sys.executable,
        "-m",
        "tokloom",
        "run",
        "--data=data",
        "--out=out",
        "-Sruntime.workers=2",
        *words,
    ]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer(tmp_path / "bytes")


@pytest.mark.slow
def test_a_benchmark_of_114_mb_fits_into_1_gb_or_is_refused(tmp_path):
    draw, words = np.random.default_rng(0), np.array([f"{number:x}w" for number in range(60_000)], object)
    items = [{"question": " ".join(words[draw.integers(0, len(words), 200)])} for _ in range(96_000)]
    assert write_jsonl(tmp_path / "data/bench.jsonl", items).stat().st_size > 114e6
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": "Another."}, {"text": items[-1]["question"]}])
    keys = "--model=bytes", "-Sfilter.decontaminate=[bench.jsonl]"
    refused = command(*capped(10, *keys, "-Sruntime.max_memory_gb=0.4"), status=2)
    assert "filter.decontaminate: bench.jsonl needs about" in the_error(refused.stderr)
    assert measure(capped(90, *keys, "-Sruntime.max_memory_gb=1"), tmp_path).megabytes * 1e6 < 2**30
    assert [row["line"] for row in read_jsonl(tmp_path / "out/sample/filtered.jsonl")] == [2]


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(s='ab') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set s = 'a' * 99999 %}{% for a in range(99999) %}{{ s }}{% endfor %}",
        "{% for a in range(99999) %}{{ range(99999) | sum }}{% endfor %}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 9 ** (9 ** 9) }}",
    ],
)
@pytest.mark.slow
def test_a_template_that_loops_is_stopped_and_named(tmp_path, template):
    write_jsonl(tmp_path / "data/a.jsonl", [chat("A?", "B.")] * 500)
    (tmp_path / "endless.jinja").write_text(
        template + "{% for one in messages %}{{ one.content }}{% endfor %}"
    )
    done = command(*capped(30, "--model=bytes", "-Stokenise.chat_template=endless.jinja"), status=2)
    assert "the chat template endless.jinja" in the_error(done.stderr) and "its budget of" in done.stderr


@pytest.mark.slow
def test_a_step_rewrites_a_conversation_of_many_turns(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [chat(*(f"Turn {number}." for number in range(60_000)))])
    step = 'def step(record):\n    record["messages"][-1]["content"] = "Over."\n    return record'
    (tmp_path / "own.py").write_text(step)
    keys = "-Sfilter.steps=[own:step]", "-Stokenise.trust_remote_code=true", "-Sfilter.max_chars=9"
    assert "no record is left" in command(*capped(15, "--model=bytes", *keys), status=2).stderr


def test_parts_that_are_too_small_are_refused(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": "a"}])
    done = command(*capped(10, "--model=bytes", "-Sexport.formats=[bin]", "-Sexport.part_tokens=1"), status=2)
    assert "export.part_tokens: expected `int` >= 100" in the_error(done.stderr)
    with pytest.raises(UserError, match="over 100,000 files; raise it to 2,001"):
        part_starts(np.full(200_000, 1000), np.arange(200_000, dtype=np.uint64), 100)


@pytest.mark.slow
def test_only_the_start_of_20_mb_without_white_space_is_tokenised(tmp_path):
    text = "".join(random.Random(0).choices("abcdefghij", k=20_000_000))
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text(json.dumps({"text": text}) + '\n{"text": "b"}\n')
    assert measure(capped(20, f"--model={GPT2}", "--text-max-length=100"), tmp_path).megabytes < 900
    example, wanted = tokloom.load("out")[0], AutoTokenizer.from_pretrained(GPT2).encode(text[:200_000])
    assert example.input_ids.tolist() == wanted[:100] and abs(example.cut / (100 * len(wanted)) - 1) < 0.02
