import os
import shutil
import sys

import pytest

from tests.project.environments import lend, pins
from tests.runs import ROOT, command

IDENTITY = {
    f"GIT_{who}_{what}": "test@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")
}


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """This checkout's pipeline, as it is now, committed in a repository of its own that has never run."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("tokloom", "stages", "models", "steps"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    names = ("pyproject.toml", "README.md", "LICENSE", "params.yaml", "dvc.yaml", ".gitignore", ".dvcignore")
    (folder / "constraints.txt").write_text(pins())
    (folder / ".dvc").mkdir()
    for name in (*names, "Makefile", ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(ROOT / name, folder / name)
    command("git", "init", "--quiet", cwd=folder)
    commit(folder)
    return folder


@pytest.fixture(scope="session")
def install(repository, tmp_path_factory):
    """Installs tokloom into a new environment. Gives the variables that activate that, and the origin."""
    pip, built = (sys.executable, "-m", "pip", "--quiet"), tmp_path_factory.mktemp("wheel")

    def install(folder, kind, extras):
        origin = f"git+file://localhost{repository}"
        if kind == "wheel":
            if not any(built.iterdir()):
                command(*pip, "wheel", "--no-deps", "--wheel-dir", built, repository)
            origin = next(built.iterdir()).as_uri()
        scripts = lend(folder, f"tokloom[{extras}]") / "bin"
        options = "--no-compile", "--constraint", repository / "constraints.txt"
        command(*pip, "--python", scripts / "python", "install", *options, f"tokloom[{extras}] @ {origin}")
        return {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}, origin

    return install


def commit(folder):
    for key, value in (("user.name", "Test"), ("user.email", "test@example.com")):
        command("git", "config", key, value, cwd=folder)
    command("git", "add", "--all", cwd=folder)
    command("git", "commit", "--quiet", "--message", "Keep", cwd=folder)
