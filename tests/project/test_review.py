"""Reviewing a change to a project: the CI recipe of docs/dvc.md, `tokloom diff` on revisions, and storage."""

import json
import re
import shutil

import pytest

from tests.diff.support import counts, diff
from tests.project.conftest import commit
from tests.project.test_dvc import dvc, edit
from tests.runs import ROOT, cli, command, write_jsonl
from tests.scale.support import documents
from tests.stored.make import save_byte_tokenizer

RECIPE = (ROOT / "docs/dvc.md").read_text().partition("## Checks in CI")[2]
CHECK, INPUTS_INSIDE, COMMENT = re.findall(r"```sh\n(.*?)```", RECIPE, re.DOTALL)[:3]
PART_TOKENS = 250_000
pytestmark = pytest.mark.slow


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    """A pushed project whose branch `more` adds 26 documents at the top, and what that added to the cache."""
    root = tmp_path_factory.mktemp("reviewed")
    project, rows = root / "project", documents(0, 5026, words=430)
    write_jsonl(project / "data/web/all.jsonl", rows[26:])
    save_byte_tokenizer(project / "models/bytes")
    keys = "-Stokenise.tokenizer=models/bytes", f"-Sexport.part_tokens={PART_TOKENS}", "-Sruntime.workers=1"
    cli("init", "--preset", "corpus", "--data", "data/web", *keys, cwd=project)
    with open(project / ".dvc/config", "a") as config:
        config.write(f"    remote = storage\n['remote \"storage\"']\n    url = {root / 'storage'}\n")
    dvc(project, "add", "data/web", "models/bytes")
    sizes = []
    for branch, first in (("base", 26), ("more", 0)):
        command("git", "checkout", "--quiet", "-b", branch, cwd=project)
        write_jsonl(project / "data/web/all.jsonl", rows[first:])
        dvc(project, "repro")
        commit(project)
        sizes.append(size_of(project / ".dvc/cache"))
    dvc(project, "push", "--all-branches")
    return project, sizes[1] - sizes[0] - size_of(project / "data/web")


def cloned(project, folder):
    command("git", "clone", "--quiet", project, folder)
    return folder


def in_ci(clone, script, status=0, base="origin/base"):
    env = {"BASE": base, "DVC_SITE_CACHE_DIR": str(clone.parent / "site")}
    return command("bash", "-ec", script, cwd=clone, env=env, status=status)


def test_an_insertion_adds_at_most_five_per_cent_and_two_parts_to_the_cache(reviewed):
    project, added = reviewed
    parts = sorted(path.stat().st_size for path in project.glob("intermediate/export/bin/train_*.bin"))
    assert len(parts) > 40 and added <= 0.05 * size_of(project / "intermediate") + sum(parts[-2:])


def test_the_check_passes_a_current_lock_and_fails_a_stale_one_without_any_data(reviewed, tmp_path):
    clone = cloned(reviewed[0], tmp_path / "clone")
    in_ci(clone, CHECK)
    for name, old, new in (
        ("params.yaml", "text_max_len: null", "text_max_len: 64"),
        ("data/web.dvc", "md5: ", "md5: 0"),
        ("tokloom.version", "+", "+0"),
    ):
        edit(clone / name, old, new)
        assert "intermediate/" in in_ci(clone, CHECK, 255).stderr
        command("git", "checkout", "--", name, cwd=clone)
    assert not list(clone.glob(".dvc/cache/files/md5/*/*")) and not (clone / "data/web").exists()


def test_the_check_also_serves_dvc_files_inside_the_data_folder_and_in_models(reviewed, tmp_path):
    project = shutil.copytree(reviewed[0], tmp_path / "project", ignore=shutil.ignore_patterns(".work"))
    write_jsonl(project / "data/web/all.jsonl", documents(0, 9))
    edit(project / "params.yaml", "data: data/web ", "data: data ")
    edit(project / "params.yaml", "source: all.jsonl", "source: web")
    dvc(project, "repro")
    commit(project)
    clone = cloned(project, tmp_path / "clone")
    in_ci(clone, INPUTS_INSIDE + CHECK)
    edit(clone / "models/bytes.dvc", "md5: ", "md5: 0")
    commit(clone)
    assert "dvc.lock did not" in in_ci(clone, INPUTS_INSIDE + CHECK, 1, "origin/more").stderr


def test_the_comment_needs_only_the_stores_and_an_absent_revision_names_dvc_pull(reviewed, tmp_path):
    clone = cloned(reviewed[0], tmp_path / "clone")
    assert "`dvc pull --all-commits`" in cli("diff", "origin/base", "HEAD", cwd=clone, status=2).stderr
    in_ci(clone, COMMENT)
    assert "- Records: 26 added, 0 removed, 0 changed, 0 moved" in (clone / "comment.md").read_text()
    assert not (clone / "data/web").exists()
    assert "`dvc pull`" in cli("diff", "HEAD", cwd=clone, status=2).stderr

    other = cloned(reviewed[0], tmp_path / "other")
    dvc(other, "pull", "--all-commits")
    assert counts(json.loads(cli("diff", "HEAD~1", "--json", cwd=other / "stages").stdout)) == (26, 0, 0, 0)


def test_the_workspace_has_the_settings_that_made_it(reviewed, tmp_path, monkeypatch, capsys):
    project = shutil.copytree(reviewed[0], tmp_path / "project", ignore=shutil.ignore_patterns(".work"))
    monkeypatch.chdir(project)
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site"))
    edit(project / "params.yaml", "seed: 42", "seed: 1")
    found = diff("more")
    assert (found["settings"], counts(found)) == ({}, (0, 0, 0, 0))
    assert "params.yaml changed seed after the result was made" in capsys.readouterr().err
    assert counts(diff("base", reviewed[0])) == (26, 0, 0, 0)

    command("git", "checkout", "--quiet", "--force", "base", cwd=project)
    assert counts(diff("base")) == (26, 0, 0, 0) and "run `dvc checkout`" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        diff("bass")
    assert "bass: no such folder, Git revision or DVC experiment" in capsys.readouterr().err
