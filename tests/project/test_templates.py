from pathlib import Path

import grimp
import msgspec
import pytest
import yaml

from tests.runs import ROOT
from tokloom.core.config import build_settings, read_config
from tokloom.core.settings import PRESETS, Settings
from tokloom.project.ignores import DVCIGNORE, gitignore_lines
from tokloom.project.templates import params_yaml, project_files

STAGES = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]


def test_this_repositorys_pipeline_is_the_template():
    for name, text in project_files(Settings(), pinned=False).items():
        assert name == "params.yaml" or (ROOT / name).read_text() == text, f"{name}: run `make templates`"
    assert set(gitignore_lines("data/demo")) <= set((ROOT / ".gitignore").read_text().splitlines())
    assert set(DVCIGNORE) <= set((ROOT / ".dvcignore").read_text().splitlines())


def keys(values):
    return {name: keys(value) if isinstance(value, dict) else None for name, value in values.items()}


def test_params_yaml_lists_every_key():
    assert keys(yaml.safe_load((ROOT / "params.yaml").read_text())) == keys(msgspec.to_builtins(Settings()))


@pytest.mark.parametrize("preset", PRESETS)
def test_written_parameters_read_back_the_same(tmp_path, preset):
    given = {
        "data": "my data/é #1",
        "source": [{"path": "no", "images": False}],
        "tokenise": {"prefix": "Query: "},
    }
    settings = build_settings(preset, [given, {"sample": {"test_share": 1e-6}}])
    (tmp_path / "params.yaml").write_text(params_yaml(settings))
    assert build_settings(layers=[read_config(tmp_path / "params.yaml")]) == settings


@pytest.fixture(scope="module")
def imports():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        return grimp.build_graph("tokloom", "stages", cache_dir=None)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stages_deps_are_the_code_that_it_imports(imports, stage):
    modules = imports.find_upstream_modules(f"stages.{stage}")
    files = {Path(*module.split(".")).with_suffix(".py") for module in modules}
    files = {file for file in files if (ROOT / file).is_file()}
    deps = {Path(dep) for dep in STAGES[stage]["deps"] if dep.startswith("tokloom/")}
    assert all(any(file.is_relative_to(dep) for dep in deps) for file in files)
    unused = {dep for dep in deps if not any(file.is_relative_to(dep) for file in files)}
    assert unused <= {Path("tokloom/__init__.py"), Path("tokloom/demo_texts")}
