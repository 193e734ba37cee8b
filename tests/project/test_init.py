import subprocess

import numpy as np
import pytest
import yaml

import tokloom
from tests.runs import cli, command, tree, write_jsonl
from tokloom.runner.fingerprints import installed_pin


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(
        tmp_path / "texts/stories.jsonl", [{"text": f"Story {number}."} for number in range(20)]
    ).parent


@pytest.mark.slow
def test_a_project_inside_a_repository_runs_and_overwrites_nothing(tmp_path, texts):
    command("git", "init", "--quiet", cwd=tmp_path)
    folder = tmp_path / "tokens"
    folder.mkdir()
    (folder / ".gitignore").write_text("mine")
    assert "dvc repro" in cli("init", folder, "--preset", "corpus", "--data", texts).stdout
    assert not (folder / ".git").exists()
    assert (folder / ".gitignore").read_text().startswith("mine\n")
    assert yaml.safe_load((folder / "params.yaml").read_text())["source"] == "stories.jsonl"
    assert "analytics = false" in (folder / ".dvc/config").read_text()
    command("dvc", "repro", cwd=folder)
    assert len(tokloom.load(folder / "intermediate")) == 20

    before = tree(folder)
    cli("init", folder, "--preset", "chat")
    assert tree(folder) == before

    (folder / "tokloom.version").write_text("0.0.1\n")
    assert "tokloom init --upgrade" in command("dvc", "repro", cwd=folder, status=255).stderr
    cli("init", "--upgrade", cwd=folder)
    assert (folder / "tokloom.version").read_text() == f"{installed_pin()}\n"
    stages = yaml.safe_load((folder / "dvc.yaml").read_text())["stages"]
    assert all("tokloom.version" in stage["deps"] for stage in stages.values())


def test_another_pipelines_folder_is_refused_untouched(tmp_path):
    (tmp_path / "params.yaml").write_text("lr: 0.1\n")
    assert "overwrites nothing" in cli("init", tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["params.yaml"]


def test_a_project_inside_its_own_data_is_refused(texts):
    assert "folder of its own" in cli("init", "project", "--data", ".", cwd=texts, status=2).stderr


@pytest.mark.parametrize("kind", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_from_a_wheel_or_a_git_url_is_whole_and_runs_without_torch(tmp_path, install, kind):
    env, origin = install(tmp_path / "env", kind, "demo")
    (folder := tmp_path / "project").mkdir()
    assert command("tokloom", "--version", env=env).stdout == f"tokloom {tokloom.__version__}\n"
    command("tokloom", "init", cwd=folder, env=env)
    assert (folder / "tokloom.version").read_text() == f"{installed_pin()}\n"  # a digest of every file
    command("dvc", "repro", cwd=folder, env=env)
    assert np.load(folder / "intermediate/export/tensors/img_tokens.npy").shape == (50, 256, 1176)

    refusal = command("tokloom", "run", "--preset", "vbpe", cwd=folder, env=env, status=2).stderr
    assert f'pip install "tokloom[vbpe] @ {origin}' in refusal
    loading = [tmp_path / "env/bin/python", "-c", "import tokloom; tokloom.loader('intermediate')"]
    refused = subprocess.run(loading, cwd=folder, capture_output=True, text=True)
    assert f"tokloom[torch] @ {origin}" in refused.stderr
    assert list(tmp_path.glob("env/lib/*/site-packages/tokloom/py.typed"))
    if kind == "git":
        return

    # Without torch, only the pixels can be compared with the processor's. That verdict is kept too.
    env["TOKLOOM_CACHE"] = str(tmp_path / "cache")
    chat = command("tokloom", "run", "--preset", "chat", "--out", "chat", cwd=folder, env=env)
    said = chat.stdout + chat.stderr
    assert said.count("comparing with the official processor") == 1
    assert "only the pixels were compared" in said and "No module named 'torch'" in said
