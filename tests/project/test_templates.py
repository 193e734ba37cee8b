import re
from pathlib import Path

import grimp
import msgspec
import pytest
import yaml

from tests.runs import ROOT
from tokloom.core.config import read_config
from tokloom.core.settings import PRESETS, SHAPING, Settings
from tokloom.pipeline.settings import build_settings
from tokloom.project.init import DVCIGNORE, gitignore_lines
from tokloom.project.templates import params_yaml, project_files
from tokloom.runner.fingerprints import PLUMBING

STAGES = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"]


def test_this_repositorys_pipeline_is_the_template():
    for name, text in project_files(build_settings(), ROOT, pinned=False).items():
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
        graph = grimp.build_graph("tokloom", "stages", cache_dir=None)
    for package, modules in PLUMBING.items():
        for module in modules:
            graph.remove_module(f"tokloom.{package}.{module}")
    for module in graph.find_modules_directly_imported_by("tokloom"):
        graph.remove_import(importer="tokloom", imported=module)
    return graph


@pytest.mark.parametrize("stage", STAGES)
def test_a_stages_deps_are_the_code_that_it_imports_without_the_plumbing(imports, stage):
    modules = {"tokloom.store.store", "tokloom.core.wording"}
    for start in (f"stages.{stage}", "tokloom.store.store"):
        modules |= imports.find_upstream_modules(start)
    files = {Path(*module.split(".")).with_suffix(".py") for module in modules}
    files = {file for file in files if (ROOT / file).is_file()}
    deps = {Path(dep) for dep in STAGES[stage]["deps"] if re.fullmatch(r"tokloom/.*(?<!__init__)\.py", dep)}
    assert deps - {Path("tokloom/core/settings.py")} == files


def test_package_data_is_a_dependency_of_its_stage():
    data = [path for path in (ROOT / "tokloom").glob("*/*") if path.suffix in (".html", ".css", ".js")]
    assert data and {path.relative_to(ROOT).as_posix() for path in data} <= set(STAGES["report"]["deps"])
    assert "tokloom/demo_texts" in STAGES["demo"]["deps"]


def test_each_stage_lists_the_parameters_that_it_was_released_with_and_the_newer_ones():
    shaping = "sample_size seed text_max_len image_max_len batch_size sample tokenise encode model"
    shaping += " objective filter"
    released = {
        "sample": "source sample_size seed sample objective filter",
        "tokenise": "text_max_len tokenise model",
        "encode": "image_max_len batch_size seed encode model",
        "vbpe": "seed vbpe",
        "pack": "batch_size seed sample.max_rejected sample.unsupported pack",
        "export": f"{shaping} save_tensors export",
        "report": f"source {shaping} save_tensors vbpe pack export",
    }
    assert " ".join(SHAPING) == shaping
    for stage, keys in released.items():
        assert sorted(STAGES[stage]["params"]) == sorted(keys.split())
