import json
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import distribution

import pytest
from transformers import AutoTokenizer

from tokloom.core.errors import UserError
from tokloom.files.storage import tree_digest
from tokloom.pipeline import demo
from tokloom.pipeline.demo import build_demo


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "demo"
    build_demo(folder)
    return folder


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_each_photo_is_scikit_images_own_with_five_captions_and_a_credit(folder):
    counts = Counter(record["image"] for record in read_lines(folder / "captions.jsonl"))
    assert len(counts) >= 12
    assert counts == {f"images/{path.name}": 5 for path in (folder / "images").iterdir()}
    credits = (folder / "CREDITS.md").read_text()
    assert "model-written" in credits
    for path in (folder / "images").iterdir():
        original = distribution("scikit-image").locate_file(f"skimage/data/{path.name}")
        assert path.read_bytes() == original.read_bytes()
        assert f"`{path.name}`" in credits


def test_some_texts_are_long_enough_to_show_the_limits(folder):
    def lengths(model, name):
        texts = [record["text"] for record in read_lines(folder / name)]
        return [len(ids) for ids in AutoTokenizer.from_pretrained(model)(texts).input_ids]

    captions = lengths("HuggingFaceTB/SmolVLM-256M-Instruct", "captions.jsonl")
    assert sum(64 < length <= 128 for length in captions) >= 4
    assert sum(length > 128 for length in captions) == 3
    assert max(lengths("openai-community/gpt2", "corpus.jsonl")) > 2048


def test_conversations_have_a_marker_for_each_of_none_one_or_two_images(folder):
    records = json.loads((folder / "conversations.json").read_bytes())
    seen = set()
    for record in records:
        names = record.get("image", [])
        names = [names] if isinstance(names, str) else names
        turns = record["conversations"]
        assert all((folder / name).is_file() for name in names)
        assert sum(turn["value"].count("<image>") for turn in turns) == len(names)
        assert [turn["from"] for turn in turns] == ["human", "gpt"] * (len(turns) // 2)
        seen.add(len(names))
    assert seen == {0, 1, 2}
    assert any("system_prompt" in record for record in records)


def test_another_process_builds_the_same_bytes_without_importing_skimage(folder, tmp_path):
    code = (
        "import pathlib, sys; from tokloom.pipeline.demo import build_demo;"
        "build_demo(pathlib.Path(sys.argv[1])); assert 'skimage' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "demo"], check=True)
    assert tree_digest(tmp_path / "demo") == tree_digest(folder)


def test_edits_are_undone_but_a_users_own_file_is_never_deleted(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "demo")
    (copy / "captions.jsonl").write_text("edited")
    build_demo(copy)
    assert tree_digest(copy) == tree_digest(folder)
    (copy / "mine.txt").write_text("mine")
    with pytest.raises(UserError, match=r"mine\.txt is not part of the demo"):
        build_demo(copy)
    assert (copy / "mine.txt").read_text() == "mine"


def test_a_build_that_fails_halfway_leaves_nothing(tmp_path, monkeypatch):
    def copy_photos_only(source, target):
        if target.suffix == ".jsonl":
            raise OSError("disk full")
        target.write_bytes(source.read_bytes())

    monkeypatch.setattr(shutil, "copyfile", copy_photos_only)
    with pytest.raises(OSError, match="disk full"):
        build_demo(tmp_path / "demo")
    assert list(tmp_path.iterdir()) == []


def test_without_scikit_image_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"scikit-image.*\[demo\]"):
        build_demo(tmp_path / "demo")
