import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.vbpe import brute_force
from tokloom import UserError, VisualBPE
from tokloom.pipeline import vbpe as stage
from tokloom.pipeline.encode import encode
from tokloom.pipeline.run import Run
from tokloom.pipeline.sample import sample
from tokloom.pipeline.settings import build_settings
from tokloom.store.store import Store
from tokloom.vbpe import shards

SMALL = {"image_max_len": 16, "encode": {"codebook_size": 3}, "sample": {"val_share": 0.25}}


def run_stages(data, base=SMALL, workers=1, **vbpe):
    """The vbpe stage's summary; the stores are in `out`."""
    keys = {"data": str(data), "source": ".", "vbpe": vbpe, "runtime": {"workers": workers}}
    with Run.open(build_settings("vbpe", [base, keys]), Path("out")) as run:
        sample(run)
        encode(run)
        return stage.vbpe(run)


def stored(side=4):
    """Each image's grid, its split and its tokens."""
    images, merged = Store("out/sample/images"), Store("out/vbpe")
    tables = (images.read(shard, "images.arrow") for shard in range(len(images.shards)))
    splits = np.concatenate([table["split"] for table in tables])
    tokens = [merged.entry(at, "tokens").tolist() for at in range(len(merged))]
    return Store("out/encode").column("values").reshape(-1, side, side), splits, tokens


@pytest.mark.parametrize("method", ["spatial", "being"])
def test_merges_come_from_the_training_split_and_reach_every_image(pictures, method):
    run_stages(pictures, num_merges=8, method=method)
    grids, splits, tokens = stored()
    merges = brute_force.TRAIN[method](grids[splits == 0], 8, 3)
    assert json.loads(Path("out/vbpe/merges.json").read_text())["merges"] == list(map(list, merges))
    assert tokens == [brute_force.ENCODE[method](grid, merges, 3) for grid in grids]

    def mean(split, count):
        return np.mean(
            [len(brute_force.ENCODE[method](grid, merges[:count], 3)) for grid in grids[splits == split]]
        )

    meta = Store("out/vbpe").meta
    assert meta["curve"] == [[count, pytest.approx(mean(0, count), abs=0.01)] for count in range(9)]
    assert meta["compression"] == pytest.approx({"train": mean(0, 8) / 16, "val": mean(1, 8) / 16}, abs=1e-4)


def test_a_second_run_learns_and_merges_nothing(pictures, monkeypatch):
    run_stages(pictures, num_merges=8)
    first = Store("out/vbpe").digest
    monkeypatch.delattr(VisualBPE, "train")
    monkeypatch.delattr(VisualBPE, "encode")
    run_stages(pictures, num_merges=8)
    assert Store("out/vbpe").digest == first


def test_workers_merge_and_count_as_the_main_process_does(pictures, monkeypatch):
    run_stages(pictures, num_merges=8)
    alone = Store("out/vbpe").digest
    monkeypatch.setattr(stage, "FEW_IMAGES", 0)
    shutil.rmtree(".work")
    assert "reused 0 of" in run_stages(pictures, workers=2, num_merges=8)
    assert Store("out/vbpe").digest == alone
    assert not list(Path("out/vbpe").glob("*counts*"))


def test_training_takes_a_bounded_sample(pictures, monkeypatch):
    monkeypatch.setattr(shards, "TRAINING_CODES", 16)
    summary = run_stages(pictures, num_merges=100)
    grids, splits, _ = stored()
    merges = list(VisualBPE.load("out/vbpe/merges.json").merges)
    assert merges in [brute_force.spatial_train([grid], 100, 3) for grid in grids[splits == 0]]
    assert "the pairs ran out" in summary


def test_without_merges_there_is_only_a_manifest(pictures):
    run_stages(pictures, num_merges=0)
    assert [path.name for path in Path("out/vbpe").iterdir()] == ["manifest.json"]
    assert Store("out/vbpe").meta == {"merges": 0, "inputs": {"encode": Store("out/encode").digest}}


def test_saved_merges_are_applied_if_they_fit_the_codebook(pictures):
    Path("m.pkl").write_bytes(pickle.dumps([((0, 1), 3), ((2, 3), 4)]))
    run_stages(pictures, merges="m.pkl")
    grids, _, tokens = stored()
    assert tokens == [brute_force.being_encode(grid, [(0, 1), (2, 3)], 3) for grid in grids]
    Path("m.pkl").write_bytes(pickle.dumps([((0, 1), 8192)]))
    with pytest.raises(UserError, match="trained on 8,192 codes, but the encoder has 3"):
        run_stages(pictures, merges="m.pkl")


def test_every_photo_decodes_to_its_codes(either):
    run_stages(either.path("images", "flickr8k/Images"), {"encode": {"codebook_size": 64}}, num_merges=2048)
    grids, _, tokens = stored(32)
    model = VisualBPE.load("out/vbpe/merges.json")
    assert len(grids) == either.value(14, 323) and max(map(len, tokens)) < 1024
    assert np.array_equal([model.decode(own, (32, 32)) for own in tokens], grids)
