"""`tokloom tokenise` is flags over the stages, so it gives what `tokloom run` does. Both can be watched."""

from pathlib import Path

import pytest

from tests.runs import read_jsonl, write_jsonl
from tests.safety.support import call, run, texts_of, tokenise

LONG = " ".join(f"word{number}" for number in range(200))
TEXTS = ["Rain.", "A long day.", "A long day.", LONG, f"{LONG} more", "Snow falls."]


@pytest.fixture(autouse=True)
def corpus():
    rows = [{"text": text, "score": number} for number, text in enumerate(TEXTS)]
    write_jsonl(Path("data/a.jsonl"), rows)


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        (["filter.min_chars=6"], TEXTS[1:]),
        (["filter.where=[score >= 4]"], TEXTS[4:]),
        (["sample.dedup=true"], [*TEXTS[:2], *TEXTS[3:]]),
        (["sample.dedup=near", "filter.min_chars=6"], [TEXTS[1], LONG, TEXTS[5]]),
        (["tokenise.prefix=Q:", "text_max_len=6"], [f"Q:{text}"[:6] for text in TEXTS]),
        (["sample_size=3"], None),
        (["export.shuffle=true"], None),
    ],
)
def test_a_parameter_gives_the_same_file_and_lists_in_both_commands(byte_tokenizer, changes, wanted):
    run(byte_tokenizer, "sample.val_share=0", *changes)
    tokenise(byte_tokenizer, "data", "tokens", "--output-format", "bin", *(f"-S{one}" for one in changes))
    written = texts_of("tokens/train.bin")
    assert written == texts_of("out/export/bin/train.bin") != TEXTS
    assert wanted in (None, written)
    for name in ("filtered.jsonl", "duplicates.jsonl"):
        paths = Path("tokens", name), Path("out/sample", name)
        lines = [[row["line"] for row in read_jsonl(path)] if path.exists() else [] for path in paths]
        assert lines[0] == lines[1]


def test_a_parameter_about_rows_is_refused_with_those_that_serve(byte_tokenizer):
    said = tokenise(byte_tokenizer, "data", "tokens", "-Spack.strategy=best", status=2).stderr
    assert "filter.*" in said and not Path("tokens").exists()


def test_monitor_says_how_a_run_ended(byte_tokenizer):
    run(byte_tokenizer)
    assert call("monitor", "out").stdout.startswith("finished")
