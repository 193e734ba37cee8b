"""Data sets of the hub, through the real client and a server on loopback."""

import io
import json
import zipfile

import pyarrow as pa
import pytest
import yaml
from huggingface_hub import constants
from pyarrow import parquet

import tokloom
from tests.project.conftest import commit
from tests.runs import cli, command, write_photo
from tests.sources.hub_server import TOKEN, serving
from tests.stored.make import save_byte_tokenizer
from tokloom import UserError

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/train-*}
  - {split: validation, path: [en/held-*]}
- config_name: no
  data_dir: no
---
# Tides
"""


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def table(*texts):
    parquet.write_table(pa.table({"text": texts}), written := io.BytesIO())
    return written.getvalue()


TIDES = {
    "README.md": CARD,
    ".gitattributes": "*.parquet filter=lfs",
    "en/train-00000.parquet": table("high", "low"),
    "en/train-00001.parquet": table("neap"),
    "en/held-00000.parquet": table("spring"),
    "en/unlisted.parquet": table("never"),
    "no/train.jsonl": lines("flo"),
    "no/test.jsonl": lines("fjære"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_byte_tokenizer(tmp_path / "bytes")
    with serving() as hub:
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {"ENDPOINT": hub.url, "HUB_CACHE": tmp_path / "cache", "HUB_OFFLINE": 0}.items():
            monkeypatch.setenv(f"HF_{name}", str(value))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        hub.commit = hub.push("sea/tides", TIDES)
        yield hub


def run(data, **keys):
    tokloom.run(data, out="out", tokenise={"tokenizer": "bytes"}, runtime={"workers": 1}, **keys)
    return tokloom.load("out", "all")


def texts(examples):
    return {bytes(one.text_ids.tolist()).decode(): one.split for one in examples}


def test_the_card_decides_the_files_and_only_those_are_fetched(hub, tmp_path):
    made = run("sea/tides", config="en")
    assert texts(made) == {"spring": "val", "high": "train", "low": "train", "neap": "train"}
    assert sorted(hub.fetched) == ["README.md", *sorted(name for name in TIDES if "-0000" in name)]
    assert made[0].origin[:2] == ("sea/tides/en", "en/held-00000.parquet")
    assert f"hf://datasets/sea/tides@{hub.commit}" in (tmp_path / "out/config.json").read_text()
    ids = [one.input_ids.tolist() for one in made]
    (tmp_path / "files").mkdir()
    for name, file in {"dev": "held-00000", "train-0": "train-00000", "train-1": "train-00001"}.items():
        (tmp_path / f"files/{name}.parquet").write_bytes(TIDES[f"en/{file}.parquet"])
    assert [one.input_ids.tolist() for one in run("files")] == ids


@pytest.mark.parametrize(
    ("data", "keys", "wanted"),
    [
        ("sea/tides", {"config": "no"}, {"fjære": "test", "flo": "train"}),
        ("sea/tides", {"config": "en", "split": "train"}, dict.fromkeys(["high", "low", "neap"], "train")),
        ("hf://datasets/sea/tides/no/*.jsonl", {}, {"fjære": "test", "flo": "train"}),
        ("hf://datasets/sea/tides@main/en", {"split": ["train", "val"]}, None),
        ("sea/tides@old", {}, {"ebb": "train"}),
        ("sea/renamed", {"config": "no", "split": "train"}, {"flo": "train"}),
        ("sea/sharded", {}, {"a": "train", "b": "test"}),
        ("sea/script@refs/convert/parquet", {"config": "x"}, {"c": "train", "d": "val"}),
        ("sea/zipped", {}, {"e": "train", "f": "test"}),
    ],
)
def test_configurations_splits_paths_and_revisions(hub, data, keys, wanted):
    hub.push("sea/tides", {"all.jsonl": lines("ebb"), "notes.md": "Read me."}, "old")
    hub.moved["sea/renamed"] = "sea/tides"
    shards = {"data/train_sft-00000-of-00001.parquet": table("a"), "raw/train.jsonl": lines("never")}
    hub.push("sea/sharded", shards | {"data/test_sft-00000-of-00001.parquet": table("b")})
    converted = {"x/train/0000.parquet": table("c"), "x/validation/0000.parquet": table("d")}
    hub.push("sea/script", converted | {"y/train/0000.parquet": table("never")}, "refs/convert/parquet")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("train.jsonl", lines("e"))
        file.writestr("test.jsonl", lines("f"))
    hub.push("sea/zipped", {"all.zip": archive.getvalue()})
    wanted = wanted or dict.fromkeys(["high", "low", "neap", "never"], "train") | {"spring": "val"}
    assert texts(run(data, **keys)) == wanted


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        ("sea/tides", {}, "has the configurations en, no; set source.config"),
        ("sea/tides", {"config": "eng"}, "has no configuration eng; did you mean en"),
        ("sea/tides", {"config": "en", "split": "test"}, "has no split test; choose from train, validation"),
        ("sea/tides", {"config": "en", "split": "train[:5]"}, "set sample_size"),
        ("sea/tides@v9", {}, "has no revision v9"),
        ("sea/absent", {}, "no such data set on the hub"),
        ("sea/gated", {}, "gated; accept its terms"),
        ("sea/broken", {}, "the hub cannot be reached"),
        ("sea/script", {}, "loading script, which tokloom does not run.*@refs/convert/parquet"),
        ("sea/extra", {}, "its split unsupervised is not train, validation or test"),
        ("hf://datasets/sea/tides/fr", {}, "has no data file at fr"),
        ("hf://datasets/tides", {}, "write hf://datasets/OWNER/NAME"),
    ],
)
def test_each_refusal_has_its_own_message(hub, tmp_path, data, keys, message):
    hub.push("sea/gated", {"train.jsonl": lines("a")})
    hub.push("sea/script", {"script.py": "open('ran', 'w')", "raw.jsonl": lines("a")})
    hub.push(
        "sea/extra", {f"data/{name}-00000-of-00001.jsonl": lines(name) for name in ("train", "unsupervised")}
    )
    hub.gated.add("sea/gated")
    hub.broken.add("sea/broken")
    with pytest.raises(UserError, match=message):
        run(data, **keys)
    assert not (tmp_path / "ran").exists() and "script.py" not in hub.fetched


def test_a_token_opens_a_gated_one(hub, monkeypatch):
    hub.gated.add("sea/tides")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert len(run("sea/tides", config="no")) == 2


def test_a_new_commit_is_read_and_the_cache_serves_offline(hub, monkeypatch):
    run("sea/tides", config="no")
    hub.push("sea/tides", TIDES | {"no/train.jsonl": lines("storflo")})
    assert "storflo" in texts(run("sea/tides", config="no"))
    hub.requests.clear()
    assert "flo" in texts(run(f"sea/tides@{hub.commit}", config="no"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "storflo" in texts(run("sea/tides", config="no")) and not hub.requests
    with pytest.raises(UserError, match="not in the cache, and HF_HUB_OFFLINE"):
        run("sea/tides", config="en")


@pytest.mark.parametrize("kind", ["files", "zip", "embedded"])
def test_images_are_read_beside_a_local_source(hub, tmp_path, kind):
    photo = write_photo(tmp_path / "own/a.png", 1).read_bytes()
    write_photo(tmp_path / "own/a.png", 2)
    (tmp_path / "own/a.jsonl").write_text(row := '{"image": "a.png", "caption": "A sea."}\n')
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("a.png", photo)
    embedded = pa.table({"image": [{"bytes": photo, "path": "a.png"}], "caption": ["A sea."]})
    parquet.write_table(embedded, written := io.BytesIO())
    files = {
        "files": {"rows.jsonl": row, "photos/a.png": photo},
        "zip": {"rows.jsonl": row, "photos.zip": archive.getvalue()},
        "embedded": {"rows.parquet": written.getvalue(), "banner.png": b"unused"},
    }
    hub.push("sea/photos", files[kind])
    run("sea/photos", images=False)
    assert len(hub.fetched) == 1
    far, near = run(["sea/photos", "own/a.jsonl"], encode={"lazy": True})
    assert far.images[0].source_bytes() == photo != near.images[0].source_bytes()
    assert "banner.png" not in hub.fetched


@pytest.mark.slow
def test_every_command_takes_one(hub, tmp_path):
    config, words = "-Ssource.config=no", "-Stokenise.tokenizer=bytes"
    assert "kept 2 of 2" in cli("run", "--data", "sea/tides", "--out", "out", config, words).stdout
    assert "2 texts equal" in cli("verify", "out", "--against-source").stdout
    assert f"commit: {hub.commit}" in cli("check", "sea/tides", config, words).stdout
    assert "in 2 documents" in cli("count", "sea/tides", config, "--tokenizer=bytes").stdout
    assert "test: 1 document" in cli("tokenise", "sea/tides", "ids", config, "--tokenizer=bytes").stdout
    assert "2 texts equal" in cli("verify", "ids", "--against-source").stdout


@pytest.mark.slow
def test_init_pins_the_commit_and_another_reruns_sample(hub, tmp_path):
    save_byte_tokenizer((project := tmp_path / "project") / "models/bytes")
    cli("init", project, "--data", "sea/tides", "-Ssource.config=no", "-Stokenise.tokenizer=models/bytes")
    params = project / "params.yaml"
    source = {"path": f"hf://datasets/sea/tides@{hub.commit}", "config": "no"}
    assert yaml.safe_load(params.read_text())["source"] == source
    commit(project)
    assert "data/.gitignore" in command("git", "ls-files", cwd=project).stdout
    newer = hub.push("sea/tides", TIDES | {"no/train.jsonl": lines("a", "b")})
    assert "kept 2 of 2" in command("dvc", "repro", "sample", cwd=project).stdout
    params.write_text(params.read_text().replace(hub.commit, newer))
    assert "kept 3 of 3" in command("dvc", "repro", "sample", cwd=project).stdout
