"""An edit to tokloom's code tokenises a corpus again only if it can change the ids."""

import re
import shutil

import pytest

from tests.runs import ROOT, cli, write_jsonl

STATEMENT = "\nEDITED = True\n"


@pytest.fixture
def edited(tmp_path):
    """Appends to files of a copy of the package and runs that copy. Returns how many shards were reused."""
    shutil.copytree(ROOT / "tokloom", tmp_path / "tokloom", ignore=shutil.ignore_patterns("__pycache__"))
    write_jsonl(tmp_path / "data/a.jsonl", [{"text": f"Story {number}."} for number in range(200)])
    env = {"PYTHONPATH": str(tmp_path), "TOKLOOM_CACHE": str(tmp_path / "cache")}

    def run(addition="", *modules):
        for module in modules:
            path = tmp_path / f"tokloom/{module}.py"
            path.write_text(path.read_text() + addition)
        done = cli("run", "--preset", "corpus", "-Sdata=data", "--out", "out", cwd=tmp_path, env=env)
        return int(re.search(r"tokenise: .* reused (\d+) of 1 shard", done.stdout + done.stderr)[1])

    return run


def test_only_a_change_to_the_engine_redoes_tokenise_shards(tmp_path, edited):
    assert edited() == 0
    exports = [f"export/{path.stem}" for path in (ROOT / "tokloom/export").glob("*.py")]
    plumbing = ["core/terminal", "core/config", "core/errors", "runner/runner", "files/storage"]
    assert edited(STATEMENT, *plumbing, *exports, "text/chat", "text/resolve") == 1

    engines = tmp_path / "tokloom/text/engines.py"
    engines.write_text(engines.read_text().replace('"""', '"""Reworded. ', 1))
    assert edited("# a comment\n", "text/engines") == 1
    assert edited(STATEMENT, "text/engines") == 0
    assert len(list(tmp_path.glob("cache/tokenizers/*"))) == 1, "the tokenizer was resolved once"
