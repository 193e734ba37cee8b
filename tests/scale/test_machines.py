"""The stages from and to object storage, on workers that share neither a network nor files with the run."""

import shutil
import subprocess
import sys

import pytest

from tests.runs import ROOT, cli, tree, write_jsonl
from tests.scale.support import documents

pytest.importorskip("distributed")
pytest.importorskip("moto.server")

ISOLATED = ("unshare", "--map-root-user", "--net")


@pytest.mark.slow
def test_workers_in_namespaces_of_their_own_give_the_local_bytes(tmp_path, tmp_path_factory, tokenizer):
    probe = [*ISOLATED, "ip", "link", "add", "type", "veth"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run(probe).returncode:
        pytest.skip("needs Linux's network namespaces, with `unshare` and `ip`")
    # Enough ids that the workers also plan the rows, write the exports and count for the report.
    for at in range(6):
        write_jsonl(tmp_path / f"data/{at}.jsonl", documents(at, 500, words=900))
    words = ["run", "--preset", "corpus", "--model", tokenizer, "-Sexport.formats=[bin, arrow]"]
    cli(*words, "--data", "data", "--out", "local", cwd=tmp_path)
    words += ["--data", "s3://bucket/data", "--out", "s3://bucket/out", "-Sruntime.work_dir=s3://bucket/work"]
    folders = tmp_path / "data", tmp_path / "remote", tmp_path_factory.getbasetemp()
    script = [*ISOLATED, sys.executable, "-m", "tests.scale.apart", *folders, *words]
    done = subprocess.run(list(map(str, script)), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert all(int(calls) > 5 for calls in done.stdout.split()[-2:])
    local, remote = tree(tmp_path / "local"), tree(tmp_path / "remote")
    assert local.keys() == remote.keys() and "export/bin/train.bin" in local
    # These two hold the data's place as it was typed, or the hash of that.
    assert {name for name in local if local[name] != remote[name]} == {"config.json", "manifest.json"}
