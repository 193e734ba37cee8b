"""S3, against moto's server on loopback."""

import hashlib
import os
import random
import urllib.request
from typing import Any, NamedTuple

import pytest

import tokloom
from tests.runs import cli, tree, write_jsonl
from tests.scale.support import after_shards, finish, paused, redone, the_error
from tokloom.core.settings import SourceSettings
from tokloom.files.parts import create_part, join_parts
from tokloom.pipeline.corpus import open_corpus

boto3 = pytest.importorskip("boto3")
server = pytest.importorskip("moto.server")


class Storage(NamedTuple):
    client: Any
    endpoint: str

    def tree(self, prefix):
        listed = self.client.list_objects_v2(Bucket="bucket", Prefix=f"{prefix}/").get("Contents", [])
        bodies = {
            item["Key"]: self.client.get_object(Bucket="bucket", Key=item["Key"])
            for item in listed
            if "/." not in item["Key"]
        }
        return {
            key.removeprefix(f"{prefix}/"): hashlib.sha256(found["Body"].read()).hexdigest()
            for key, found in bodies.items()
        }

    def check_credentials(self, on):
        after = b"0" if on else b"inf"
        request = urllib.request.Request(
            f"{self.endpoint}/moto-api/reset-auth", after, {"Content-Type": "text/plain"}
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()


@pytest.fixture(scope="module")
def s3(corpus):
    """A bucket that holds the corpus. No setting of the machine's own is left that could lead elsewhere."""
    moto = server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        environment = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        moto.start()
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("FSSPEC_S3_ENDPOINT_URL", endpoint)
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="bucket")
        for path in corpus.keys["data"].iterdir():
            client.put_object(Bucket="bucket", Key=f"data/{path.name}", Body=path.read_bytes())
        yield Storage(client, endpoint)
        moto.stop()


def between(corpus, source, out):
    return ["tokenise", source, out, *corpus.words[3:]]


@pytest.mark.slow
def test_tokenise_from_s3_to_s3_gives_the_local_bytes_and_refuses_a_second_run(tmp_path, s3, corpus):
    words = between(corpus, "s3://bucket/data", "s3://bucket/out")
    with paused(words, after_shards(30), tmp_path) as process:
        assert "manifest.json" not in s3.tree("out")
        assert "another tokloom run" in the_error(cli(*words, cwd=tmp_path, status=2).stderr)
        finish(process)
    assert s3.tree("out") == corpus.expected
    assert redone(cli(*words, "--mode", "batch", cwd=tmp_path).stdout) == (0, 30)
    assert s3.tree("out") == corpus.expected


def test_run_takes_its_data_from_s3(tmp_path, s3, corpus):
    for name, data in (("local", corpus.keys["data"]), ("remote", "s3://bucket/data")):
        cli("run", "--preset", "corpus", "--data", data, "--out", name, cwd=tmp_path)
    assert tree(tmp_path / "remote/export/bin").keys() >= {"train.bin", "train.origins"}
    assert tree(tmp_path / "remote/export/bin") == tree(tmp_path / "local/export/bin")


@pytest.mark.slow
def test_a_work_cache_on_s3_is_shared_checked_and_cleaned(tmp_path, s3, captions):
    words = [*captions.words, "-Sruntime.work_dir=s3://bucket/work"]
    cli(*words, cwd=tmp_path)
    damaged = next(name for name in s3.tree("work") if name.endswith("values.npy"))
    s3.client.put_object(Bucket="bucket", Key=f"work/{damaged}", Body=b"damaged")
    assert redone(cli(*words, "-Sruntime.workers=1", "--out", "second", cwd=tmp_path).stdout)[0] == 1
    assert tree(tmp_path / "out") == tree(tmp_path / "second") == captions.expected
    cli("clean", "s3://bucket/work")
    assert s3.tree("work") == {} and len(s3.tree("data")) == 30


def test_a_missing_bucket_gives_one_clear_error_and_is_not_made(tmp_path, s3, corpus, captions):
    for words in (
        between(corpus, "s3://missing/data", "out"),
        between(corpus, corpus.keys["data"], "s3://missing/out"),
        [*captions.words, "-Sruntime.work_dir=s3://missing/work"],
    ):
        assert "s3://missing/" in the_error(cli(*words, cwd=tmp_path, status=2).stderr)
    assert [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]] == ["bucket"]


def test_wrong_or_no_credentials_give_one_clear_error(tmp_path, s3, corpus):
    none = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    s3.check_credentials(True)
    try:
        for words, env in (
            (between(corpus, "s3://bucket/data", "out"), {}),
            (between(corpus, corpus.keys["data"], "s3://bucket/other"), {}),
            (between(corpus, "s3://bucket/data/*.jsonl", "out"), none),
        ):
            error = the_error(cli(*words, cwd=tmp_path, env=env, status=2).stderr)
            assert "s3://bucket/" in error and "credentials" in error
    finally:
        s3.check_credentials(False)


@pytest.mark.parametrize("pattern", ["**", "**/*.jsonl", "*", "a/**", "*/b", "**/b/*", "a/*.jsonl", "[at]*"])
def test_a_glob_on_s3_takes_the_files_that_it_takes_on_a_disk(tmp_path, s3, pattern):
    for name in ("top.jsonl", "a/one.jsonl", "a/b/two.jsonl", "a/b/c/three.jsonl", "d/b/four.jsonl"):
        body = write_jsonl(tmp_path / name, [{"text": name}]).read_bytes()
        s3.client.put_object(Bucket="bucket", Key=f"nested/{name}", Body=body)
    s3.client.put_object(Bucket="bucket", Key="nested/a/", Body=b"")  # a folder, as the console makes one
    local, remote = (
        open_corpus(f"{top}/{pattern}", SourceSettings()) for top in (tmp_path, "s3://bucket/nested")
    )
    assert remote.files == local.files


def test_the_parts_of_a_large_file_are_joined_in_the_bucket(s3):
    path, size = "s3://bucket/joined/train.bin", 5 * 2**20  # the least that S3 takes as a part
    content = random.Random(0).randbytes(2 * size + 10)
    for offset in (2 * size, 0, size):
        with create_part(path, offset, len(content)) as file:
            file.write(content[offset : offset + size])
    join_parts(path, range(0, len(content), size))
    assert s3.tree("joined") == {"train.bin": hashlib.sha256(content).hexdigest()}


@pytest.mark.slow
def test_run_replaces_its_result_on_s3_and_that_loads_from_there(tmp_path, s3, captions):
    words = [*captions.words, "--out", "s3://bucket/photos"]
    s3.client.put_object(Bucket="bucket", Key="photos/notes.txt", Body=b"")
    cli(*words, "-Ssample_size=20", "-Sexport.formats=[parquet]", cwd=tmp_path)
    cli(*words, cwd=tmp_path)
    assert s3.tree("photos") == captions.expected | {"notes.txt": hashlib.sha256().hexdigest()}
    hidden = s3.client.list_objects_v2(Bucket="bucket", Prefix="photos/.")["Contents"]
    assert [item["Key"] for item in hidden] == ["photos/.tokloom/status.json"]
    cli("verify", "s3://bucket/photos")
    cli(*captions.words, cwd=tmp_path)
    remote, local = (tokloom.load(out)[7] for out in ("s3://bucket/photos", tmp_path / "out"))
    assert remote.input_ids.tolist() == local.input_ids.tolist() and remote.origin == local.origin
    assert remote.images[0].values.tobytes() == local.images[0].values.tobytes()
