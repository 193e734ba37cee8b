"""tokloom deletes and changes only what it wrote, and never reads what it wrote as data."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tokloom
from tests.runs import cli, command, tree, write_jsonl, write_photo
from tests.safety.support import call, everything, put, run, texts_of, tokenise

TEXTS = [f"Story {number}." for number in range(30)]
KEY = "0123456789abcdef" * 2 + "01234567"
# Ordinary names, and those that tokloom uses somewhere.
NAMES = (
    *("notes.txt", "meta.pkl", "loss.png", ".hidden", "manifest.json", "shard.json", "status.json", KEY),
    *("train.bin", "val.bin", "test.bin", "train-00000.parquet", "00001.ids.npy", "img_tokens.npy"),
    *("rejected.jsonl", "bin", "llmc", "parquet", "tensors", "shards", "pack", "plots"),
)


@pytest.fixture(autouse=True)
def stories(own_directory):
    return write_jsonl(Path("data/stories.jsonl"), [{"text": text} for text in TEXTS])


def photos(folder):
    for number in range(3):
        write_photo(Path(folder, f"{number}.png"), number)
    return Path(folder)


PLACES = st.lists(
    st.tuples(
        st.integers(0, 999), st.lists(st.sampled_from(NAMES), min_size=1, max_size=3), st.binary(min_size=1)
    ),
    min_size=1,
    max_size=12,
)
RERUNS = {
    "run": [[], ["export.formats=[]"], ["export.formats=[llmc, parquet]", "save_tensors=true", "seed=1"]],
    "tokenise": [[], ["--output-format", "parquet"], ["--output-format", "bin", "--test-share", 0.5]],
}


@pytest.mark.parametrize("name", RERUNS)
@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(places=PLACES, rerun=st.integers(0, 2))
@pytest.mark.slow
def test_foreign_files_at_random_places_outlive_a_rerun_and_a_clean(
    byte_tokenizer, stories, name, places, rerun
):
    data = stories.parent.absolute()

    def write(out, *words, status=0):
        if name == "run":
            return run(
                byte_tokenizer, f"runtime.work_dir={out}/.work", *words, data=data, out=out, status=status
            )
        return tokenise(byte_tokenizer, data, out, "--output-format", "bin", *words, status=status)

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write("out")
        folders, foreign = sorted(Path(folder) for folder, _, _ in os.walk("out")), {}
        for number, parts, content in places:
            path = folders[number % len(folders)].joinpath(*parts)
            if not path.exists() and not any(above.is_file() for above in path.parents):
                foreign[put(path, content)] = content
        before = tree("out")
        done = write("out", *RERUNS[name][rerun], status=None)
        if done.status:
            assert done.status == 2 and tree("out") == before
        else:
            write("fresh", *RERUNS[name][rerun])
            mine = {path.relative_to("out").as_posix() for path in foreign}
            assert {file: digest for file, digest in tree("out").items() if file not in mine} == tree("fresh")
        call("clean", "out")
        assert {path: path.read_bytes() for path in foreign} == foreign


def test_a_rerun_keeps_the_users_files_among_its_own_and_removes_its_stale_ones(byte_tokenizer):
    run(byte_tokenizer, "export.formats=[bin, llmc]")
    mine = [put("out/export/bin/meta.pkl"), put("out/plots/loss.png"), put("out/tokenise/00007.ids.npy")]
    shutil.copytree("out/export/llmc", "out/export/llmc_copy")
    copy = tree("out/export/llmc_copy")
    run(byte_tokenizer, "export.formats=[arrow]")
    assert [path.read_bytes() for path in mine] == [b"mine"] * 3 and tree("out/export/llmc_copy") == copy
    assert os.listdir("out/export/bin") == ["meta.pkl"] and not Path("out/export/llmc").exists()
    call("verify", "out")


def test_data_inside_the_output_outlives_the_run(byte_tokenizer):
    run(byte_tokenizer)
    shutil.copytree("data", "out/export/x")
    run(byte_tokenizer, data="out/export/x")
    assert tree("out/export/x") == tree("data") and len(tokloom.load("out")) == 30


@pytest.mark.parametrize("manifest", [b"{}", json.dumps({"format_version": 1, "kind": "pack"}).encode()])
def test_another_tools_manifest_does_not_make_a_folder_tokloom_s(byte_tokenizer, manifest):
    put("out/pack/manifest.json", manifest), put("out/metrics.json"), put("out/export/model.onnx")
    before = everything("out")
    assert "tokloom did not write this" in run(byte_tokenizer, status=2).stderr
    assert everything("out") == before


@pytest.mark.parametrize("obstacle", ["file", "folder", "link"])
def test_a_file_in_the_way_stops_the_run_before_anything_changes(byte_tokenizer, obstacle):
    run(byte_tokenizer)
    if obstacle == "link":
        put("elsewhere/notes.txt")
        Path("out/export/llmc").symlink_to(Path("elsewhere").absolute())
    else:
        put("out/export/llmc/train.bin" + ("/notes.txt" if obstacle == "folder" else ""))
    before = everything("out") | everything("elsewhere")
    assert "out/export/llmc" in run(byte_tokenizer, "export.formats=[llmc]", "seed=1", status=2).stderr
    assert everything("out") | everything("elsewhere") == before


def test_one_commands_result_is_not_replaced_by_anothers(byte_tokenizer):
    run(byte_tokenizer)
    tokenise(byte_tokenizer, "data", "tokens")
    before = tree("out"), tree("tokens")
    assert "another result" in run(byte_tokenizer, out="tokens", status=2).stderr
    assert "another result" in run(byte_tokenizer, out="out/vbpe", status=2).stderr
    assert "another result" in tokenise(byte_tokenizer, "data", "out", status=2).stderr
    assert (tree("out"), tree("tokens")) == before


@pytest.mark.parametrize("name", ["pack/manifest.json", "manifest.json", "export/bin/train.bin"])
@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:-9]), Path.unlink])
def test_a_damaged_result_can_be_rebuilt_as_verify_advises(byte_tokenizer, name, damage):
    run(byte_tokenizer)
    whole = tree("out")
    damage(Path("out", name))
    assert "delete these files and run it again" in call("verify", "out", status=1).stderr
    Path("out", name).unlink(missing_ok=True)
    run(byte_tokenizer)
    assert tree("out") == whole


@pytest.mark.parametrize(
    "name", ["config.json", "report.html", "metrics.json", "export/bin/train.bin", "tokenise/00000.ids.npy"]
)
def test_a_rerun_refuses_to_replace_an_edited_output(byte_tokenizer, name):
    run(byte_tokenizer)
    put(f"out/{name}", Path("out", name).read_bytes()[:-1] + b"\t")
    before = everything("out")
    assert f"out/{name}: changed since tokloom wrote it" in run(byte_tokenizer, "seed=1", status=2).stderr
    assert everything("out") == before


def test_a_result_can_be_rebuilt_from_its_own_edited_config(byte_tokenizer):
    run(byte_tokenizer)
    config = Path("out/config.json")
    config.write_text(config.read_text().replace('"sample_size": "all"', '"sample_size": 7'))
    call("run", "--config", config, "--out", "out")
    assert len(tokloom.load("out", "all")) == 7


def test_files_reach_the_disk_before_their_manifest_is_in_place(byte_tokenizer, monkeypatch):
    flushed, fsync = set(), os.fsync

    def noting(handle):
        if not Path("out/manifest.json").exists() and not Path("out/pack/manifest.json").exists():
            flushed.add(os.fstat(handle).st_ino)
        fsync(handle)

    monkeypatch.setattr(os, "fsync", noting)
    run(byte_tokenizer)
    assert [name for name in tree("out") if Path("out", name).stat().st_ino not in flushed] == []


def test_a_failed_run_leaves_the_users_empty_folder(byte_tokenizer):
    Path("out").mkdir()
    run(byte_tokenizer, "source=nothing.jsonl", status=2)
    assert Path("out").is_dir()


@pytest.mark.slow
def test_a_stage_script_run_by_hand_keeps_the_users_files(byte_tokenizer):
    cli("init", "--preset", "corpus", "--data", "data", f"-Stokenise.tokenizer={byte_tokenizer}")
    for stage in ("sample", "tokenise", "encode", "vbpe", "pack", "export"):
        command(sys.executable, "-m", f"stages.{stage}")
    mine = [put("intermediate/export/bin/meta.pkl"), put("intermediate/sample/notes.txt")]
    for stage in ("sample", "export"):
        command(sys.executable, "-m", f"stages.{stage}")
    assert [path.read_bytes() for path in mine] == [b"mine"] * 2


def test_clean_removes_shards_and_tokenizers_but_nothing_that_only_looks_like_them(
    byte_tokenizer, monkeypatch
):
    monkeypatch.setenv("TOKLOOM_CACHE", "cache")
    run(byte_tokenizer, "runtime.work_dir=work")
    entry = next(Path("work/shards").iterdir())
    mine = [put(f"work/shards/{KEY}/weights.npy"), put(f"work/shards/{KEY}/shard.json"), put(entry / "notes")]
    mine.append(put("cache/tokenizers/llama/tokenizer.json"))
    call("clean", "work", "--tokenizers")
    left = {path for folder in ("work", "cache") for path in Path(folder).rglob("*") if path.is_file()}
    assert left == set(mine)


def test_a_checkpoint_folder_keeps_the_users_status_file(byte_tokenizer):
    mine = put("points/status.json")
    tokenise(byte_tokenizer, "data", "out", "--checkpoint-dir", "points")
    assert mine.read_bytes() == b"mine"


@pytest.mark.parametrize(
    "name", ["codes.npy", "codes_files.txt", "codes_codebook.npy", "codes_rejected.jsonl"]
)
def test_vbpe_images_replaces_its_own_files_but_not_the_users(name):
    words = ["vbpe", "images", photos("photos"), "out/codes.npy", "--image_max_len", 4, "--num_workers", 0]
    mine = put(f"out/{name}")
    done = call(*words, "--codebook_size", 3, status=0 if "rejected" in name else 2)
    assert mine.read_bytes() == b"mine" and (not done.status or os.listdir("out") == [name])
    mine.unlink()
    for size in (3, 5):
        call(*words, "--codebook_size", size)
    call(*words, "--codebook", "out/codes_codebook.npy")
    assert len(np.load("out/codes_codebook.npy")) == 5


@pytest.mark.parametrize("name", ["merges.json", "merges_stats.json"])
def test_vbpe_train_replaces_its_own_files_but_not_the_users(name):
    np.save("codes.npy", np.random.default_rng(0).integers(0, 4, (5, 6, 6)))
    words = [
        "vbpe",
        "train",
        "--data_path",
        "codes.npy",
        "--output_path",
        "out/merges.json",
        "--init_size",
        4,
    ]
    mine = put(f"out/{name}")
    call(*words, "--save_intermediate", "--num_merges", 2, status=2)
    assert everything("out") == {str(mine): b"mine"}
    mine.unlink()
    for count in (2, 3):
        call(*words, "--save_intermediate", "--num_merges", count)
    assert len(tokloom.VisualBPE.load("out/merges.json").merges) == 3
    edited = put(mine, mine.read_bytes() + b"\n").read_bytes()
    assert "changed since tokloom wrote it" in call(*words, "--save_intermediate", status=2).stderr
    assert mine.read_bytes() == edited


@pytest.mark.parametrize("source", ["auto", ".", "**/*.png"])
@pytest.mark.parametrize("out", ["photos/out", "photos"])
def test_a_result_and_a_cache_among_the_photos_are_not_read(byte_tokenizer, source, out):
    photos("photos")
    words = [f"source={source}", "image_max_len=4", "runtime.work_dir=photos/work"]
    results = []
    for folder in (out, out, "photos/second"):
        run(byte_tokenizer, *words, data="photos", out=folder, preset="captions")
        assert [example.origin.file for example in tokloom.load(folder)] == ["0.png", "1.png", "2.png"]
        results.append(Path(folder, "sample/manifest.json").read_bytes())
    assert len(set(results)) == 1


def test_tokens_and_checkpoints_among_the_texts_are_not_read(byte_tokenizer):
    run(byte_tokenizer, "export.formats=[arrow, parquet]", out="data/result")
    for _ in range(2):
        tokenise(byte_tokenizer, "data/**", "data/tokens", "--checkpoint-dir", "data/points")
    tokenise(byte_tokenizer, "data", "out", "--output-format", "bin")
    assert texts_of("out/train.bin") == TEXTS
    assert "only what tokloom wrote" in tokenise(byte_tokenizer, "data/result", "other", status=2).stderr
