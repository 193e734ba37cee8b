"""The encode stage, on an image list written here."""

import hashlib
import shutil

import msgspec
import numpy as np
import pyarrow as pa
import pytest
import transformers
from PIL import Image

from tests.vision.support import assert_same, noise, saved
from tokloom.core.errors import UserError
from tokloom.core.settings import Settings
from tokloom.media.image import shards
from tokloom.media.image.encoders import encoder_of
from tokloom.media.image.encoding import Encoding
from tokloom.pipeline.encode import encode
from tokloom.pipeline.run import Run
from tokloom.store.record import IMAGES
from tokloom.store.store import Store
from tokloom.store.writer import StoreWriter

FILES = [saved(noise(100 + 30 * number, 90, number)) for number in range(6)]


@pytest.fixture
def stage(tmp_path):
    """Lists the files two to a shard, encodes them, and returns the summary, the store and its encoding."""

    def run(contents=FILES, *, splits=None, prefix="", edit=None, workers=1, cache="work", **settings):
        rows = []
        for number, content in enumerate(contents):
            path = tmp_path / f"{prefix}{number}.png"
            path.write_bytes(content)
            fields = (hashlib.sha256(content).hexdigest(), splits[number] if splits else 0, path.name)
            rows.append(dict(zip(IMAGES.names, (*fields, *Image.open(path).size), strict=True)))
        with StoreWriter.replace(tmp_path / "out/sample/images", "sample/images") as writer:
            for start in range(0, len(rows), 2):
                table = pa.Table.from_pylist(rows[start : start + 2], IMAGES)
                writer.write_shard(len(table), {"images.arrow": table})
        if edit:
            edit(tmp_path / "1.png")
        runtime = {"workers": workers, "work_dir": str(tmp_path / cache)}
        with Run.open(
            msgspec.convert({**settings, "runtime": runtime}, Settings), tmp_path / "out", tmp_path
        ) as job:
            summary = encode(job)
        store = Store(tmp_path / "out/encode")
        return summary, store, msgspec.convert(store.meta["encoding"], Encoding | None)

    return run


def official():
    processor = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 3136, "longest_edge": 196 * 256})
    return dict(processor(images=[noise(100 + 30 * number, 90, number) for number in range(6)]))


def test_the_store_holds_each_images_official_patches(stage):
    _, store, encoding = stage()
    entries = [(store.entry(number, "values"), grid) for number, grid in enumerate(store.column("grid"))]
    assert_same(encoder_of(encoding).collate([entries]), official())
    assert store.column("tokens").tolist() == (official()["image_grid_thw"].prod(axis=1) // 4).tolist()


def test_a_lazy_store_holds_only_sizes_and_remakes_the_same(stage):
    _, store, encoding = stage(encode={"lazy": True})
    entries = [
        (encoder_of(encoding).encode(file).ravel(), grid)
        for file, grid in zip(FILES, store.column("grid"), strict=True)
    ]
    assert_same(encoder_of(encoding).collate([entries]), official())
    assert store.shards[0].files.keys() == {"grid.npy", "tokens.npy"}


def test_only_changed_images_or_a_changed_encoding_are_redone(stage):
    digest = stage()[1].digest
    assert stage(workers=2, cache="other", batch_size=5, seed=1)[1].digest == digest
    assert "reused 3 of 3" in stage(prefix="moved", splits=[1] * 6, batch_size=5, text_max_len=9)[0]
    assert "reused 2 of 3" in stage([*FILES[:5], saved(noise(9, 9))])[0]
    assert "reused 0 of 3" in stage(image_max_len=64)[0]


@pytest.mark.parametrize("edit", [lambda path: path.write_bytes(FILES[0]), lambda path: path.unlink()])
def test_an_image_that_changed_since_sampling_stops_the_run(stage, edit):
    with pytest.raises(UserError, match=r"1\.png: the data changed"):
        stage(edit=edit)


def test_an_image_that_cannot_be_decoded_is_stored_empty_with_its_reason(stage):
    _, store, _ = stage([*FILES[:2], FILES[2][:500], FILES[3]])
    assert list(store.failures()) == [2]
    assert store.failures()[2].startswith("truncated image")
    assert [len(store.entry(number, "values")) for number in (2, 3)] == [0, 84 * 196 * 3]
    assert store.column("tokens")[2] == 0


def test_without_images_no_model_is_looked_for(stage):
    summary, store, _ = stage([], encode={"encoder": "features", "model": "./absent"})
    assert (summary, len(store)) == ("", 0)


def test_the_codebook_is_fitted_on_the_training_split_alone(stage):
    images = [noise(32, 32, seed) for seed in range(3)]
    settings = {"image_max_len": 16, "encode": {"encoder": "codes", "codebook_size": 64}}
    _, store, encoding = stage(list(map(saved, images)), splits=[0, 1, 0], **settings)
    rebuilt = [
        encoder_of(encoding).picture(store.entry(n, "values"), (1, 4, 4), store.array("codebook.npy"))
        for n in range(3)
    ]
    assert [np.array_equal(*pair) for pair in zip(rebuilt, images, strict=True)] == [True, False, True]
    assert "reused 3 of 3" in stage(list(map(saved, images)), splits=[0, 2, 0], **settings)[0]
    with pytest.raises(UserError, match="no image is in the training split"):
        stage(splits=[2] * 6, **settings)


def test_a_model_is_known_by_its_bytes_and_loaded_only_on_a_miss(stage, tiny, tmp_path, monkeypatch):
    _, store, _ = stage(encode={"encoder": "features", "model": tiny("clip")})
    tower = transformers.CLIPModel.from_pretrained(tiny("clip")).vision_model
    assert store.meta["frozen_parameters"] == sum(parameter.numel() for parameter in tower.parameters())
    monkeypatch.delattr(shards, "load_tower")
    moved = shutil.copytree(tiny("clip"), tmp_path / "moved")
    assert stage(encode={"encoder": "features", "model": str(moved)})[1].digest == store.digest
