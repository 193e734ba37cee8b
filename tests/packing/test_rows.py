import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokloom
from tokloom import UserError, pack

STRATEGIES = ["pad", "fixed", "greedy", "binpack", "balanced", "best"]
checked = settings(derandomize=True, deadline=None, max_examples=150)


@st.composite
def problems(draw):
    max_len, max_images = draw(st.integers(1, 60)), draw(st.integers(1, 5))
    example = st.tuples(st.integers(0, max_len), st.integers(0, draw(st.integers(0, max_images))))
    examples = draw(st.lists(example, max_size=40))
    return [length for length, _ in examples], [count for _, count in examples], max_len, max_images


def rows_of(problem, strategy):
    lengths, images, max_len, max_images = problem
    return pack(lengths, max_len, strategy, images=images, max_images=max_images)


def fits(row, problem):
    lengths, images, max_len, max_images = problem
    return sum(lengths[i] for i in row) <= max_len and sum(images[i] for i in row) <= max_images


def assert_valid(rows, problem):
    assert sorted(index for row in rows for index in row) == list(range(len(problem[0])))
    assert all(row and fits(row, problem) for row in rows)


def test_the_worked_example():
    def packed(strategy):
        return [[index + 1 for index in row] for row in pack(range(1, 25), 100, strategy)]

    assert packed("greedy") == [[*range(1, 14)], [*range(14, 20)], [*range(20, 24)], [24]]
    assert packed("binpack") == [
        [24, 23, 22, 21, 10],
        [20, 19, 18, 17, 16, 9, 1],
        [15, 14, 13, 12, 11, 8, 7, 6, 5, 4, 3, 2],
    ]


@checked
@given(problems())
def test_every_example_is_in_one_row_within_both_budgets(problem):
    for strategy in STRATEGIES:
        assert_valid(rows_of(problem, strategy), problem)
    assert len(rows_of(problem, "best")) <= len(rows_of(problem, "binpack"))


@checked
@given(problems())
def test_binpack_is_first_fit_decreasing_and_greedy_is_next_fit(problem):
    lengths, images, _, max_images = problem
    first_fit, next_fit = [], []
    for index in sorted(
        range(len(lengths)), key=lambda i: (-lengths[i], -images[i] * (sum(images) > max_images))
    ):
        row = next((row for row in first_fit if fits([*row, index], problem)), None)
        first_fit.append([index]) if row is None else row.append(index)
    for index in range(len(lengths)):
        if not next_fit or not fits([*next_fit[-1], index], problem):
            next_fit.append([])
        next_fit[-1].append(index)
    assert rows_of(problem, "binpack") == first_fit
    assert rows_of(problem, "greedy") == next_fit


@checked
@given(st.lists(st.integers(1, 50), min_size=1, max_size=60))
def test_balanced_puts_the_longest_into_the_emptiest_row(lengths):
    rows = pack(lengths, 100, "balanced")
    loads = [0] * -(-sum(lengths) // 100)
    for length in sorted(lengths, reverse=True):
        if min(loads) + length > 100:
            loads.append(0)
        loads[loads.index(min(loads))] += length
    assert sorted(sum(lengths[i] for i in row) for row in rows) == sorted(loads)


def test_balanced_evens_out_images():
    images = [1, 0] * 20
    assert [sum(images[i] for i in row) for row in pack([10] * 40, 100, "balanced", images=images)] == [5] * 4


@pytest.mark.parametrize(("median", "sigma"), [(300, 1), (500, 0.5)])
def test_best_comes_within_a_twentieth_of_a_percent_of_the_bound(median, sigma):
    lengths = np.random.default_rng(1).lognormal(np.log(median), sigma, 200_000).clip(1, 2048).astype(int)
    rows = pack(lengths, 2048)
    assert np.array_equal(np.sort(rows.values), np.arange(len(lengths)))
    assert np.add.reduceat(lengths[rows.values], rows.offsets[:-1]).max() <= 2048
    assert len(rows) <= np.ceil(lengths.sum() / 2048) * 1.0005


def test_best_finds_the_optimum_of_johnsons_worst_case_for_first_fit():
    lengths = [520] * 600 + [272] * 600 + [264] * 600 + [240] * 1200
    assert (len(pack(lengths, 1024, "binpack")), len(pack(lengths, 1024))) == (1100, 900)


def test_best_recovers_rows_that_were_cut_into_three():
    cuts = np.random.default_rng(0).integers(560, 760, (4000, 2))
    lengths = [*cuts.ravel().tolist(), *(2048 - cuts.sum(axis=1)).tolist()]
    rows = pack(lengths, 2048)
    assert_valid(rows, (lengths, [0] * len(lengths), 2048, 1))
    assert len(rows) < 4000 * 1.04 < len(pack(lengths, 2048, "binpack"))


@pytest.mark.parametrize("seed", range(6))
def test_bests_later_searches_keep_to_both_budgets(seed):
    random = np.random.default_rng(seed)
    max_len = (7, 100, 2048)[seed % 3]
    lengths = (random.normal(0.36, 0.12, 3000) * max_len).clip(0, max_len).astype(int).tolist()
    problem = lengths, random.integers(0, 1 + 2 * (seed % 2), 3000).tolist(), max_len, 3
    assert_valid(rows := rows_of(problem, "best"), problem)
    assert len(rows) <= len(rows_of(problem, "binpack"))


def test_best_fills_both_budgets_when_both_are_tight():
    random = np.random.default_rng(0)
    images = random.choice(4, 20_000, p=[0.3, 0.5, 0.15, 0.05])
    # An example near max_len would waste its row's image slots, which puts the bound out of reach.
    lengths = (random.lognormal(5, 0.9, 20_000) + 64 * images).clip(1, 1400).astype(int)
    bound = max(lengths.sum() / 2048, images.sum() / 7)
    assert len(pack(lengths, 2048, images=images, max_images=7)) < bound * 1.01


def test_rows_read_like_a_list_of_lists():
    rows, lists = pack([2, 2, 4, 1, 3], 4, "greedy"), [[0, 1], [2], [3, 4]]
    assert rows == lists and lists == rows and rows != lists[:2] and rows != 3
    assert [rows[i] for i in range(-3, 3)] == lists * 2
    assert (rows[1:], rows[::-2], rows[5:]) == (lists[1:], lists[::-2], [])
    assert type(rows[0][0]) is int
    assert pickle.loads(pickle.dumps(rows)) == rows
    assert repr(rows) == "Rows([[0, 1], [2], [3, 4]], 3 rows)"
    assert len(repr(pack([1] * 10_000, 100))) < 150
    with pytest.raises(IndexError):
        rows[3]


@pytest.mark.parametrize("lengths", [(200, 100, 100), np.uint8([200, 100, 100]), iter([200, 100, 100])])
def test_any_sequence_of_integers_will_do(lengths):
    assert pack(lengths, np.int16(300), "greedy") == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": [3, 11]}, r"lengths\[1\] is 11, more than max_len 10"),
        ({"lengths": [3, -1]}, r"lengths\[1\] is -1"),
        ({"lengths": [1.5]}, "integers"),
        ({"lengths": [[1, 2], [3]]}, "flat sequence"),
        ({"lengths": 5}, "flat sequence"),
        ({"max_len": 0}, "max_len is 0"),
        ({"max_len": 2.5}, "max_len is 2.5"),
        ({"strategy": "binpak"}, "did you mean binpack"),
        ({"strategy": "concat"}, "use greedy"),
        ({"max_images": 2}, "needs images"),
        ({"images": [1, 1]}, "one for each"),
        ({"images": [3], "max_images": 2}, r"images\[0\] is 3, more than max_images 2"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        tokloom.pack(**{"lengths": [1], "max_len": 10, **arguments})


def test_packing_imports_nothing_heavy():
    code = "import sys, tokloom; tokloom.pack, tokloom.pack_stream; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "numba", "scipy", "pyarrow", "transformers"} & set(modules.split())
