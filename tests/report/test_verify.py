import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from tests.report.conftest import write_mixed, write_texts
from tests.runs import GPT2, build, write_jsonl, write_photo
from tokloom.files.storage import sha256
from tokloom.inspection.verify import verify
from tokloom.store.manifest import File, read_manifest, seal, shard_file
from tokloom.store.store import Store

FORMATS = ("arrow", "parquet", "bin", "llmc", "megatron")
STORES = ("sample/records", "sample/images", "sample", "tokenise", "encode", "vbpe", "pack", "export")


@pytest.fixture
def copy(request, tmp_path):
    """A result to damage."""

    def make(name):
        shared = (
            request.getfixturevalue("corpora") / name if name in FORMATS else request.getfixturevalue(name)
        )
        return shutil.copytree(shared, tmp_path / name, ignore=shutil.ignore_patterns("checkpoints"))

    return make


def file_entry(path):
    return File(sha256(path), path.stat().st_size)


def reseal(result):
    """Make every hash agree with the files again, as if a faulty stage had written them."""
    nested = sorted(path.parent for path in result.glob("export/*/manifest.json"))
    for folder in [*(result / name for name in STORES if (result / name).is_dir()), *nested, result]:
        manifest = read_manifest(folder)
        manifest.files.update({name: file_entry(folder / name) for name in manifest.files})
        for at, shard in enumerate(manifest.shards):
            shard.files.update({name: file_entry(folder / shard_file(at, name)) for name in shard.files})
        inputs = manifest.meta.get("inputs", {})
        inputs.update({name: Store(result / name).digest for name in inputs})
        (folder / "manifest.json").write_bytes(seal(manifest))


def change(path, index, value):
    array = np.load(path) if path.suffix == ".npy" else np.fromfile(path, np.uint16)
    array[index] = value(array[index]) if callable(value) else value
    np.save(path, array) if path.suffix == ".npy" else array.tofile(path)


def flip(path):
    data = bytearray(path.read_bytes() or b"x")
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] if data else b"x")


@pytest.mark.parametrize("damage", [flip, cut, Path.unlink])
@pytest.mark.parametrize("name", ["mixed", "coded", "streams", *FORMATS])
def test_a_flipped_byte_a_cut_and_a_loss_of_any_file_are_named(copy, run_command, name, damage):
    result = copy(name)
    assert "whole" in run_command("verify", result)
    unlisted = (".tokloom", "plots", "report.html", "metrics.json")
    paths = [path for path in result.rglob("*") if path.relative_to(result).parts[0] not in unlisted]
    listed = [path for path in paths if path.is_file() and path.name != "manifest.json"]
    for path in listed:
        damage(path)
    assert sorted(fault.split(": ")[0] for fault in verify(str(result)).faults) == sorted(map(str, listed))
    assert "is damaged" in run_command("verify", result, status=1)

    for path in result.rglob("*.npy"):
        path.unlink()  # which spares hashing them again
    (result / "config.json").touch()
    for path in list(result.rglob("manifest.json")):
        sound = path.read_bytes()
        damage(path)
        assert f"{path}: " in "\n".join(verify(str(result)).faults)
        path.write_bytes(sound)


@pytest.mark.parametrize("store", [*STORES, "export/tensors", "export/arrow"])
def test_a_missing_store_is_named(copy, run_command, store):
    shutil.rmtree((result := copy("mixed")) / store)
    assert f"{result / store}/manifest.json: missing" in run_command("verify", result, status=1)


def test_stores_of_two_runs_do_not_pass_as_one(copy, coded, run_command):
    shutil.rmtree((result := copy("mixed")) / "tokenise")
    shutil.copytree(coded / "tokenise", result / "tokenise")
    assert "tokenise/manifest.json: made from another sample/records" in run_command(
        "verify", result, status=1
    )


def test_an_exported_id_outside_the_vocabulary_is_named_behind_sound_hashes(copy, run_command):
    change((result := copy("streams")) / "export/bin/train.bin", 5, 65000)
    reseal(result)
    assert f"{result}/export/bin/train.bin: id 65000 is outside" in run_command("verify", result, status=1)


@pytest.mark.parametrize(
    ("name", "store", "keys", "value", "said"),
    [
        ("mixed", "export/parquet", ("splits", "val", "rows"), 99, "rows in val"),
        ("coded", "export/being_vl", ("records", "written"), 5, "4 lines"),
        ("bin", ".", ("splits", "val", "documents"), 99, "documents in val"),
    ],
)
def test_a_wrong_count_in_an_export_is_found(copy, run_command, name, store, keys, value, said):
    manifest = read_manifest((result := copy(name)) / store)
    section = manifest.meta
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    (result / store / "manifest.json").write_bytes(seal(manifest))
    reseal(result)
    assert said in run_command("verify", result, status=1)


def test_edited_metrics_a_newer_format_and_no_result_are_refused(copy, run_command, tmp_path):
    result = copy("coded")
    (result / "metrics.json").write_text(json.dumps({}))
    assert "metrics.json: 2 bytes where" in run_command("verify", result, status=1)
    newer = msgspec.structs.replace(read_manifest(result / "encode"), format_version=99)
    (result / "encode/manifest.json").write_bytes(seal(newer))
    assert "encode/manifest.json: format version 99 is newer" in run_command("verify", result, status=2)
    assert "not a result" in run_command("verify", tmp_path, status=2)


@pytest.mark.slow
def test_ids_and_pixels_that_are_not_the_official_ones_are_found(copy, run_command):
    result = copy("mixed")
    assert "37 texts equal, 6 images equal" in run_command("verify", result, "--against-source")
    last = sorted(result.glob("tokenise/*.ids.npy"))[-1]
    for path in (result / "tokenise/00000.ids.npy", last, result / "encode/00000.values.npy"):
        change(path, 3, lambda value: value ^ 1)
    reseal(result)
    said = run_command("verify", result, "--against-source", status=1)
    for fault in (
        "ids of captions.jsonl:1\n",
        "ids of chats.jsonl:1\n",
        "values.npy: not the official pixels of 0.png",
    ):
        assert fault in said


@pytest.mark.slow
def test_a_changed_or_moved_source_is_found(tmp_path, run_command):
    data, out = write_mixed(tmp_path / "data"), tmp_path / "out"
    spelt = [{"role": "user", "content": "Say <end_of_utterance>"}, {"role": "assistant", "content": "No."}]
    write_jsonl(data / "spelt.jsonl", [{"messages": spelt}])
    sources = ["chats.jsonl", {"path": "spelt.jsonl", "formatted": False}]
    build(out, data=data, source=sources, text_max_len=28, encode__lazy=True)
    assert "4 texts equal, 4 images equal, 1 texts skipped" in run_command("verify", out, "--against-source")
    moved = data.rename(tmp_path / "moved")
    assert "--data" in run_command("verify", out, "--against-source", status=2)
    write_photo(moved / "1.png", 99)
    said = run_command("verify", out, "--against-source", "--data", moved, status=1)
    assert said.splitlines()[1:] == ["  chats.jsonl:2: changed since it was sampled"]


@pytest.mark.parametrize("name", ["parquet", "llmc"])
def test_a_corpus_is_redone_from_its_text(copy, run_command, tmp_path, name):
    result = copy(name)
    assert "40 texts equal" in run_command("verify", result, "--against-source")
    shutil.rmtree(result / ".tokloom")
    assert "--data" in run_command("verify", result, "--against-source", status=2)
    texts = write_texts(tmp_path / "texts.jsonl", 39)
    texts.write_text(texts.read_text().replace("n7 ", "seven "))
    said = run_command("verify", result, "--against-source", "--data", texts, status=1)
    assert (
        "not the official ids of texts.jsonl:8" in said and "texts.jsonl:40: no longer in the source" in said
    )


@pytest.mark.slow
def test_conversations_and_documents_equal_the_official_ids(either, qwen_files, tmp_path, run_command):
    options = {"tokenise__tokenizer": qwen_files, "sample_size": 20, "text_max_len": 400}
    source = either.value({"path": "conversations.json", "images": False}, "auto")
    build(
        tmp_path / "chat",
        "chat",
        data=either.path(".", "sharegpt"),
        source=source,
        sample__max_rejected=1,
        **options,
    )
    assert "skipped" not in run_command("verify", tmp_path / "chat", "--against-source")
    run_command(
        "tokenise",
        either.path("corpus.jsonl", "text/c4_demo.jsonl"),
        tmp_path / "web",
        "--tokenizer",
        GPT2,
        "--num-workers",
        1,
    )
    assert f"{either.value(40, 50)} texts equal" in run_command(
        "verify", tmp_path / "web", "--against-source"
    )
