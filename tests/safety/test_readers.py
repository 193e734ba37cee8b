"""A reader sees one whole result or a clear error, and one result never changes another."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest

import tokloom
from tests.runs import command, tree, write_jsonl, write_photo
from tests.safety.support import EOS, run


def texts(word, count=3000):
    """Several shards, each too large to be read instead of mapped."""
    return [f"{word} {number} " + "x" * 900 for number in range(count)]


def build(tokenizer, word, out="out"):
    write_jsonl(Path("data/texts.jsonl"), [{"text": text} for text in texts(word)])
    run(tokenizer, "sample.val_share=0", "export.formats=[]", out=out)


def copy_in_place(source, target):
    """As `dvc checkout` does it: file by file, with the manifests not first."""
    for path in Path(source).rglob("0*"):
        (old := Path(target, path.relative_to(source))).unlink(missing_ok=True)
        shutil.copy2(path, old)


@pytest.mark.parametrize("how", ["rerun", "rename", "checkout"])
def test_an_open_data_set_gives_its_own_examples_or_an_error(byte_tokenizer, how):
    build(byte_tokenizer, "new", "other")
    build(byte_tokenizer, "old")
    examples = tokloom.load("out")
    in_a_worker, _ = pickle.loads(pickle.dumps(examples)), examples[0]
    if how == "rerun":
        build(byte_tokenizer, "new")
    elif how == "rename":
        os.rename("out", "gone"), os.rename("other", "out")
    else:
        copy_in_place("other", "out")
    for reader in (examples, in_a_worker):
        with pytest.raises(Exception, match=r"replaced or removed after it was opened|dvc checkout"):
            for example, text in zip(reader, texts("old"), strict=True):
                assert example.input_ids.tolist() == [*text.encode(), EOS]


def test_an_open_loader_goes_on_through_a_rerun_that_changes_nothing(byte_tokenizer):
    build(byte_tokenizer, "old")
    batches = iter(tokloom.loader("out", batch_size=64, shuffle=False, trim=True))
    ids = next(batches)["input_ids"].flatten().tolist()
    build(byte_tokenizer, "old")
    ids += [token for batch in batches for token in batch["input_ids"].flatten().tolist()]
    wanted = [token for text in texts("old") for token in (*text.encode(), EOS)]
    assert ids[: len(wanted)] == wanted


def test_editing_one_result_changes_no_other_result(byte_tokenizer):
    write_photo(Path("data/a.png"), 0)
    write_jsonl(Path("data/captions.jsonl"), [{"image": "a.png", "text": "Noise."}])
    for out in ("one", "two"):
        run(byte_tokenizer, preset="captions", out=out)
    others = tree("two"), tree("one/export")
    for path in [*Path("one").glob("*/0*"), *Path("one").glob("sample/*/0*"), *Path("one").glob("*.npy")]:
        path.chmod(0o644)
        with open(path, "r+b") as file:
            file.write(b"edited")
    assert (tree("two"), tree("one/export")) == others
    run(byte_tokenizer, preset="captions", out="three")
    assert tree("three") == tree("two"), "the work cache gave back an edited file"


def test_a_shard_shares_its_bytes_with_the_work_cache_and_with_no_other_result(byte_tokenizer):
    write_photo(Path("data/a.png"), 0)
    write_jsonl(Path("data/captions.jsonl"), [{"image": "a.png", "text": "Noise."}])
    for out in ("one", "two"):
        run(byte_tokenizer, preset="captions", out=out)
    one, two = (Path(out, "encode/00000.values.npy") for out in ("one", "two"))
    assert any(map(one.samefile, Path(".work").glob("shards/*/values.npy")))
    assert (one.stat().st_nlink, two.stat().st_nlink) == (2, 1)
    assert not one.stat().st_mode & 0o222


MANY = """
import resource, tokloom
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
opened = [tokloom.load("out") for _ in range(12)]
print(sum(len(examples[at].input_ids) > 900 for at in range(0, 3000, 50) for examples in opened))
"""


def test_many_open_data_sets_hold_no_file_descriptors(byte_tokenizer):
    build(byte_tokenizer, "old")
    assert command(sys.executable, "-c", MANY).stdout == "720\n"
