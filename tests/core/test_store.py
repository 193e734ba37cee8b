import hashlib
import itertools
import json
import pickle
import sys

import numpy as np
import pytest

from tokloom import UserError
from tokloom.core.errors import DamagedError
from tokloom.store.arrays import Ragged
from tokloom.store.store import Store, read_file
from tokloom.store.writer import StoreWriter

ENTRIES = [[1, 2, 3], [], [4], list(range(50_000)), [5, 6]]


@pytest.fixture
def folder(tmp_path):
    with StoreWriter.replace(tmp_path / "store", "test") as writer:
        for part in (ENTRIES[:2], [], ENTRIES[2:]):
            writer.write_shard(len(part), Ragged.of(part, np.uint16).files("ids"))
    return tmp_path / "store"


def test_entries_read_back_across_shards_and_after_pickling(folder):
    store = pickle.loads(pickle.dumps(Store(folder)))
    assert [store.entry(at, "ids").tolist() for at in range(len(store))] == ENTRIES


def test_plain_numpy_and_json_read_a_store(folder):
    shard = json.loads((folder / "manifest.json").read_text())["shards"][2]
    assert np.load(folder / "00002.ids.npy", allow_pickle=False)[:2].tolist() == [4, 0]
    assert (
        shard["files"]["ids.npy"]["sha256"]
        == hashlib.sha256((folder / "00002.ids.npy").read_bytes()).hexdigest()
    )


def test_a_store_whose_writing_failed_is_no_store_and_leaves_the_earlier_one(folder, tmp_path):
    for target in (folder, tmp_path / "new"):
        with pytest.raises(ZeroDivisionError), StoreWriter.replace(target, "test") as writer:
            writer.write_shard(1, Ragged.of([[1]], np.uint16).files("ids"))
            raise ZeroDivisionError
    assert Store(folder).entry(0, "ids").tolist() == ENTRIES[0]
    with pytest.raises(UserError, match="not a finished result"):
        Store(tmp_path / "new")


@pytest.mark.parametrize(
    ("old", "new", "error", "words"),
    [
        ('"format_version": 2', '"format_version": 3', UserError, "upgrade tokloom"),
        ('"entries": 2', '"entries": 3', DamagedError, "changed since it was written"),
    ],
)
def test_a_newer_or_edited_manifest_is_refused(folder, old, new, error, words):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(error, match=words):
        Store(folder)


def test_a_file_may_be_evicted_by_another_thread_at_any_point_of_a_read(tmp_path, monkeypatch):
    """A loader's pinning thread reads the image store while its owner may read it too."""
    with StoreWriter.replace(tmp_path / "store", "tokenise") as writer:
        for shard in range(2):
            writer.write_shard(1, {"ids.npy": np.array([shard])})
    monkeypatch.setattr("tokloom.store.store.MAPPED_FILES", 1)
    store = Store(tmp_path / "store")

    def switch_at(step):
        steps = itertools.count()

        def trace(frame, event, argument):
            if frame.f_globals["__name__"] != Store.__module__:
                return None
            if next(steps) == step:
                store.read(1, "ids.npy")
            return trace

        return trace

    earlier = sys.gettrace()
    for step in range(50):
        store.read(0, "ids.npy")
        sys.settrace(switch_at(step))
        try:
            ids = store.read(0, "ids.npy")
        finally:
            sys.settrace(earlier)
        assert ids.tolist() == [0]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "float16", "float32"])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (0, 3), (2, 3, 4), (40_000, 2)])
def test_an_array_that_numpy_saved_is_read_as_it_was(tmp_path, dtype, shape):
    np.save(tmp_path / "a.npy", array := np.random.default_rng(0).integers(0, 99, shape).astype(dtype))
    np.testing.assert_array_equal(read_file(tmp_path / "a.npy"), array, strict=True)


@pytest.mark.parametrize(
    "damage", [(b"NUMPY", b"NUMPI"), (b"False", b"True "), (b"<i8", b"<z8"), (b"3)", b"4)")]
)
def test_an_array_with_a_damaged_header_is_refused(tmp_path, damage):
    np.save(path := tmp_path / "a.npy", np.zeros((2, 3), np.int64))
    path.write_bytes(path.read_bytes().replace(*damage))
    with pytest.raises(DamagedError, match=r"a\.npy: cannot be read"):
        read_file(path)
