"""The promises of the pipeline, in real DVC repositories."""

import json
import re
import shutil

import numpy as np
import pytest

import tokloom
from tests.project.conftest import commit
from tests.runs import command, real_data, tree

WORKING = {"sample", "tokenise", "encode", "vbpe", "pack", "export", "report"}


def dvc(folder, *words, **options):
    return command(
        "dvc", *words, cwd=folder, env={"DVC_SITE_CACHE_DIR": str(folder.parent / "site")}, **options
    )


def ran(done):
    return set(re.findall(r"Running stage '(\w+)'", done.stdout))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def shapes(folder):
    tensors = folder / "intermediate/export/tensors"
    return [
        np.load(tensors / f"{name}.npy", mmap_mode="r").shape for name in ("text_input_ids", "img_tokens")
    ]


def clone(repository, folder, workers):
    command("git", "clone", "--quiet", repository, folder)
    edit(folder / "params.yaml", "workers: auto", f"workers: {workers}")
    return folder


@pytest.fixture(scope="session")
def built(repository, tmp_path_factory):
    folder = clone(repository, tmp_path_factory.mktemp("built") / "project", 1)
    assert ran(dvc(folder, "repro")) == WORKING | {"demo", "validate"}
    commit(folder)
    return folder


@pytest.fixture
def project(built, tmp_path):
    return shutil.copytree(built, tmp_path / "project")


def test_the_demo_builds_once_and_leaves_git_clean(built):
    assert shapes(built) == [(50, 128), (50, 256, 1176)]
    assert ran(dvc(built, "repro")) == set()
    assert not command("git", "status", "--porcelain", cwd=built).stdout


@pytest.mark.slow
def test_another_folder_and_worker_count_give_the_same_lock_and_runtime_reruns_nothing(
    repository, built, tmp_path
):
    folder = clone(repository, tmp_path / "elsewhere", 2)
    dvc(folder, "repro")
    edit(folder / "params.yaml", "workers: 2", "workers: 1")
    assert ran(dvc(folder, "repro")) == {"validate"}
    assert (folder / "dvc.lock").read_text() == (built / "dvc.lock").read_text()


def test_a_text_limit_reruns_tokenise_but_neither_sample_nor_encode(project):
    wanted = {"validate", "tokenise", "pack", "export", "report"}
    assert ran(dvc(project, "exp", "run", "-S", "text_max_len=64")) == wanted
    assert shapes(project) == [(50, 64), (50, 256, 1176)]
    assert (
        json.loads(dvc(project, "params", "diff", "--json").stdout)["params.yaml"]["text_max_len"]["new"]
        == 64
    )
    metrics = json.loads(dvc(project, "metrics", "diff", "--json").stdout)["intermediate/metrics.json"]
    assert metrics["text.truncated"]["diff"] > 0 > metrics["text.tokens"]["diff"]
    assert "HEAD" in dvc(project, "plots", "diff", "--json").stdout
    assert ran(dvc(project, "exp", "run", "--temp", "-S", "text_max_len=32")) == wanted


@pytest.mark.slow
def test_an_edited_caption_encodes_no_image(project):
    shutil.copytree(project / "data/demo", project / "data/mine")
    edit(project / "params.yaml", "data: data/demo", "data: data/mine")
    captions = project / "data/mine/captions.jsonl"
    lines = captions.read_text().splitlines()
    line = tokloom.load(project / "intermediate")[0].origin.line - 1
    lines[line] = json.dumps(json.loads(lines[line]) | {"text": "Reworded."})
    captions.write_text("\n".join(lines) + "\n")
    assert ran(dvc(project, "repro")) == WORKING - {"encode", "vbpe"} | {"validate"}
    examples = tokloom.load(project / "intermediate")
    assert examples.decode(examples[0].text_ids) == "Reworded."


@pytest.mark.parametrize(
    ("old", "new", "words", "intact"),
    [
        ("text_max_len: 128", "text_max_len: -1", "text_max_len: expected", True),
        ("seed: 42", "sede: 42", "did you mean seed?", True),
        ("tokenizer: HuggingFaceTB/SmolVLM-256M-Instruct", "tokenizer: stages", "DVC could not track", True),
        ("tokenizer: HuggingFaceTB/SmolVLM-256M-Instruct", "tokenizer: no such/name", "cannot load", True),
        ("source: captions.jsonl", "source: missing.jsonl", "missing.jsonl", False),
    ],
)
def test_a_mistake_ends_in_one_message_and_loses_nothing(project, old, new, words, intact):
    before = tree(project / "intermediate")
    edit(project / "params.yaml", old, new)
    (message,) = re.findall("^error: .*", dvc(project, "repro", status=255).stderr, re.MULTILINE)
    assert words in message
    if not intact:
        dvc(project, "checkout")
    after = tree(project / "intermediate")
    assert all(after[name] == digest for name, digest in before.items() if not name.startswith("validate"))


@pytest.mark.slow
def test_real_photos_run_as_an_experiment(project, data):
    dvc(project, "exp", "run", "-S", f"data={data / 'flickr8k'}", "-S", "source=captions.txt")
    assert shapes(project) == [(50, 128), (50, 256, 1176)]
    assert tokloom.load(project / "intermediate")[0].origin.file == "captions.txt"


LOADING = """
import tokloom
batch = next(iter(tokloom.loader("intermediate")))
print(len(tokloom.load("intermediate")), batch["pixel_values"].shape[-1])
"""


@pytest.mark.slow
def test_a_pulled_result_loads_without_the_hub_and_without_the_data(project, tmp_path):
    dvc(project, "remote", "add", "--default", "storage", tmp_path / "storage")
    dvc(project, "push")
    commit(project)
    command("git", "clone", "--quiet", project, fresh := tmp_path / "fresh")
    dvc(fresh, "pull")
    shutil.rmtree(fresh / "data")
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "none"),
        "TOKLOOM_CACHE": str(tmp_path / "none"),
    }
    assert command("python", "-c", LOADING, cwd=fresh, env=offline).stdout.split() == ["50", "1176"]


@pytest.mark.slow
def test_fewer_merges_rerun_neither_encode_nor_tokenise(tmp_path):
    folder, data = tmp_path / "project", real_data()
    flags, merges = (["--data", data / "flickr8k/llava_sft.json"], 8192) if data else ([], 512)
    command("tokloom", "init", folder, "--preset", "vbpe", *flags)
    dvc(folder, "repro")
    commit(folder)
    assert json.loads((folder / "intermediate/vbpe/manifest.json").read_text())["meta"]["merges"] == merges
    assert ran(dvc(folder, "exp", "run", "-S", f"vbpe.num_merges={merges // 8}")) == {
        "validate",
        "vbpe",
        "pack",
        "export",
        "report",
    }
    assert tokloom.load(folder / "intermediate").vocabulary.merges == merges // 8
