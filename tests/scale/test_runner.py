"""The runner on its own: the memory limit, workers that die, and work that is given up."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.measure import measure
from tests.runs import SMOLVLM, settings_for, tree, write_jsonl
from tests.scale.support import documents
from tokloom.core.errors import TokloomError, UserError
from tokloom.core.settings import RuntimeSettings
from tokloom.core.terminal import log
from tokloom.pipeline.encode import encode
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.runner.cache import spans
from tokloom.runner.runner import Runner


def alone_in(folder, number):
    """Fails if another call is running."""
    (mark := Path(folder, "running")).touch(exist_ok=False)
    time.sleep(0.02)
    mark.unlink()
    return number


def die(number):
    os.kill(os.getpid(), signal.SIGKILL)


def refuse_or_hang(number):
    if number == 0:
        raise UserError("refused")
    if number > 0:
        threading.Event().wait()


def runner_in(folder, gigabytes=4.0):
    return Runner(RuntimeSettings(2, gigabytes, work_dir=str(folder / "work")))


def test_calls_that_do_not_fit_in_memory_together_run_one_after_another(tmp_path):
    with runner_in(tmp_path, 1.0) as runner:
        assert list(runner.map(partial(alone_in, tmp_path), range(12), memory=2**29)) == list(range(12))


def test_workers_that_keep_dying_end_in_one_error(tmp_path):
    with pytest.raises(TokloomError, match="keep dying"), runner_in(tmp_path) as runner:
        list(runner.map(die, range(4)))


def test_work_given_up_halfway_does_not_hold_up_the_next(tmp_path):
    with runner_in(tmp_path) as runner:
        with pytest.raises(UserError, match="refused"):
            list(runner.map(refuse_or_hang, range(6)))
        assert len(list(runner.map(refuse_or_hang, (-1, -2)))) == 2


def test_max_memory_gb_is_kept_however_many_workers_are_asked_for(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", documents(0, 3000, words=400))
    words = [sys.executable, "-m", "tokloom", "tokenise", "corpus.jsonl", "--output-format", "bin"]
    measure([*words, "one", "--mode", "batch"], cwd=tmp_path)
    held = measure([*words, "many", "--num-workers", 8, "--max-memory-gb", 0.7], cwd=tmp_path)
    assert held.megabytes * 1e6 < 0.7 * 2**30
    assert tree(tmp_path / "many") == tree(tmp_path / "one")


def test_a_shard_of_large_pixels_stays_small(tmp_path):
    (data := tmp_path / "data").mkdir()
    for shade in range(4):
        Image.new("L", (32, 32), shade).save(data / f"{shade}.png")
    write_jsonl(data / "captions.jsonl", [{"image": f"{shade}.png", "caption": "grey"} for shade in range(4)])
    keys = {"data": data, "image_max_len": None, "encode__encoder": "pixels", "encode__model": SMOLVLM}
    with Run.open(settings_for(tmp_path / "out", **keys), tmp_path / "out") as run:
        sample(run)
        encode(run)
    sizes = [path.stat().st_size for path in tmp_path.glob("out/encode/*.values.npy")]
    assert sum(sizes) > 4 * 17 * 512 * 512 * 3 and max(sizes) < 48 * 2**20


def die_once(marker, number):
    if number == 3 and not os.path.exists(marker):
        Path(marker).touch()
        die(number)
    time.sleep(0.01)
    return number


def test_two_maps_that_share_the_pool_replace_it_once(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(log, "warning", warnings.append)
    with runner_in(tmp_path) as runner:
        first = runner.map(partial(die_once, tmp_path / "died"), range(60))
        assert list(runner.map(partial(die_once, tmp_path / "died"), first)) == list(range(60))
    assert warnings == ["a worker died; its shards are being redone"]


RENEWING = """
import multiprocessing, os, sys
from tokloom.core.settings import RuntimeSettings
from tokloom.runner.runner import Runner

def workers():
    return {(type(one).__name__, one.pid) for one in multiprocessing.active_children()}

with Runner.temporary(RuntimeSettings(2)) as runner:
    list(runner.map(abs, range(4)))
    first = workers()
    runner.renew_workers()
    import tokenizers
    assert list(runner.map(abs, (-1, -2))) == [1, 2]
    second = workers()
    assert len(second) == 2 and not first & second and {kind for kind, _ in second} == {"ForkProcess"}
    runner.renew_workers()
    assert workers() == second
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_workers_are_renewed_only_while_new_ones_can_be_forked():
    subprocess.run([sys.executable, "-c", RENEWING], check=True)


def test_no_shard_has_more_than_twice_the_mean():
    sizes = [span.stop - span.start for span in spans(list(map(str, range(30_000))), 16)]
    assert max(sizes) == 32 and sum(sizes) / len(sizes) == pytest.approx(16, rel=0.15)
