"""The user's code in a DVC project, and the settings that are pleasant to edit."""

import json
import re
import shutil

import pytest
import yaml
from dvc.utils.hydra import apply_overrides

import tokloom
from tests.project.conftest import IDENTITY, commit
from tests.runs import ROOT, SMOLLM2, cli, command, tree, write_jsonl
from tests.stored.make import save_byte_tokenizer
from tokloom.core.config import read_config, takes_list
from tokloom.core.settings import ABOUT
from tokloom.pipeline.settings import build_settings
from tokloom.project.templates import params_yaml

STEP = """
import limits

def keep(record, least):
    banned = open("banned.txt").read().split()
    return least <= len(record["text"]) <= limits.MOST and record["text"] not in banned
"""


@pytest.mark.slow
def test_dvc_sees_what_a_step_read_and_a_clone_reproduces_it(tmp_path):
    project, env = tmp_path / "project", IDENTITY | {"PYTHONPATH": str(tmp_path / "library")}
    write_jsonl(project / "data/a.jsonl", [{"text": "x" * length} for length in range(1, 9)])
    save_byte_tokenizer(project / "models/bytes")
    changes = "tokenise.tokenizer=models/bytes", "tokenise.trust_remote_code=true"
    cli(
        "init",
        project,
        "--data",
        project / "data",
        *(f"-S{one}" for one in changes),
        "-Sfilter.steps=[steps.own:keep(least=2)]",
    )
    (project / "steps/own.py").write_text(STEP)
    (project / "banned.txt").write_text("xxx")
    (tmp_path / "library").mkdir()
    (limits := tmp_path / "library/limits.py").write_text("MOST = 7")

    def kept(*words, folder=project):
        command("dvc", *(words or ["repro"]), "sample", cwd=folder, env=env)
        return json.loads((folder / "intermediate/sample/manifest.json").read_text())["meta"]["records"][
            "kept"
        ]

    assert kept() == 5
    assert "up to date" in command("dvc", "status", "sample", cwd=project).stdout
    (project / "banned.txt").write_text("xxx xxxx")
    assert kept() == 4
    limits.write_text("MOST = 6")
    assert kept() == 3

    commit(project)
    command("git", "clone", project, clone := tmp_path / "clone")
    for name in ("data", "models"):  # as `dvc pull` would
        shutil.copytree(project / name, clone / name, dirs_exist_ok=True)
    assert kept(folder=clone) == 3 and tree(clone / "intermediate/sample") == tree(
        project / "intermediate/sample"
    )
    assert kept("exp", "run", "-S", 'filter.steps=["steps.own:keep(least=1)"]') == 4
    limits.rename(project / "steps/limits.py")
    (project / "steps/own.py").write_text(STEP.replace("import limits", "from steps import limits"))
    assert kept() == 4 and len(list((project / "stages/used").glob("*-broken"))) == 1


@pytest.mark.parametrize("key", list(filter(takes_list, ABOUT)))
def test_dvc_can_empty_a_list_that_an_experiment_has_filled(tmp_path, key):
    (path := tmp_path / "params.yaml").write_text(params_yaml(build_settings()))
    for value in ("[bin]", "[]"):
        apply_overrides(path, [f"{key}={value}"])
    values = yaml.safe_load(path.read_text())
    for name in key.split("."):
        values = values[name]
    assert values == []


def test_sources_are_written_short():
    sources = ["a.jsonl", {"path": "b.csv", "prompt": "Say: {x}", "keep": ["id"], "filter": {"min_chars": 9}}]
    text = params_yaml(build_settings(layers=[{"data": "data", "source": sources}]))
    assert yaml.safe_load(text)["source"] == sources and "\n- a.jsonl\n- path: b.csv\n" in text


def test_quoted_numbers_and_empty_keys_mean_what_they_say(tmp_path):
    written = (
        "seed: '7'\nsample_size: '20'\npack: {max_len: '512', mix: ['.5']}\nsample: {val_share: '1e-2'}\n"
    )
    (path := tmp_path / "a.yaml").write_text(
        written + "tokenise:\n  prefix:\n  eos_token: '7'\nexport:\n  formats:\n"
    )
    meant = {
        "seed": 7,
        "sample_size": 20,
        "pack": {"max_len": 512, "mix": [0.5]},
        "sample": {"val_share": 0.01},
    }
    assert build_settings(layers=[read_config(path)]) == build_settings(
        layers=[meant, {"tokenise": {"eos_token": "7"}, "export": {"formats": []}}]
    )


@pytest.mark.slow
def test_the_manuals_two_results_in_one_repository(tmp_path):
    write_jsonl(tmp_path / "data/chats/a.jsonl", [{"prompt": "A?", "completion": "B."}])
    write_jsonl(tmp_path / "data/pairs/a.jsonl", [{"prompt": "A?", "chosen": "B.", "rejected": "C."}])
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/dvc.md").read_text(), re.DOTALL)
    (typed,) = (block for block in blocks if "tokloom init sft" in block)
    command("bash", "-ec", typed.replace("Qwen/Qwen3-0.6B", SMOLLM2), cwd=tmp_path, env=IDENTITY)
    assert [
        list(tokloom.load(tmp_path / f"{name}/intermediate")[0].sequences) for name in ("sft", "dpo")
    ] == [[], ["chosen", "rejected"]]
