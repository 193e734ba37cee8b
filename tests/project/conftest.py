import shutil

import pytest

from tests.runs import ROOT, command


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """This checkout's pipeline, as it is now, committed in a repository of its own that has never run."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("tokloom", "stages", "models"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    names = ("pyproject.toml", "README.md", "LICENSE", "params.yaml", "dvc.yaml", ".gitignore", ".dvcignore")
    names += "Makefile", "constraints.txt"
    (folder / ".dvc").mkdir()
    for name in (*names, ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(ROOT / name, folder / name)
    command("git", "init", "--quiet", cwd=folder)
    commit(folder)
    return folder


def commit(folder):
    for key, value in (("user.name", "Test"), ("user.email", "test@example.com")):
        command("git", "config", key, value, cwd=folder)
    command("git", "add", "--all", cwd=folder)
    command("git", "commit", "--quiet", "--message", "Keep", cwd=folder)
