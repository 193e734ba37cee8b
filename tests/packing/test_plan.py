import tracemalloc
from itertools import pairwise
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokloom.core.errors import UserError
from tokloom.core.settings import Strategy
from tokloom.packing.mix import mix
from tokloom.packing.plan import plan, widths
from tokloom.store.arrays import Ragged, offsets_of

# An example is a list of parts that cannot be cut: 0 is a text token, and n an image of n tokens.
examples = st.lists(st.lists(st.sampled_from([0, 0, 0, 0, 1, 3, 7]), max_size=12), max_size=10)
checked = settings(derandomize=True, deadline=None, max_examples=200)


def edges(example):
    return offsets_of([part or 1 for part in example]).tolist()


def planned(examples, strategy, max_len, max_images, overflow):
    spans = [[span for span, part in zip(pairwise(edges(e)), e, strict=True) if part] for e in examples]
    values = np.array([span for own in spans for span in own], np.int64).reshape(-1, 2)
    result = plan(
        np.array([edges(example)[-1] for example in examples], np.int64),
        Ragged(values, offsets_of([len(own) for own in spans])),
        strategy=strategy,
        max_len=max_len,
        max_images=max_images,
        overflow=overflow,
    )
    assert (result.offsets[0], result.offsets[-1]) == (0, len(result.pieces))
    return [result.pieces[start:stop].tolist() for start, stop in pairwise(result.offsets)], result.dropped


def parts_of(row, examples):
    """Raises if a piece starts or stops inside an image."""
    return [
        part
        for number, start, stop in row
        for part in examples[number][
            edges(examples[number]).index(start) : edges(examples[number]).index(stop)
        ]
    ]


def fits(parts, max_len, max_images):
    return edges(parts)[-1] <= max_len and sum(map(bool, parts)) <= (max_images or len(parts))


@checked
@given(examples, st.integers(1, 20), st.none() | st.integers(1, 3), st.sampled_from(["drop", "split"]))
def test_every_token_is_in_one_row_or_dropped_and_no_image_is_split(examples, max_len, max_images, overflow):
    whole = [fits(example, max_len, max_images) for example in examples]
    usable = whole if overflow == "drop" else [max(example, default=0) <= max_len for example in examples]
    for strategy in get_args(Strategy):
        rows, dropped = planned(examples, strategy, max_len, max_images, overflow)
        assert list(dropped) == [number for number, ok in enumerate(usable) if not ok]
        assert all(row and fits(parts_of(row, examples), max_len, max_images) for row in rows)
        pieces = [piece for row in rows for piece in row]
        for number, example in enumerate(examples):
            own = sorted(piece for piece in pieces if piece[0] == number)
            assert bool(own) == usable[number]
            if own:
                assert [0] + [stop for *_, stop in own] == [start for _, start, _ in own] + edges(example)[
                    -1:
                ]
                assert len(own) == 1 or strategy == "concat" or not whole[number]
        if strategy in ("pad", "fixed", "greedy", "concat"):
            assert pieces == sorted(pieces)
        if strategy in ("pad", "fixed"):
            assert len(rows) == len(pieces)


@checked
@given(examples, st.integers(7, 20), st.none() | st.integers(1, 3))
def test_concat_ends_a_row_only_when_the_next_part_does_not_fit(examples, max_len, max_images):
    expected = [[]] if examples else []
    for part in (part for example in examples for part in example):
        if not fits([*expected[-1], part], max_len, max_images):
            expected.append([])
        expected[-1].append(part)
    rows, _ = planned(examples, "concat", max_len, max_images, "split")
    assert [parts_of(row, examples) for row in rows] == expected


@pytest.mark.parametrize("strategy", ["concat", "best"])
def test_a_large_plan_holds_every_token_once_in_under_32_bytes_an_example(strategy):
    lengths = np.random.default_rng(0).lognormal(np.log(300), 1, 500_000).astype(np.int64) + 1
    spans = Ragged(np.empty((0, 2), np.int64), np.zeros(len(lengths) + 1, np.int64))
    tracemalloc.start()
    try:
        pieces, *_ = plan(lengths, spans, strategy=strategy, max_len=2048, max_images=None, overflow="split")
        assert tracemalloc.get_traced_memory()[1] < 32 * len(lengths)
    finally:
        tracemalloc.stop()
    assert np.array_equal(np.bincount(pieces[:, 0], pieces[:, 2] - pieces[:, 1]), lengths)


def test_an_example_too_long_for_int32_is_cut_exactly():
    spans, most = Ragged(np.empty((0, 2)), np.zeros(2, np.int64)), 2**31 - 1
    result = plan(
        np.array([2**32]), spans, strategy="concat", max_len=most, max_images=None, overflow="split"
    )
    assert result.pieces.tolist() == [[0, 0, most], [0, most, 2 * most], [0, 2 * most, 2**32]]


def test_each_drop_has_its_reason():
    assert planned([[0] * 11, [1, 1, 1], [0], [0, 12]], "best", 10, 2, "drop")[1] == {
        0: "longer than pack.max_len: 11 tokens",
        1: "more images than pack.max_images: 3 images",
        3: "an image or clip longer than pack.max_len: 12 tokens",
    }


def test_only_pad_narrows_rows_to_their_batch():
    lengths = np.array([3, 5, 2, 1, 7])
    assert widths(lengths, "pad", 2, 10).tolist() == [5, 5, 2, 2, 7]
    assert widths(lengths, "best", 2, 10).tolist() == [10] * 5
    assert widths(lengths[:0], "pad", 2, 10).tolist() == []


@pytest.fixture
def corpus():
    sources = np.repeat([0, 1, 2], [5000, 300, 1000])
    return np.random.default_rng(0).integers(1, 100, len(sources)) * (1 + sources), sources


def test_mix_gives_each_source_its_share_all_along_the_stream(corpus):
    lengths, sources = corpus
    chosen = mix(lengths, sources, [1, 3, 0], 7)
    assert lengths[chosen].sum() == pytest.approx(lengths.sum(), abs=int(lengths.max()))
    for part in np.array_split(chosen, 10):
        shares = np.bincount(sources[part], lengths[part], 3) / lengths[part].sum()
        assert shares == pytest.approx([0.25, 0.75, 0], abs=0.01)


def test_mix_repeats_whole_passes_before_any_example_again(corpus):
    lengths, sources = corpus
    uses = np.bincount(mix(lengths, sources, [1, 1, 1], 7), minlength=len(lengths))
    assert [np.ptp(uses[sources == source]) for source in range(3)] == [1, 1, 1]
    natural = np.bincount(sources, lengths).tolist()
    assert sorted(mix(lengths, sources, natural, 7)) == list(range(len(lengths)))


def test_the_seed_alone_decides_the_mix(corpus):
    first, again, other = (mix(*corpus, [1, 1, 1], seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_a_source_that_a_split_lacks_gives_up_its_share():
    assert mix(np.array([4, 5]), np.array([1, 1]), [0.9, 0.1], 0).tolist() == [0, 1]
    assert mix(np.array([], int), np.array([], int), [1, 1], 0).tolist() == []
    with pytest.raises(UserError, match="no share for source 2"):
        mix(np.array([4]), np.array([1]), [1], 0)
