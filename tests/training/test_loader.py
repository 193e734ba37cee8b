"""Order, ranks, resuming and workers."""

import json
import pickle
from itertools import islice

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from hypothesis import given, settings
from hypothesis import strategies as st

import tokloom
from tests.runs import GPT2, SMOLVLM, write_photo
from tests.training.support import ONE_TILE, built, chat, pictured
from tokloom.dataset.worker_transfer import Sender

ROWS = 23
SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 5))  # ranks, and batch size


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One document in each row, known by its first token."""
    rows = [{"text": chr(ord("a") + at) + " word" * (at % 3 + 1)} for at in range(ROWS)]
    return built(
        tmp_path_factory.mktemp("loader"), rows, tokenise__tokenizer=GPT2, pack__strategy="pad"
    ).stores.folder


def names(*batches):
    """The rows that are not fillers."""
    return [row for one in batches for row in one["input_ids"][(one["labels"] != -100).any(1), 0].tolist()]


def order(out, epochs):
    loader = tokloom.loader(out, batch_size=ROWS)
    return [row for _ in range(epochs) for row in names(*loader)]


def ranks(out, count, batch_size, state=None, **options):
    loaders = [
        tokloom.loader(out, batch_size=batch_size, rank=at, world_size=count, **options)
        for at in range(count)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def test_each_epoch_is_another_seeded_order_of_all_rows(out):
    both, plain = order(out, 2), names(*tokloom.loader(out, shuffle=False))
    assert plain == [example.input_ids[0] for example in tokloom.load(out)]
    assert sorted(both[:ROWS]) == sorted(both[ROWS:]) == plain
    assert (
        len({tuple(one) for one in (both[:ROWS], both[ROWS:], plain, names(*tokloom.loader(out, seed=1)))})
        == 4
    )


@settings(max_examples=20, deadline=None, derandomize=True)
@given(SHAPES, st.booleans())
def test_ranks_get_equally_many_batches(out, shape, drop_last):
    loaders = ranks(out, *shape, drop_last=drop_last)
    steps = list(zip(*loaders, strict=True))
    assert {len(loader) for loader in loaders} == {len(steps)}
    kept = ROWS - ROWS % (shape[0] * shape[1]) * drop_last
    assert [row for step in steps for row in names(*step)] == order(out, 1)[:kept]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(SHAPES, st.integers(1, 8)), max_size=4),
    st.sampled_from(["the loader's epoch", "its own saved epoch", "from 0"]),
)
def test_resuming_in_another_shape_neither_skips_nor_repeats(out, stints, style):
    seen, state, saved_epoch = [], None, 0

    def train(loaders):
        first = {"the loader's epoch": loaders[0].epoch, "its own saved epoch": saved_epoch, "from 0": 0}[
            style
        ]
        for epoch in range(first, 3):
            for loader in loaders if style != "the loader's epoch" else ():
                loader.set_epoch(epoch)
            yield from ((epoch, step) for step in zip(*loaders, strict=True))

    for shape, steps in [*stints, ((2, 3), None)]:
        loaders = ranks(out, *shape, state)
        for saved_epoch, step in islice(train(loaders), steps):  # noqa: B007
            seen += names(*step)
            state = loaders[0].state_dict()
            assert all(loader.state_dict() == state for loader in loaders)
    assert seen == order(out, 3)


@pytest.mark.parametrize("persistent", [False, True])
def test_rows_that_workers_read_ahead_are_not_lost(out, persistent):
    options = {"num_workers": 2, "prefetch_factor": 3, "persistent_workers": persistent}
    (loader,) = ranks(out, 1, 4, **options)
    next(iter(loader))
    seen = names(*loader) + names(*islice(loader, 1))
    (loader,) = ranks(out, 1, 3, loader.state_dict(), **options | {"num_workers": 1})
    assert seen + names(*loader) + names(*loader) == order(out, 3)


def test_a_look_at_the_first_batch_costs_no_row_before_or_after_resuming(out):
    (loader,) = ranks(out, 1, 2)
    next(iter(loader))
    seen = names(*islice(loader, 3))
    (loader,) = ranks(out, 1, 2, loader.state_dict())
    next(iter(loader))
    assert seen + names(*loader) == order(out, 1)


def test_an_epoch_can_be_played_again(out):
    loader = tokloom.loader(out)
    first = names(*loader)
    loader.set_epoch(0)
    assert names(*loader) == first


def test_the_rank_comes_from_the_launcher(out, monkeypatch):
    second = names(*ranks(out, 2, 2)[1])
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert names(*tokloom.loader(out)) == second


@pytest.mark.parametrize("count", [1, 2])
def test_accelerate_shares_the_batches_out_and_shuffles_each_epoch(out, count):
    own = (tokloom.loader(out, rank=0, world_size=1, drop_last=True) for _ in range(count))
    loaders = [prepare_data_loader(one, num_processes=count, process_index=at) for at, one in enumerate(own)]
    both, kept = order(out, 2), ROWS - ROWS % (2 * count)
    for epoch in (both[:ROWS], both[ROWS:]):
        assert [row for step in zip(*loaders, strict=True) for row in names(*step)] == epoch[:kept]


def test_a_batch_moves_to_a_device(out):
    batch = next(iter(tokloom.loader(out))).to("meta")
    assert batch.pop("use_cache") is False
    assert {value.device for value in batch.values()} == {torch.device("meta")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"isolation": "masks"}, "did you mean mask"),
        ({"split": "val"}, "no rows in split 'val'; there are some in train"),
        ({"rank": 2, "world_size": 2}, "rank from 0"),
        ({"in_order": False}, "could not be resumed"),
        ({"seed": 1}, "saved with another seed"),
    ],
)
def test_a_mistake_is_refused(out, options, message):
    with pytest.raises(tokloom.UserError, match=message):
        tokloom.loader(out, **options).load_state_dict(tokloom.loader(out).state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_changed_or_missing_lazy_image_reaches_the_caller(tmp_path, workers):
    built(tmp_path, pictured(2), encode__encoder="patches", encode__model=None, encode__lazy=True)
    (batch,) = tokloom.loader(tmp_path / "out", num_workers=workers)
    assert len(batch["image_grid_thw"]) == 3
    write_photo(tmp_path / "data/1.png", 99)
    with pytest.raises(tokloom.UserError, match=r"1\.png: not the image that was sampled"):
        list(tokloom.loader(tmp_path / "out", num_workers=workers))
    (tmp_path / "data/1.png").unlink()
    with pytest.raises(tokloom.UserError, match=r"1\.png.*data="):
        list(tokloom.loader(tmp_path / "out", num_workers=workers))


@pytest.mark.parametrize(
    ("encoder", "context"),
    [
        ({"encode__encoder": "patches", "encode__model": None}, "spawn"),
        ({"model": SMOLVLM}, None),
        ({"model": SMOLVLM, "encode__lazy": True}, None),
    ],
)
def test_workers_give_the_batches_that_one_process_gives(tmp_path, encoder, context):
    built(tmp_path, pictured(7), **ONE_TILE, **encoder, pack__strategy="pad")
    alone = list(tokloom.loader(tmp_path / "out", batch_size=2))
    loader = tokloom.loader(tmp_path / "out", batch_size=2, num_workers=2, multiprocessing_context=context)
    assert any("pixel_values" in batch for batch in alone)
    for wanted, batch in zip(alone, loader, strict=True):
        assert isinstance(batch, tokloom.Batch)
        torch.testing.assert_close(batch, wanted, rtol=0, atol=0)
    assert isinstance(loader.collate_fn([loader.dataset[0]]), tokloom.Batch)


@pytest.mark.parametrize(
    "options",
    [{}, {"mrope": True}, {"isolation": "flash"}, {"isolation": "mask", "mask_dtype": torch.bfloat16}],
)
def test_workers_give_the_same_batches_of_text(out, options):
    alone = tokloom.loader(out, batch_size=5, **options)
    sent = tokloom.loader(out, batch_size=5, num_workers=1, **options)
    for wanted, batch in zip(alone, sent, strict=True):
        assert isinstance(batch, tokloom.Batch)
        torch.testing.assert_close(batch, wanted, rtol=0, atol=0)


def test_a_worker_sends_packed_text_without_shared_memory(tmp_path):
    """Each tensor in shared memory costs more than building the batch."""
    built(tmp_path, [chat(f"Q{at}", "A") for at in range(8)], pack__max_len=100)
    loader = tokloom.loader(tmp_path / "out")
    rows = loader.dataset.rows[:2]
    parcel = Sender(loader.collate_fn, loader.rows.dataset.stores.encoded)(rows)
    assert "cu_seq_lens_q" in parcel.batch and not any(map(torch.is_tensor, parcel.batch.values()))
    torch.testing.assert_close(pickle.loads(pickle.dumps(parcel)), loader.collate_fn(rows))


@pytest.mark.parametrize("token", [2**16 - 1, 2**16, 2**31 - 1, 2**31])
def test_a_worker_sends_an_id_of_any_width_whole(out, token):
    loader = tokloom.loader(out)
    (row,) = rows = loader.dataset.rows[:1]
    row.input_ids[-1] = row.labels[-1] = token
    parcel = Sender(loader.collate_fn, loader.rows.dataset.stores)(rows)
    batch = pickle.loads(pickle.dumps(parcel))
    assert batch["input_ids"].max() == token
    torch.testing.assert_close(batch, loader.collate_fn(rows), rtol=0, atol=0)
