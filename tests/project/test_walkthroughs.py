"""The manual's walk-throughs run as written, on a tokloom that is installed outside the checkout."""

import math
import re
import sys

import pytest

from tests.project.conftest import IDENTITY
from tests.runs import ROOT, command

# Both installs hold the same files, which test_init.py checks.
ORIGINS = {
    "fine-tune-chat": "wheel",
    "fine-tune-vision": "git",
    "fine-tune-video": "wheel",
    "pretraining-corpus": "git",
    "compare-experiments": "wheel",
    "loss-spike": "git",
}


@pytest.mark.parametrize(("name", "origin"), ORIGINS.items())
@pytest.mark.slow
def test_it_runs_and_prints_what_it_shows(tmp_path, install, name, origin):
    page = (ROOT / f"docs/{name}.md").read_text()
    extras = ",".join(re.findall(r"`(\w+)`", re.search(r"tokloom with the (.*?) extras?,", page)[1]))
    env, _ = install(tmp_path / "env", origin, extras)
    (folder := tmp_path / "empty").mkdir()
    programs, printed = {"sh": ("bash", "-ec"), "python": (tmp_path / "env/bin/python", "-c")}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language in programs:
            printed = command(*programs[language], block, cwd=folder, env=env | IDENTITY).stdout
            assert all(0 < float(loss) < math.inf for loss in re.findall(r"^loss ([\w.]+)", printed, re.M))
            assert ("loss " in printed) >= (".backward()" in block)
        elif language == "text":
            assert [line for line in block.splitlines() if line not in printed] == [], printed


@pytest.mark.slow
def test_the_notebooks_cells_run_in_one_session(tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/notebook-recipe.md").read_text(), re.DOTALL)
    cells = "\n".join(block for language, block in blocks if language == "python")
    printed = command(sys.executable, "-c", cells, cwd=tmp_path).stdout
    shown = [line for language, block in blocks if language == "text" for line in block.splitlines()]
    assert [line for line in shown if line not in printed] == [], printed
    assert [0 < float(loss) < 20 for loss in re.findall(r"^loss ([\w.]+)", printed, re.M)] == [True] * 3
