"""Whatever befalls a run, it ends with the right bytes or one clear error, and leaves no process behind."""

import os
import random
import resource
import shutil
import signal
import sys

import pytest

import tokloom
from tests.runs import build, cli, tree, write_jsonl, write_photo
from tests.scale.support import (
    Job,
    after_shards,
    documents,
    finish,
    kill,
    operations,
    paused,
    redone,
    started,
    the_error,
)
from tokloom.cli.main import main
from tokloom.store.manifest import read_manifest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="takes a run's children for its workers")

PATCHES = {"save_tensors": True, "image_max_len": 16}
CODES = {"encode__encoder": "codes", "encode__codebook_size": 16, "image_max_len": 16, "vbpe__num_merges": 8}
# Sixteen kills, and four where there are merges to learn. The last `move` is that of the whole result.
KILLS = [
    (
        PATCHES,
        2 * ("sample", "tokenise", "pack", "export", "report")
        + ("encode", "_write_top")
        + 3 * ("move",)
        + ("publish",),
    ),
    (CODES, 2 * ("encode", "vbpe")),
]


def visible_stores_are_whole(folder, *results):
    """Whatever has a manifest has all the files, and only the files, of one of these results."""
    found = tree(folder)
    for store in (name.removesuffix("manifest.json") for name in found if name.endswith("/manifest.json")):
        own, *wanted = (
            {name: digest for name, digest in files.items() if name.startswith(store)}
            for files in (found, *results)
        )
        assert own in wanted


@pytest.mark.parametrize(("changes", "steps"), KILLS, ids=["patches", "codes"])
@pytest.mark.slow
def test_a_run_killed_at_seeded_moments_gives_the_same_bytes_and_leaves_a_whole_result(
    tmp_path, captions, changes, steps
):
    keys = captions.keys | {"sample_size": 30, **changes}
    words = Job.run(keys).words
    build(tmp_path / "old/out", **keys, seed=1)
    shutil.copytree(tmp_path / "old/out", tmp_path / "new/out")
    counts = operations(words, tmp_path / "new")
    old, new = tree(tmp_path / "old/out"), tree(tmp_path / "new/out")
    assert old != new

    def ids(folder):
        return [example.input_ids.tolist() for example in tokloom.load(folder)]

    draw, halfway = random.Random(0), 0
    for trial, step in enumerate(steps):
        out = tmp_path / str(trial) / "out"
        shutil.copytree(tmp_path / "old/out", out)
        first = counts[step] - len(new) if step == "move" else 1
        with paused(words, (step, draw.randint(first, counts[step])), out.parent) as process:
            kill(process)
        visible_stores_are_whole(out, old, new)
        halfway += tree(out) not in (old, new)
        assert ids(out) in (ids(tmp_path / "old/out"), ids(tmp_path / "new/out"))
        main(["verify", str(out)])
        build(out, **keys)
        assert tree(out) == new, step
        assert [path.name for path in out.glob("**/.*/*")] == ["status.json"]
    assert bool(halfway) == ("move" in steps)


def test_tokenise_killed_twice_gives_the_same_bytes_and_redoes_no_finished_shard(tmp_path, corpus):
    def receipts():
        """The entry that describes a shard's records is written after that of its ids."""
        paths = (path for path in tmp_path.rglob("shard.json") if path.with_name("rows.arrow").exists())
        return {path: path.stat().st_ino for path in paths}

    finished = {}
    for shards in (5, 17):
        with paused(corpus.words, after_shards(shards), tmp_path) as process:
            kill(process)
        assert tree(tmp_path / "out") == {}
        assert finished.items() <= receipts().items() and shards <= len(receipts()) < 30
        finished = receipts()
    assert redone(cli(*corpus.words, cwd=tmp_path).stdout) == (30 - len(finished), 30)
    assert finished.items() <= receipts().items()
    assert tree(tmp_path / "out") == corpus.expected


def test_tokenise_killed_while_it_replaces_a_result_leaves_the_earlier_one_readable(tmp_path, corpus):
    corpus.redo(tmp_path, "--output-format", "arrow")
    with paused(corpus.words, ("move", 4), tmp_path) as process:
        kill(process)
    with pytest.raises(tokloom.UserError, match="not a finished result"):
        read_manifest(tmp_path / "out")
    assert len(tokloom.load(tmp_path / "out")) == 600
    corpus.redo(tmp_path)
    assert tree(tmp_path / "out") == corpus.expected


def test_a_killed_workers_shards_are_redone(tmp_path, job):
    with paused(job.words, job.midway, tmp_path) as process:
        process.children()[-1].kill()
        assert "a worker died" in finish(process)
    assert tree(tmp_path / "out") == job.expected


def test_ctrl_c_ends_with_one_line_and_the_next_run_carries_on(tmp_path, job):
    with paused(job.words, job.midway, tmp_path) as process:
        assert len(process.children()) >= 2
        os.killpg(process.pid, signal.SIGINT)
        assert "run it again" in the_error(finish(process, 130))
    assert tree(tmp_path / "out") == {}
    again, shards = redone(job.redo(tmp_path))
    assert again < shards and tree(tmp_path / "out") == job.expected


def test_ctrl_c_while_a_result_is_replaced_does_not_lock_the_user_out(tmp_path, captions):
    build(tmp_path / "out", **captions.keys, seed=1)
    shutil.copytree(tmp_path / "out", tmp_path / "counted/out")
    nearly_done = operations(captions.words, tmp_path / "counted")["move"] - 30
    with paused([*captions.words, "-Sruntime.work_dir=empty"], ("move", nearly_done), tmp_path) as process:
        process.send_signal(signal.SIGINT)
        finish(process, 130)
    assert not (tmp_path / "out/pack/manifest.json").exists()
    build(tmp_path / "out", **captions.keys)
    assert tree(tmp_path / "out") == captions.expected


def test_two_runs_that_write_the_same_cache_entries_at_once_agree(tmp_path, captions):
    point = ("tokenise", 1)
    with (
        paused(captions.words, point, tmp_path) as first,
        paused([*captions.words, "--out", "other/out"], point, tmp_path) as second,
    ):
        second.send_signal(signal.SIGCONT)
        finish(first)
        assert "Traceback" not in second.communicate()[1] and second.returncode == 0
    assert tree(tmp_path / "out") == tree(tmp_path / "other/out") == captions.expected


@pytest.mark.parametrize("room", [4_000, 150_000], ids=["for the work cache", "for the result"])
def test_a_full_disk_gives_one_error_and_spoils_nothing(tmp_path, job, room):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room * scale, room * scale))

    scale, more = (5, ["--save-tensors"]) if job.words[0] == "run" else (1, [])
    with started(
        sys.executable, "-m", "tokloom", *job.words, *more, cwd=tmp_path, preexec_fn=fill
    ) as process:
        assert "free some space" in the_error(finish(process, 1))
    assert tree(tmp_path / "out") == {} and not list(tmp_path.glob("out/.tokloom/building"))
    job.redo(tmp_path)
    assert tree(tmp_path / "out") == job.expected


@pytest.mark.parametrize(
    ("name", "point", "change"),
    [
        ("corpus", after_shards(3), lambda data: write_jsonl(data / "00.jsonl", documents(99, 20))),
        ("corpus", after_shards(3), lambda data: (data / "29.jsonl").unlink()),
        ("captions", ("_write_records", 1), lambda data: write_jsonl(data / "captions.jsonl", [])),
        ("captions", ("_encode_early", 1), lambda data: write_photo(data / "150.jpg", 999)),
    ],
    ids=["a file already read", "a file removed", "the captions", "an image"],
)
def test_input_that_changes_during_a_run_is_never_mixed_in(request, tmp_path, name, point, change):
    job = request.getfixturevalue(name)
    words = job.reading(data := shutil.copytree(job.keys["data"], tmp_path / "data"))
    with paused(words, point, tmp_path) as process:
        change(data)
        assert "changed" in the_error(finish(process, 2))
    assert tree(tmp_path / "out") == {}
    # Nothing of the changed input may have been kept under the original's name.
    job.redo(tmp_path)
    assert tree(tmp_path / "out") == job.expected


def test_a_second_run_on_one_output_is_refused_and_the_first_is_unharmed(tmp_path, job):
    with paused(job.words, job.midway, tmp_path) as process:
        assert "another tokloom run" in the_error(cli(*job.words, cwd=tmp_path, status=2).stderr)
        finish(process)
    assert tree(tmp_path / "out") == job.expected


def test_two_runs_share_one_cache_and_neither_removes_what_the_other_needs(tmp_path, captions):
    words = [*captions.words, "-Sruntime.work_max_gb=0.000001"]
    with (
        paused(words, captions.midway, tmp_path) as first,
        paused([*words, "--out", "other/out"], captions.midway, tmp_path) as second,
    ):
        assert "a run is using it" in the_error(cli("clean", cwd=tmp_path, status=2).stderr)
        finish(first)
        assert list(tmp_path.glob(".work/*/*/shard.json"))
        finish(second)
    assert tree(tmp_path / "out") == tree(tmp_path / "other/out") == captions.expected
    assert not list(tmp_path.glob(".work/*/*"))
