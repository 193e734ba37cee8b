import os
import subprocess
import sys

import numpy as np
import pytest
import yaml

import tokloom
from tests.project.environments import lend
from tests.runs import ROOT, cli, command, tree, write_jsonl
from tokloom.runner.fingerprints import installed_pin


@pytest.fixture
def texts(tmp_path):
    return write_jsonl(
        tmp_path / "texts/stories.jsonl", [{"text": f"Story {number}."} for number in range(20)]
    ).parent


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


def test_the_wheel_and_a_git_url_install_into_an_empty_environment_and_run_without_torch(
    tmp_path, repository
):
    pip = sys.executable, "-m", "pip", "--quiet"
    command(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    (wheel,) = tmp_path.glob("tokloom-*.whl")
    scripts = lend(tmp_path / "env", "tokloom[demo]") / "bin"
    install = (
        *pip,
        "--python",
        scripts / "python",
        "install",
        "--no-compile",
        "--constraint",
        ROOT / "constraints.txt",
    )
    env = {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}

    for name, origin in (("wheel", wheel.as_uri()), ("git", f"git+file://localhost{repository}")):
        if name == "git":
            command(*pip, "--python", scripts / "python", "uninstall", "--yes", "tokloom")
        command(*install, f"tokloom[demo] @ {origin}")
        (folder := tmp_path / name).mkdir()
        assert command("tokloom", "--version", env=env).stdout == f"tokloom {tokloom.__version__}\n"
        command("tokloom", "init", cwd=folder, env=env)
        command("dvc", "repro", cwd=folder, env=env)
        assert np.load(folder / "intermediate/export/tensors/img_tokens.npy").shape == (50, 256, 1176)

        refusal = command("tokloom", "run", "--preset", "vbpe", cwd=folder, env=env, status=2).stderr
        assert f'pip install "tokloom[vbpe] @ {origin}' in refusal
        loading = [scripts / "python", "-c", "import tokloom; tokloom.loader('intermediate')"]
        assert (
            f"tokloom[torch] @ {origin}"
            in subprocess.run(loading, cwd=folder, capture_output=True, text=True).stderr
        )
    assert list(tmp_path.glob("env/lib/*/site-packages/tokloom/py.typed"))

    # Without torch, only the pixels can be compared with the processor's. That verdict is kept too.
    env["TOKLOOM_CACHE"] = str(tmp_path / "cache")
    chat = command("tokloom", "run", "--preset", "chat", "--out", "chat", cwd=folder, env=env)
    said = chat.stdout + chat.stderr
    assert said.count("comparing with the official processor") == 1
    assert "only the pixels were compared" in said and "No module named 'torch'" in said
