import threading
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.packing.test_rows import STRATEGIES, assert_valid, problems
from tokloom import UserError, pack, pack_stream


def producers():
    return [thread for thread in threading.enumerate() if thread.name == "tokloom.pack_stream"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(problems(), st.sampled_from(STRATEGIES), st.integers(1, 20))
def test_every_item_is_in_one_row_with_or_without_the_thread(problem, strategy, size):
    lengths, images, max_len, max_images = problem
    options = {"length": lengths.__getitem__, "images": images.__getitem__, "max_images": max_images}
    threaded, plain = (
        list(
            pack_stream(
                range(len(lengths)), max_len, strategy=strategy, buffer_size=size, prefetch=n, **options
            )
        )
        for n in (1, 0)
    )
    assert_valid(threaded, problem)
    assert threaded == plain


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: [7] * n,
        lambda n: np.ones(n),
        lambda n: {"input_ids": [7] * n},
        lambda n: {"input_ids": np.ones((1, n))},
        lambda n: SimpleNamespace(input_ids=[7] * n),
    ],
)
def test_the_usual_items_need_no_length_function(make):
    assert [len(row) for row in pack_stream(map(make, [4, 6, 7]), 10, strategy="greedy")] == [2, 1]


def test_images_are_counted_where_an_item_has_them():
    items = [
        {"input_ids": [1], "images": ["a", "b"]},
        {"input_ids": [1]},
        {"input_ids": [1], "images": ["c"]},
    ]
    assert list(pack_stream(items, 10, strategy="greedy", max_images=2)) == [items[:2], items[2:]]


def test_carrying_rows_over_hides_the_buffers_borders():
    lengths = np.random.default_rng(0).lognormal(5.7, 1, 5000).clip(1, 2048).astype(int).tolist()
    greedy = [[lengths[index] for index in row] for row in pack(lengths, 2048, "greedy")]
    assert list(pack_stream(lengths, 2048, strategy="greedy", buffer_size=64)) == greedy
    assert len(list(pack_stream(lengths, 2048, buffer_size=64))) < sum(lengths) / 2048 * 1.01


def test_an_item_that_fits_with_nothing_does_not_starve():
    rows = pack_stream(count(), 10, buffer_size=10, length=lambda number: 5 if number else 7)
    assert [0] in islice(rows, 8 * 5)
    rows.close()


def test_the_producer_runs_ahead_but_not_far_and_stops_on_closing():
    read, ahead = [], threading.Event()

    def endless():
        for number in count(1):
            read.append(number)
            if number == 300:
                ahead.set()
            yield 10

    rows = pack_stream(endless(), 10, buffer_size=100, prefetch=1)
    assert next(rows) == [10]
    assert ahead.wait(30)
    rows.close()
    assert len(read) == 300
    assert not producers()


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_the_sources_error_reaches_the_consumer(error):
    def failing():
        yield from [5] * 25
        raise error("gone")

    with pytest.raises(error, match="gone"):
        list(pack_stream(failing(), 10, buffer_size=10))
    assert not producers()


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([0] * 11, "item 1: length 11 is more than max_len 10"),
        ("some text", "item 1: cannot tell its length"),
        ({"ids": [1]}, "pass length="),
        (np.ones((2, 3)), "pass length="),
        ({"input_ids": [1], "images": 3}, "images 3 is more than max_images 2"),
    ],
)
def test_a_bad_item_is_named(item, message):
    with pytest.raises(UserError, match=message):
        list(pack_stream([[1], item], 10, max_images=2))


@pytest.mark.parametrize(
    "option", [{"buffer_size": 0}, {"prefetch": -1}, {"length": "ids"}, {"strategy": "x"}]
)
def test_a_bad_option_is_refused_at_the_call(option):
    with pytest.raises(UserError, match=next(iter(option))):
        pack_stream([], 10, **option)
