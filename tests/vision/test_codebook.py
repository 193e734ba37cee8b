import numpy as np
import pytest
from PIL import Image

from tests.vision.support import encoder_for
from tokloom.core.errors import UserError
from tokloom.media.image import codebook
from tokloom.media.image.pixels import joined


def cut(pixels):
    return [
        pixels[y : y + 8, x : x + 8] for y in range(0, len(pixels), 8) for x in range(0, pixels.shape[1], 8)
    ]


def brute_force(codes, blocks):
    wide = codes.reshape(len(codes), -1).astype(np.int64)
    return [int(((wide - block.reshape(-1)) ** 2).sum(axis=1).argmin()) for block in blocks]


@pytest.fixture(scope="module")
def pictures(photos):
    return [np.asarray(Image.open(path).convert("RGB").resize((128, 128))) for path in photos[:12]]


def test_each_block_gets_its_nearest_code_and_the_lowest_of_equals(pictures):
    chance = np.random.default_rng(0)
    # Black and white make the largest sums, at which floats would round first.
    stark = chance.choice(np.uint8([0, 1, 254, 255]), (64, 64, 3))
    flat = np.broadcast_to(np.arange(0, 256, 2, dtype=np.uint8)[:, None, None, None], (128, 8, 8, 3))
    codes = chance.permutation([*cut(pictures[0]), *cut(pictures[0]), *cut(pictures[1]), *cut(stark), *flat])
    greys = np.broadcast_to(np.arange(256, dtype=np.uint8).repeat(8)[:, None, None], (2048, 8, 3))
    for pixels in (pictures[0], pictures[2], stark ^ 1, 255 - stark, greys):
        assert codebook.apply(codes, pixels).reshape(-1).tolist() == brute_force(codes, cut(pixels))


def test_fitting_is_k_means_in_whole_numbers(pictures, monkeypatch):
    fitted = codebook.fit(pictures[:2], 20, 1)
    monkeypatch.setattr(codebook, "ROUNDS", 0)
    codes, blocks = codebook.fit(pictures[:2], 20, 1), np.unique(cut(np.vstack(pictures[:2])), axis=0)
    for _ in range(8):
        owners = np.array(brute_force(codes, blocks))
        for code in set(owners):
            codes[code] = np.floor(blocks[owners == code].mean(axis=0) + 0.5)
    assert np.array_equal(fitted, codes)


def test_the_seed_decides_a_bounded_fit_and_the_images_order_does_not(pictures, monkeypatch):
    monkeypatch.setattr(codebook, "FIT_BLOCKS", 400)
    fitted = codebook.fit(pictures, 32, 1)
    assert np.array_equal(fitted, codebook.fit(pictures[::-1], 32, 1))
    assert not np.array_equal(fitted, codebook.fit(pictures, 32, 2))


def test_fewer_blocks_than_codes_are_kept_without_loss(pictures):
    codes = codebook.fit([pictures[0], np.zeros((16, 16, 3), np.uint8)], 1000, 0)
    assert codes.shape == (1000, 8, 8, 3)
    assert np.array_equal(joined(codes[codebook.apply(codes, pictures[0])]), pictures[0])


def test_a_saved_codebook_is_a_plain_array_and_sets_the_size(pictures, tmp_path):
    codes = np.array(cut(pictures[0]))
    np.save(tmp_path / "codes.npy", codes)
    assert np.array_equal(codebook.load(tmp_path / "codes.npy"), codes)
    assert encoder_for("codes", codebook=str(tmp_path / "codes.npy")).encoding.codebook_size == 256


@pytest.mark.parametrize(
    "content", [None, np.zeros((4, 8, 8, 3)), np.zeros((4, 192), np.uint8), np.array([{}])]
)
def test_anything_else_is_refused_as_a_codebook(tmp_path, content):
    if content is not None:
        np.save(tmp_path / "codes.npy", content)
    with pytest.raises(UserError, match=r"codes\.npy: .*give a codebook"):
        codebook.load(tmp_path / "codes.npy")
