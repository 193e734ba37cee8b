"""A real Dask scheduler and its workers, all on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.curation.support import prose
from tests.runs import ROOT, cli, tree, write_jsonl, write_photo
from tests.scale.support import finish, kill, paused, started, the_error, until

distributed = pytest.importorskip("distributed")

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
BLIND = """
import os.path

isdir = os.path.isdir
os.path.isdir = lambda path: {hidden!r} not in str(path) and isdir(path)
"""


def dask(*words, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return started(sys.executable, "-m", "dask", *words, *LOOPBACK, **quiet, **options)


class Cluster:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.scheduler = stack.enter_context(
            dask("scheduler", "--port", 0, "--scheduler-file", folder / "s.json")
        )
        self.address = until(self._address)
        self.client = stack.enter_context(distributed.Client(self.address, set_as_default=False))

    def _address(self):
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.folder / "s.json").read_text())["address"]

    @contextmanager
    def workers(self, count, **environment):
        """More workers for the block, each with its own working directory and nothing in its user cache."""
        before = set(self.client.nthreads())
        env = os.environ | {"TOKLOOM_CACHE": str(self.folder / "cache"), **environment}
        with ExitStack() as stack:
            words = ("worker", self.address, "--nthreads", 1, "--no-nanny")
            processes = [stack.enter_context(dask(*words, cwd=self.folder, env=env)) for _ in range(count)]
            until(lambda: len(self.client.nthreads()) == len(before) + count)
            yield processes, sorted(set(self.client.nthreads()) - before)
        until(lambda: set(self.client.nthreads()) == before)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


def tokloom(*words, cwd):
    return started(sys.executable, "-m", "tokloom", *words, cwd=cwd)


@pytest.mark.slow
def test_two_workers_give_the_bytes_of_one_process_also_when_one_is_killed(
    tmp_path, cluster, captions, corpus
):
    def finished(address):
        return cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)[address]

    with cluster.workers(1) as (_, (survivor,)):
        for job in (captions, corpus):
            words = [*job.words, "--scheduler", cluster.address]
            whole, harmed = (tmp_path / f"{words[0]}-{name}" for name in ("whole", "harmed"))
            whole.mkdir(), harmed.mkdir()
            with cluster.workers(1) as ((process,), (victim,)):
                cli(*words, cwd=whole)
                assert finished(survivor) and finished(victim)
                # Frozen, it is sure to hold unfinished shards when it is killed.
                process.suspend()
                with tokloom(*words, cwd=harmed) as run:
                    until(lambda: cluster.client.processing()[victim])
                    process.kill()
                    finish(run)
            assert tree(whole / "out") == tree(harmed / "out") == job.expected


def test_a_worker_that_cannot_see_the_result_is_named(tmp_path, cluster, captions):
    (hook := tmp_path / "site/sitecustomize.py").parent.mkdir()
    hook.write_text(BLIND.format(hidden=str(tmp_path / "hidden")))
    (folder := tmp_path / "hidden").mkdir()
    with cluster.workers(1, PYTHONPATH=os.pathsep.join([str(hook.parent), str(ROOT)])):
        words = *captions.words, f"-Sruntime.work_dir={tmp_path / 'work'}", "--scheduler", cluster.address
        assert "hidden/out: a worker cannot see this folder" in cli(*words, cwd=folder, status=2).stderr


@pytest.mark.slow
def test_curation_gives_the_bytes_of_one_process(tmp_path, cluster):
    rows = [{"text": prose(at % 700, 500) + " more" * (at % 3), "score": at % 9} for at in range(1000)]
    for at in range(40):
        rows[at]["image"] = write_photo(tmp_path / f"data/{at}.png", at % 30, (8 + at % 5, 9)).name
    write_jsonl(tmp_path / "data/texts.jsonl", rows[40:])
    write_jsonl(tmp_path / "data/photos.jsonl", rows[:40])
    (tmp_path / "data/bench.txt").write_text(prose(50, 12))
    (tmp_path / "clean.py").write_text("def step(record):\n    return {'text': record['text'].upper()}\n")
    filters = {"steps": ["clean:step"], "where": ["score > 0"], "decontaminate": ["bench.txt"]}
    settings = {
        "source": ["texts.jsonl", "photos.jsonl"],
        "filter": filters | {"max_chars": 2240, "min_image_side": 9},
        "sample": {"dedup": "near", "val_share": 0.1},
        "tokenise": {"trust_remote_code": True},
        "pack": {"repeat": [1.5, 2], "max_tokens": 300_000},
        "encode": {"encoder": "codes", "codebook_size": 4},
        "image_max_len": 4,
        "export": {"shuffle": True, "part_tokens": 100_000},
    }
    (tmp_path / "config.json").write_text(json.dumps(settings))
    words = "run", "--preset", "corpus", "--data", "data", "--config", "config.json"
    cli(*words, "--out", "one", "-Sruntime.workers=1", cwd=tmp_path)
    with cluster.workers(2):
        cli(*words, "--out", "many", "-Sruntime.work_dir=other", "--scheduler", cluster.address, cwd=tmp_path)
    assert tree(tmp_path / "one") == tree(tmp_path / "many")
    metrics = json.loads((tmp_path / "one/metrics.json").read_text())
    assert len(metrics["filtered"]) == 4 and metrics["near_duplicates"] > 100


def test_a_worker_with_another_library_version_is_refused(tmp_path, cluster, captions, corpus):
    (described := tmp_path / "other/msgspec-0.1.dist-info").mkdir(parents=True)
    (described / "METADATA").write_text("Metadata-Version: 2.1\nName: msgspec\nVersion: 0.1\n")
    with cluster.workers(1, PYTHONPATH=os.pathsep.join([str(described.parent), str(ROOT)])):
        for job in (captions, corpus):
            done = cli(*job.words, "--scheduler", cluster.address, cwd=tmp_path, status=2)
            assert "a worker has msgspec 0.1, not" in the_error(done.stderr)
    assert not list(tmp_path.rglob("rows.arrow"))


@pytest.mark.slow
def test_a_local_cluster_gives_the_same_bytes_and_ends_with_a_killed_run(tmp_path, captions):
    words = [*captions.words, "--scheduler", "local"]
    with paused(words, captions.midway, tmp_path) as process:
        family = [process, *process.children(recursive=True)]
        sockets = [found for member in family for found in member.net_connections()]
        assert sockets and {found.laddr.ip for found in sockets} == {"127.0.0.1"}
        kill(process)
    cli(*words, cwd=tmp_path)
    assert tree(tmp_path / "out") == captions.expected


def test_an_unreachable_scheduler_gives_one_clear_error(tmp_path, corpus):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        impatient = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.5s"}
        done = cli(*corpus.words, "--scheduler", address, cwd=tmp_path, env=impatient, status=2)
    assert f"no Dask scheduler answers at {address}" in the_error(done.stderr)


def test_a_scheduler_that_dies_gives_one_clear_error(tmp_path, corpus):
    with ExitStack() as stack:
        doomed = Cluster(stack, tmp_path)
        with tokloom(*corpus.words, "--scheduler", doomed.address, cwd=tmp_path) as run:
            until(lambda: doomed.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
            doomed.client.close()
            doomed.scheduler.kill()
            assert doomed.address in the_error(finish(run, 1))
