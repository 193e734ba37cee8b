"""A user's project from `tokloom init` to a colleague's clone, and from the first release to this one."""

import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

import tokloom
from tests import tiny_models
from tests.project.conftest import commit
from tests.project.test_dvc import WORKING, dvc, edit, ran
from tests.runs import ROOT, cli, command, tree, write_jsonl, write_photo
from tests.stored.make import save_byte_tokenizer
from tokloom.core.config import read_config
from tokloom.pipeline.settings import build_settings
from tokloom.runner.fingerprints import PIN, installed_pin

TRAIN = """\
import json, yaml, tokloom
epochs = yaml.safe_load(open("params.yaml"))["train"]["epochs"]
tokens = sum(len(example.input_ids) for example in tokloom.load("intermediate", "train"))
json.dump({"seen": epochs * tokens}, open("trained.json", "w"))
"""
TRAIN_STAGE = """\
  # Ours, not tokloom's.
  train:
    cmd: python train.py
    deps: [train.py, intermediate/pack, intermediate/tokenise]
    params: [train, device]
    metrics:
    - trained.json:
        cache: false
"""
TRAIN_PARAMS = "\n# The training run\ntrain:\n  epochs: 2   # enough\n  lr: 1e-4\ndevice: 'cpu'\n"


def stories(folder, word="Story"):
    return write_jsonl(folder / "stories.jsonl", [{"text": f"{word} {number:02}"} for number in range(40)])


def add_training(project):
    (project / "train.py").write_text(TRAIN)
    edit(project / "dvc.yaml", "plots:\n-", f"{TRAIN_STAGE}plots:\n-")
    with open(project / "params.yaml", "a") as file:
        file.write(TRAIN_PARAMS)


def in_git(project):
    return set(command("git", "ls-files", "data", "models", ".work", cwd=project).stdout.split())


def the_error(done):
    (message,) = re.findall("^error: .*", done.stderr, re.MULTILINE)
    return message


@pytest.mark.slow
def test_a_projects_whole_life(tmp_path):
    project, registry, clone = (tmp_path / name for name in ("project", "registry", "clone"))
    stories(registry / "books", "Book")
    command("git", "init", "--quiet", cwd=registry)
    commit(registry)
    stories(project / "data/web")
    save_byte_tokenizer(project / "models/bytes")
    keys = "-Stokenise.tokenizer=models/bytes", "-Ssample.val_share=0", "-Sruntime.workers=1"
    cli("init", "--preset", "corpus", "--data", "data", *keys, cwd=project)
    dvc(project, "add", "data/web", "models/bytes")
    dvc(project, "import", registry, "books", "--out", "data/books")
    edit(project / "params.yaml", "source: web/stories.jsonl", 'source: "*"')
    add_training(project)
    assert ran(dvc(project, "repro")) == WORKING | {"validate", "train"}
    assert json.loads((project / "trained.json").read_text()) == {"seen": 2 * 40 * (9 + 8)}
    dvc(project, "remote", "add", "--default", "storage", tmp_path / "storage")
    commit(project)
    tracked = {name for name in in_git(project) if not name.endswith(".gitignore")}
    assert tracked == {"data/web.dvc", "data/books.dvc", "models/bytes.dvc", "models/.gitkeep"}

    assert ran(dvc(project, "exp", "run", "--temp", "-S", "text_max_len=4")) >= {"tokenise", "train"}
    assert ran(dvc(project, "exp", "run", "-S", "train.epochs=3")) == {"validate", "train"}
    assert json.loads((project / "trained.json").read_text()) == {"seen": 3 * 40 * (9 + 8)}
    commit(project)
    dvc(project, "push")
    command("git", "clone", "--quiet", project, clone)
    dvc(clone, "pull")
    assert tree(clone / "data") == tree(project / "data")
    assert tree(clone / "intermediate") == tree(project / "intermediate")
    assert ran(dvc(clone, "repro")) == set()
    assert not command("git", "status", "--porcelain", cwd=clone).stdout
    cli("verify", "intermediate", "--against-source", cwd=clone)
    cli("clean", cwd=project)


@pytest.fixture
def first_release(tmp_path):
    """What that release's `tokloom init --preset corpus --data data/texts` wrote, with two values set."""
    with tarfile.open(ROOT / "tests/stored/project-v1.tar.xz") as tar:
        tar.extractall(project := tmp_path / "project", filter="data")
    command("git", "init", "--quiet", cwd=project)
    stories(project / "data/texts")
    save_byte_tokenizer(project / "models/bytes")
    add_training(project)
    return project


def test_a_project_of_the_first_release_runs_after_an_upgrade(first_release):
    project = first_release
    assert "tokloom init --upgrade" in the_error(dvc(project, "repro", status=255))
    commit(project)
    params, pipeline = ((project / name).read_text() for name in ("params.yaml", "dvc.yaml"))

    assert "sample.own_splits" in cli("init", "--upgrade", cwd=project).stdout
    lines = (project / "params.yaml").read_text().splitlines()
    lists = r"(?m)^( *)((?:source|mix|formats): \S+) +(# .*)$"  # whose comments move above them
    kept = re.sub(lists, r"\1\3\n\1\2", params).splitlines()
    assert [line for line in lines if line in kept] == kept
    assert lines[lines.index("tokenise:") - 6].startswith("  own_splits: keep ")
    upgraded = (project / "dvc.yaml").read_text()
    added = re.compile(
        r"    - (model|objective|filter|source|sample.unsupported|pack.image_\w+|steps|stages/used"
        r"|video.\w+|audio.\w+|intermediate/validate/\w+.json)\n"
    )
    assert added.sub("", upgraded) == added.sub("", pipeline)
    stages, wanted = (yaml.safe_load(text)["stages"] for text in (upgraded, (ROOT / "dvc.yaml").read_text()))
    for name in WORKING:
        for field in ("deps", "params"):
            assert set(stages[name][field]) - {PIN} == set(wanted[name][field])
    dvc(project, "add", "data/texts")
    assert ran(dvc(project, "repro")) >= WORKING
    assert len(tokloom.load(project / "intermediate", "all")) == 40
    commit(project)
    assert "data/texts.dvc" in in_git(project) and "data/texts/stories.jsonl" not in in_git(project)
    dvc(project, "exp", "run", "-S", "sample.own_splits=replace")

    before = tree(project), (project / ".gitignore").read_bytes()
    assert len(cli("init", "--upgrade", cwd=project).stdout.splitlines()) == 1
    assert (tree(project), (project / ".gitignore").read_bytes()) == before


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_upgrade_restores_what_is_missing_and_keeps_the_users_changes(first_release, newline):
    project = first_release
    edit(project / "dvc.yaml", "    - intermediate/sample/records\n", "    - mine.txt  # ours\n")
    edit(project / "dvc.yaml", "python -m stages.pack", "nice python -m stages.pack")
    edit(
        project / "dvc.yaml",
        "    outs:\n    - intermediate/vbpe\n",
        "    outs:\n    - intermediate/vbpe: {push: false}\n",
    )
    text = (project / "params.yaml").read_text()
    text = re.sub(r"seed: .*\n", "", re.sub(r"vbpe:\n(  .*\n)+", "vbpe: {num_merges: 0}\n", text))
    (project / "params.yaml").write_text(re.sub(r"runtime:.*\n(  .*\n)+", "", text), newline=newline)
    edit(project / "stages/pack.py", "if __name__", "# Ours.\nif __name__")
    (project / "stages/report.py").unlink()
    settings = build_settings(layers=[read_config(project / "params.yaml")])

    assert "kept your stages/pack.py" in cli("init", "--upgrade", project).stdout
    assert build_settings(layers=[read_config(project / "params.yaml")]) == settings
    raw = (project / "params.yaml").read_bytes()
    assert TRAIN_PARAMS.replace("\n", newline).encode() in raw
    values, pipeline = yaml.safe_load(raw), (project / "dvc.yaml").read_text()
    assert (values["seed"], values["vbpe"]["method"], values["runtime"]["workers"]) == (42, "spatial", "auto")
    assert TRAIN_STAGE in pipeline and "mine.txt  # ours" in pipeline
    stages = yaml.safe_load(pipeline)["stages"]
    assert {"mine.txt", "intermediate/sample/records"} <= set(stages["tokenise"]["deps"])
    assert stages["vbpe"]["outs"] == [{"intermediate/vbpe": {"push": False}}]
    assert stages["pack"]["cmd"].startswith("nice") and "# Ours." in (project / "stages/pack.py").read_text()
    assert (project / "stages/report.py").read_text() == (ROOT / "stages/report.py").read_text()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("text_max_length: 9", "text_max_len"),
        ("tokenize: {prefix: a}", "tokenise"),
        ("packing: {max_len: 9}", "pack"),
        ("max_len: 9", "pack.max_len"),
        ("val-share: 0.1", "sample.val_share"),
        ("models: [small, large]", "model"),
        ("network: {layers: 2}\ndataset: mine\nlr: 0.1\nevaluate: {max_len: 9}", None),
    ],
)
def test_a_misspelt_key_is_told_from_the_users_own(first_release, text, meant):
    (first_release / PIN).write_text(installed_pin())
    with open(first_release / "params.yaml", "a") as file:
        file.write(f"{text}\n")
    done = command(sys.executable, "-m", "stages.validate", cwd=first_release, status=2 if meant else 0)
    assert not meant or f"did you mean {meant}?" in the_error(done)


@pytest.mark.slow
def test_sample_reruns_for_a_filter_and_for_a_steps_code(first_release):
    project, params = first_release, first_release / "params.yaml"
    cli("init", "--upgrade", project)

    def kept():
        dvc(project, "repro", "sample")
        return json.loads((project / "intermediate/sample/manifest.json").read_text())["meta"]["records"][
            "kept"
        ]

    assert kept() == 40
    (step := project / "steps/clean.py").write_text("def keep(record):\n    return '1' in record['text']\n")
    edit(params, "steps: []", "steps: ['steps.clean:keep']")
    edit(params, "trust_remote_code: false", "trust_remote_code: true")
    assert kept() == 13
    edit(step, "'1'", "'7'")
    assert kept() == 4


@pytest.mark.slow
def test_the_pin_follows_the_code_and_not_only_its_version(tmp_path):
    shutil.copytree(
        ROOT / "tokloom", tmp_path / "other/tokloom", ignore=shutil.ignore_patterns("__pycache__")
    )
    other, project = {"PYTHONPATH": str(tmp_path / "other")}, tmp_path / "project"
    stories(project / "data")
    cli("init", "--preset", "corpus", "--data", "data", cwd=project)
    pin = (project / "tokloom.version").read_text()
    command(sys.executable, "-m", "stages.sample", cwd=project, env=other)
    edit(tmp_path / "other/tokloom/tokenizer/engines.py", "BATCH_SIZE = ", "BATCH_SIZE = 1 + ")
    refused = command(sys.executable, "-m", "stages.sample", cwd=project, env=other, status=2)
    assert "tokloom init --upgrade" in the_error(refused)
    cli("init", "--upgrade", cwd=project, env=other)
    assert (project / "tokloom.version").read_text() != pin
    command(sys.executable, "-m", "stages.sample", cwd=project, env=other)


@pytest.mark.slow
def test_a_wrong_model_or_a_missing_key_is_refused_while_the_result_is_still_there(tmp_path):
    # In a folder of a DVC repository that the user has already.
    command("git", "init", "--quiet", cwd=tmp_path)
    dvc(tmp_path, "init", "--quiet")
    project = tmp_path / "tokens"
    write_photo(project / "data/a.png", 0)
    write_jsonl(project / "data/captions.jsonl", [{"image": "a.png", "text": "Noise."}])
    save_byte_tokenizer(project / "models/bytes")
    shutil.copytree(tiny_models.vit(project / "models/vit"), project / "models/cut")
    (project / "models/cut/model.safetensors").write_bytes(b"cut short")
    keys = "-Stokenise.tokenizer=models/bytes", "-Sencode.encoder=features", "-Sencode.model=models/vit"
    cli("init", "--preset", "captions", "--data", "data", *keys, cwd=project)
    assert "frozen: none of" in dvc(project, "repro").stdout
    commit(tmp_path)
    assert not in_git(tmp_path)

    def result():
        return {
            name: digest for name, digest in tree(project / "intermediate").items() if "validate" not in name
        }

    before, params = result(), (project / "params.yaml").read_text()
    for old, new, words in (
        ("tokenizer: models/bytes", "tokenizer: models/vit", "tokenise.tokenizer"),
        ("eos_token: null", "eos_token: nothing", "tokenise.eos_token"),
        ("model: models/vit", "model: models/bytes", "encode.model"),
        ("model: models/vit", "model: models/cut", "cannot be loaded"),
        ("batch_size: 2", "", "batch_size is missing"),
    ):
        Path(project, "params.yaml").write_text(params.replace(old, new))
        assert words in the_error(dvc(project, "repro", status=255))
        assert result() == before and len(tokloom.load(project / "intermediate")) == 1


@pytest.mark.slow
def test_a_change_behind_a_linked_folder_reruns_sample(tmp_path):
    project, shelves = tmp_path / "project", [tmp_path / "first", tmp_path / "second"]
    stories(shelves[0], "Book"), stories(shelves[1], "Poem")
    save_byte_tokenizer(project / "models/bytes")
    (project / "data").mkdir()
    (project / "data/first").symlink_to(shelves[0])
    cli("init", "--data", "data", "-Ssource=.", "-Stokenise.tokenizer=models/bytes", cwd=project)
    dvc(project, "repro", "sample")
    stories(shelves[0], "Tale")
    assert "sample" in ran(dvc(project, "repro", "sample"))

    (project / "data/second").symlink_to(shelves[1])
    assert "data/second is a linked folder" in the_error(dvc(project, "repro", "-f", "sample", status=255))
    cli("init", "--upgrade", cwd=project)
    assert "kept 80 of 80" in dvc(project, "repro", "sample").stdout
