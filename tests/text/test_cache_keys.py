"""An edit to tokloom's code tokenises a corpus again only if it is in a package that tokenising uses."""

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


@pytest.mark.slow
def test_only_a_change_to_its_own_packages_redoes_tokenise_shards(tmp_path, edited):
    assert edited() == 0
    assert (
        edited(STATEMENT, "export/streams", "report/page", "dataset/rows", "sources/detect", "cli/run") == 1
    )
    assert edited(STATEMENT, "chat/chat") == 0
    assert len(list(tmp_path.glob("cache/tokenizers/*"))) == 1, "the tokenizer was resolved once"
