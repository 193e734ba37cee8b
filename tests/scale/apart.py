"""Stands for three machines: runs `tokloom` with S3 and a scheduler here, and two workers that share nothing.

It must be started in a network namespace of its own, so nothing outside can reach it or be reached. Each
worker gets another, and a mount namespace in which HIDDEN is empty.

Arguments: DATA, which goes to s3://bucket/data; COPY, which gets s3://bucket/out; HIDDEN; then the command's.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

import distributed
import fsspec
from moto.server import ThreadedMotoServer

from tests.runs import cli
from tests.scale.support import started, until

HUB = "10.9.0.1"
WORKER = """
set -e
mount -t tmpfs none "$HIDDEN"
cd "$HIDDEN"
read linked
ip link set lo up
ip address add 10.9.{at}.2/24 dev worker{at}
ip link set worker{at} up
ip route add default via 10.9.{at}.1
export TOKLOOM_CACHE="$HIDDEN/cache"
exec "$0" -m dask worker tcp://{hub}:8786 --host 10.9.{at}.2 --nthreads 1 --no-nanny --no-dashboard
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def start_worker(stack, at):
    script = WORKER.format(at=at, hub=HUB)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    worker = stack.enter_context(
        started("unshare", "--net", "--mount", "sh", "-c", script, sys.executable, **pipes)
    )
    until(lambda: os.readlink(f"/proc/{worker.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    ip(f"link add hub{at} type veth peer name worker{at} netns {worker.pid}")
    ip(f"address add 10.9.{at}.1/24 dev hub{at}")
    ip(f"link set hub{at} up")
    print(file=worker.stdin, flush=True)


def main(data, copy, hidden, *words):
    ip("link set lo up")
    ip(f"address add {HUB}/32 dev lo")
    for name in [
        name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or "proxy" in name.lower()
    ]:
        del os.environ[name]
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
    os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://{HUB}:9000",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HIDDEN": hidden,
    }
    with ExitStack() as stack:
        (moto := ThreadedMotoServer(HUB, 9000, verbose=False)).start()
        stack.callback(moto.stop)
        bucket = fsspec.filesystem("s3", use_listings_cache=False)
        bucket.mkdir("bucket")
        bucket.put(f"{data}/", "bucket/data/", recursive=True)
        scheduler = ("scheduler", "--host", HUB, "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        stack.enter_context(started(sys.executable, "-m", "dask", *scheduler, stderr=subprocess.DEVNULL))
        for at in (1, 2):
            start_worker(stack, at)
        client = stack.enter_context(distributed.Client(f"tcp://{HUB}:8786", timeout=60))
        client.wait_for_workers(2, timeout=120)
        assert not any(client.run(os.path.exists, data).values())
        cli(*words, "--scheduler", f"tcp://{HUB}:8786", cwd=hidden, env={"TOKLOOM_CACHE": f"{copy}-cache"})
        print(*client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        bucket.get("bucket/out/", f"{copy}/", recursive=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
