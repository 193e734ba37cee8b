import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.vbpe import brute_force
from tokloom import UserError, VisualBPE

METHODS = ("spatial", "being")
examples = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@st.composite
def grid_sets(draw, side):
    """A codebook's size, and grids of differing shapes. One code makes them flat."""
    size = draw(st.integers(1, 5))
    shapes = draw(st.lists(st.tuples(st.integers(1, side), st.integers(1, side)), min_size=2, max_size=5))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    return size, [rng.integers(0, size, shape) for shape in shapes]


@pytest.mark.parametrize("method", METHODS)
@examples
@given(grid_sets(6), st.integers(0, 40))
def test_merges_and_tokens_equal_the_brute_force(method, drawn, num_merges):
    size, grids = drawn
    model = VisualBPE.train(grids[1:], num_merges, method=method, init_size=size)
    merges = brute_force.TRAIN[method](grids[1:], num_merges, size)
    assert list(model.merges) == merges
    for grid in grids:
        assert model.encode(grid).tolist() == brute_force.ENCODE[method](grid, merges, size)


@examples
@given(grid_sets(40), st.integers(0, 300))
def test_decoding_returns_the_grid(drawn, num_merges):
    size, grids = drawn
    model = VisualBPE.train(grids[1:], num_merges, init_size=size)
    for grid in [*grids, grids[0].T, np.zeros((3, 50), np.uint8), np.zeros((0, 4), int)]:
        assert np.array_equal(model.decode(model.encode(grid), grid.shape), grid)


@examples
@given(grid_sets(6))
def test_regions_are_the_cells_that_each_token_covers(drawn):
    size, grids = drawn
    model = VisualBPE.train(grids, 10, init_size=size)
    regions = model.regions(model.encode(grids[0]), grids[0].shape)
    for index, (_, cells) in enumerate(brute_force.spatial_pieces(grids[0], model.merges, size)):
        assert set(map(tuple, np.argwhere(regions == index).tolist())) == cells


@pytest.mark.parametrize("method", METHODS)
def test_tokens_left_equals_encoding_with_fewer_merges(method):
    grid = np.random.default_rng(0).integers(0, 4, (9, 9))
    model = VisualBPE.train([grid], 20, method=method, init_size=4)
    left = model.tokens_left(np.bincount(model.encode(grid), minlength=model.vocab_size))
    assert left.tolist() == [len(brute_force.ENCODE[method](grid, model.merges[:n], 4)) for n in range(21)]


def test_it_says_so_when_the_pairs_run_out(caplog):
    assert VisualBPE.train([[[0, 0], [0, 0]]], 10**30, init_size=1).merges == ((0, 0, 0, 1), (1, 1, 1, 0))
    assert "ran out after 2 of" in caplog.text


def test_ids_follow_being_vl_ranges():
    model = VisualBPE("being", 8192, ((1, 2),), vocab_pad=128261, vocab_end=140000)
    assert model.ids([0, 8191, 8192]).tolist() == [128261, 136452, 140000]
    with pytest.raises(UserError, match="use 136453 or more"):
        VisualBPE("being", 8192, (), vocab_pad=128261, vocab_end=136448)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros(4, int), r"grid 1: expected the shape \(rows, cols\), not \(4,\)"),
        ([[0, 1], [2]], "grid 1: its rows differ"),
        (np.zeros((2, 2)), "grid 1: expected an integer dtype, not float64"),
        ([[0, 1], [4, 0]], "grid 1: code 4 in row 1, column 0"),
        ([[0, -1]], "grid 1: code -1 in row 0, column 1"),
    ],
)
def test_the_first_bad_grid_is_named(bad, message):
    with pytest.raises(UserError, match=message):
        VisualBPE.train([[[0]], bad, [[9]]], 1, init_size=4)


@pytest.mark.parametrize(
    ("tokens", "shape"), [([2], (2, 1)), ([2], (1, 3)), ([2, 0], (1, 2)), ([3], (1, 1)), ([-1], (1, 1))]
)
def test_tokens_that_do_not_tile_the_shape_are_refused(tokens, shape):
    with pytest.raises(UserError, match="tokens"):
        VisualBPE("spatial", 2, ((0, 1, 0, 1),)).decode(tokens, shape)


def test_being_is_not_decoded_since_two_grids_give_the_same_tokens():
    model = VisualBPE("being", 2, ((0, 1),))
    assert model.encode([[0, 1], [0, 0]]).tolist() == model.encode([[0, 0], [1, 0]]).tolist() == [2, 0, 0]
    with pytest.raises(UserError, match="spatial"):
        model.decode([2, 0, 0], (2, 2))


def test_saved_merges_decode_without_numba(tmp_path):
    model = VisualBPE("spatial", 2, ((0, 1, 1, 0),), vocab_pad=10, vocab_end=20)
    model.save(tmp_path / "m.json")
    assert VisualBPE.load(tmp_path / "m.json") == model
    script = (
        "import sys; sys.modules['numba'] = None; import tokloom; m = tokloom.VisualBPE.load('m.json');"
        "print(m.decode([2, 1, 0], (2, 2)).tolist()); m.encode([[0]])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[[0, 1], [1, 0]]\n"
    assert "this needs numba" in done.stderr


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_being_vl_files_are_read_and_written(tmp_path, protocol):
    theirs = [((5, 300), 70000), ((5, 70000), 70001)]
    (tmp_path / "theirs.pkl").write_bytes(pickle.dumps(theirs, protocol))
    model = VisualBPE.load(tmp_path / "theirs.pkl")
    assert model.encode([[5, 5], [7, 300]]).tolist() == [70001, 7]
    model.save(tmp_path / "ours.pkl")
    assert pickle.loads((tmp_path / "ours.pkl").read_bytes()) == theirs


def test_a_pickle_cannot_run_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "m.pkl").write_bytes(pickle.dumps([Call()]))
    with pytest.raises(UserError, match="more than lists, tuples and whole numbers"):
        VisualBPE.load(tmp_path / "m.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.pkl", b""),
        ("m.pkl", pickle.dumps([((0, 1), 4)])[:-3]),
        ("m.pkl", pickle.dumps([(0, 1, 4)])),
        ("m.pkl", pickle.dumps([((0, 1), 4), ((0, 2), 6)])),
        ("m.pkl", pickle.dumps([((0, 9), 4)])),
        ("m.json", b"\x80"),
        ("m.json", b"{}"),
        ("m.json", b'{"format_version":1,"method":"spatial","init_size":4,"merges":[[0,1]]}'),
        ("m.json", b'{"format_version":1,"method":"spatial","init_size":4,"merges":[[0,1,0,-1]]}'),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}: not a file of merges"):
        VisualBPE.load(tmp_path / name)
