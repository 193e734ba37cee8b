import argparse
import re
import sys

import msgspec
import pytest

from tests.project.conftest import IDENTITY
from tests.project.environments import lend
from tests.runs import ROOT, command
from tokloom.cli.main import build_parser
from tokloom.core.settings import Fields, Settings, SourceSettings

README = (ROOT / "README.md").read_text()
PAGES = {path.name: path.read_text() for path in ROOT.glob("docs/*.md")}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


@pytest.mark.slow
def test_the_readmes_commands_run_in_their_order_in_a_fresh_clone(tmp_path, repository):
    """All but `make test`, which would run this test again. This environment stands in for it."""
    command("git", "clone", "--quiet", repository, clone := tmp_path / "clone")
    lend(clone / ".venv", "tokloom[demo,vbpe]", "pip")
    setting_up, jobs = blocks("sh")
    assert "make test" in setting_up
    env = {"MAKEFLAGS": "", "PIP_NO_COMPILE": "0", "DVC_SITE_CACHE_DIR": str(tmp_path / "site")}
    command("bash", "-ec", setting_up.replace("make test", "make --dry-run test") + jobs, cwd=clone, env=env)
    installed = {path.name for path in clone.glob(".venv/lib/*/site-packages/*")}
    assert "dvc" in installed and not installed & {
        "torch",
        "pytest",
        "moto",
        "playwright",
        "datasets",
        "dask",
    }
    assert "[dev]" in command("make", "--dry-run", "test", cwd=clone).stdout
    assert len(list(clone.glob("intermediate/*/report.html"))) == 4
    assert (clone / "intermediate/corpus/export/bin/train.bin").stat().st_size
    _, loading = blocks("python")
    assert "torch.Size([1, 8192])" in command(sys.executable, "-c", loading, cwd=clone).stdout
    assert "up to date" in command(clone / ".venv/bin/dvc", "status", cwd=clone, env=env).stdout


@pytest.mark.slow
def test_the_readmes_commands_for_your_own_data_run(tmp_path, data):
    for name, folder in {"flickr8k": "flickr8k", "coco": "coco", "corpus": "text/tatoeba"}.items():
        (tmp_path / name).symlink_to(data / folder)
    (tmp_path / "llava").mkdir()
    (tmp_path / "llava/train.json").symlink_to(data / "llava/single_image.json")
    (tmp_path / "llava/images").symlink_to(data / "llava/images")
    (typed,) = blocks("console")
    lines = [line.removeprefix("$ ") for line in typed.splitlines() if not line.startswith("$ pip")]
    said = command("bash", "-ec", "\n".join(lines), cwd=tmp_path, env=IDENTITY).stdout
    assert "1,615 records" in said
    assert "text.truncated" in said


@pytest.mark.slow
def test_the_readmes_call_runs(tmp_path):
    assert (
        "⟦Le bateau est en retard." in command(sys.executable, "-c", blocks("python")[0], cwd=tmp_path).stdout
    )


def test_every_parameter_is_documented():
    values = msgspec.to_builtins(Settings())
    keys = [f"{name}.{key}" for name, own in values.items() if isinstance(own, dict) for key in own]
    keys += [name for name, own in values.items() if not isinstance(own, dict)]
    assert [key for key in keys if f"`{key}`" not in PAGES["parameters.md"]] == []
    options = [*SourceSettings.__struct_fields__, *Fields.__struct_fields__]
    assert [key for key in options if not re.search(rf"`(fields\.)?{key}\b", PAGES["sources.md"])] == []


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (flag for inner in action.choices.values() for flag in flags(inner))
        yield from (flag for flag in action.option_strings if flag != "-h")


def test_every_flag_is_documented():
    manual = "".join(
        PAGES[name] for name in ("commands.md", "visual-bpe.md", "report.md", "diff.md", "looking.md")
    ).replace("_", "-")
    wanted = {flag.replace("_", "-") for flag in flags(build_parser())}
    assert sorted(flag for flag in wanted if not re.search(rf"{flag}(?![\w-])", manual)) == []


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}" for name in sorted(PAGES))])
def test_every_link_leads_somewhere(page):
    assert page == "README.md" or f"({page})" in README
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
