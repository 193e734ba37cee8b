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
from tokloom.runner.fingerprints import STAGE_PACKAGES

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
    graph = grimp.build_graph("tokloom", cache_dir=None)
    for module in graph.find_modules_directly_imported_by("tokloom"):
        graph.remove_import(importer="tokloom", imported=module)
    return graph


def test_no_imports_form_a_circle(imports):
    for module in imports.modules:
        for imported in imports.find_modules_directly_imported_by(module):
            assert not imports.chain_exists(imported, module), f"{module} and {imported}"


@pytest.mark.parametrize("stage", STAGE_PACKAGES)
def test_a_stages_digest_covers_every_package_that_it_imports(imports, stage):
    """The modules that `pipeline` shares check the settings and choose the job, and store nothing."""
    start = f"tokloom.pipeline.{stage}"
    direct = imports.find_modules_directly_imported_by(start)
    used = {module for module in direct if not module.startswith("tokloom.pipeline")}
    used |= {module for one in used for module in imports.find_upstream_modules(one)}
    packages = {module.split(".")[1] for module in used if module != "tokloom"}
    # `sample` takes only the roles from an objective. `encode` tokenises only probes, which its stamp covers.
    unused = {"sample": {"chat", "tokenizer"}, "encode": {"chat", "tokenizer", "objectives"}}.get(
        stage, set()
    )
    assert packages - unused <= {"core", "files", "store", "runner", *STAGE_PACKAGES[stage].split()}
    assert f"intermediate/validate/{stage}.json" in STAGES[stage]["deps"]


def test_dvc_yaml_is_short_and_lists_no_module():
    text = (ROOT / "dvc.yaml").read_text()
    assert len(text.splitlines()) < 200 and "tokloom/" not in text
    assert "tokloom" in STAGES["validate"]["deps"]


def test_each_stage_lists_the_parameters_that_it_was_released_with_and_the_newer_ones():
    shaping = "sample_size seed text_max_len image_max_len batch_size sample tokenise encode model"
    shaping += " objective filter"
    wording = "video.prompt audio.language audio.task audio.prompt"
    decoding = "video.fps video.max_frames video.max_pixels audio.max_seconds audio.codebooks"
    released = {
        "sample": "source sample_size seed sample objective filter video.sound",
        "tokenise": f"text_max_len tokenise pack.image_prompt model {wording}",
        "encode": f"image_max_len batch_size seed encode model {decoding}",
        "vbpe": "seed vbpe",
        "pack": "source batch_size seed sample.max_rejected sample.unsupported pack",
        "export": f"{shaping} save_tensors export",
        "report": f"source {shaping} save_tensors vbpe pack export video.sound {wording} {decoding}",
    }
    assert " ".join(SHAPING) == shaping
    for stage, keys in released.items():
        assert sorted(STAGES[stage]["params"]) == sorted(keys.split())
