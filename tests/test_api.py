"""What `import tokloom` offers, as an editor, a type checker and a script see it."""

import re

import pytest

import tokloom
from tests.runs import GPT2, ROOT, build, cli, command, write_jsonl

SCRIPT = """
import tokloom

example = tokloom.load("result")[0]
line: int | None = example.origin.line
reveal_type(example)
reveal_type(example.images[0].hash)
example.lables
tokloom.loader("result", isolation="none of these")
"""


def test_every_public_name_is_there():
    assert all(getattr(tokloom, name) for name in tokloom.__all__)
    assert set(tokloom.__all__) == {name for names in tokloom._HOMES.values() for name in names}


def test_mypy_checks_a_users_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    flags = "--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"
    said = command("mypy", *flags, "script.py", cwd=tmp_path, env={"MYPYPATH": str(ROOT)}, status=1).stdout
    assert re.search(r'py:6: note: Revealed type is "[\w.]+\.Example"', said)
    assert re.search(r'py:7: note: Revealed type is "(builtins\.)?str"', said)
    assert re.findall(r"script.py:(\d+): error", said) == ["8", "9"]
    assert (ROOT / "tokloom/py.typed").exists()


@pytest.mark.parametrize("form", ["bin", "llmc", "megatron", "arrow", "parquet"])
def test_the_one_pass_and_the_stages_load_as_the_same_examples(tmp_path, form):
    write_jsonl(tmp_path / "data/texts.jsonl", [{"text": f"Text {at}. " * (at + 1)} for at in range(40)])
    flags = "--output-format", form, "--val-share", 0.3, "--seed", 0
    cli("tokenise", tmp_path / "data", tmp_path / "once", *flags)
    keys = {
        "data": tmp_path / "data",
        "tokenise__tokenizer": GPT2,
        "sample__val_share": 0.3,
        "sample__split_seed": 0,
    }
    build(tmp_path / "staged", "corpus", **keys)
    for split in ("train", "val"):
        once, staged = (tokloom.load(tmp_path / name, split) for name in ("once", "staged"))
        assert len(once) > 0
        for ours, theirs in zip(once, staged, strict=True):
            assert "labels" in ours and "nothing" not in ours
            assert ours["input_ids"].tolist() == theirs.input_ids.tolist()
            assert ours.labels.tolist() == theirs.labels.tolist()
            assert ours.origin.line == theirs.origin.line
