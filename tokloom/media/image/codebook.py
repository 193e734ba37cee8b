"""A codebook of 8x8 pixel blocks: k-means in whole numbers, so that it is the same on every machine."""

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from tokloom.core.errors import UserError, first_line
from tokloom.files import storage
from tokloom.media.image.pixels import blocks
from tokloom.store.arrays import Array

BLOCK = 8
MAX_CODES = 2**16
FIT_IMAGES = 512
FIT_BLOCKS = 2**17
ROUNDS = 8

_LENGTH = BLOCK * BLOCK * 3
_BAND = 256  # codes that are searched together
_CHUNK = 2**14  # blocks that are searched together


def fit(pictures: Iterable[Array], size: int, seed: int) -> Array:
    """uint8 (size, 8, 8, 3), from a seeded sample of the distinct blocks of uint8 (H, W, 3) pictures.

    If there are fewer distinct blocks than codes, the spare codes repeat earlier ones and are never used.
    """
    sample = _sample(pictures, seed)
    if not len(sample):
        raise UserError("no image to fit a codebook on; name a saved one in encode.codebook")
    codes = np.resize(sample, (size, _LENGTH))
    for _ in range(ROUNDS if len(sample) > size else 0):
        owners = _nearest(codes, sample)
        order = np.argsort(owners)
        used, starts = np.unique(owners[order], return_index=True)
        for code, members in zip(used, np.split(sample[order], starts[1:]), strict=True):
            codes[code] = (members.sum(axis=0, dtype=np.int64) + len(members) // 2) // len(members)
    return codes.reshape(size, BLOCK, BLOCK, 3)


def apply(codebook: Array, pixels: Array) -> Array:
    """uint8 (..., H, W, 3) as uint16 (..., H / 8, W / 8): each block's nearest code, the lowest of equals."""
    parts = blocks(pixels, BLOCK)
    codes = _nearest(codebook.reshape(-1, _LENGTH), parts.reshape(-1, _LENGTH))
    return codes.astype(np.uint16).reshape(parts.shape[:-3])


def load(path: storage.Location) -> Array:
    """uint8 (codes, 8, 8, 3), from a .npy file."""
    fix = "give a codebook.npy that tokloom wrote"
    try:
        with storage.open_file(path) as file:
            codebook = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # numpy's header parser alone raises four unrelated kinds
        reason = error.strerror if isinstance(error, OSError) else first_line(error)
        raise UserError(f"{path}: cannot be read as a codebook ({reason}); {fix}") from error
    holds_blocks = codebook.dtype == np.uint8 and codebook.shape[1:] == (BLOCK, BLOCK, 3)
    if not holds_blocks or not 0 < len(codebook) <= MAX_CODES:
        raise UserError(
            f"{path}: {codebook.dtype} {codebook.shape}, where a codebook is uint8 "
            f"(at most {MAX_CODES:,}, {BLOCK}, {BLOCK}, 3); {fix}"
        )
    return codebook


def _sample(pictures: Iterable[Array], seed: int) -> Array:
    """uint8 (n, 192): the distinct blocks with the lowest seeded hashes, in the order of those."""
    kept: dict[int, bytes] = {}
    limit = 2**64
    for pixels in pictures:
        for block in map(bytes, blocks(pixels, BLOCK).reshape(-1, _LENGTH).view(f"V{_LENGTH}")[:, 0]):
            if (rank := xxh3_64_intdigest(block, seed)) < limit:
                kept[rank] = block
        if len(kept) > 2 * FIT_BLOCKS:
            limit = sorted(kept)[FIT_BLOCKS]
            kept = {rank: block for rank, block in kept.items() if rank < limit}
    chosen = b"".join(kept[rank] for rank in sorted(kept)[:FIT_BLOCKS])
    return np.frombuffer(chosen, np.uint8).reshape(-1, _LENGTH)


def _nearest(codes: Array, sample: Array) -> Array:
    """int64 (n,): for each block of uint8 (n, 192), the nearest of the uint8 (K, 192) codes.

    Two blocks whose sums differ by g are at least g² / 192 apart. So codes are grouped in bands of like
    sum, and after a block's own band only those that could still hold a nearer code are searched.
    """
    sums = codes.sum(axis=1, dtype=np.int64)
    order = np.argsort(sums, kind="stable")
    bands = [np.sort(order[start : start + _BAND]) for start in range(0, len(order), _BAND)]
    lows, highs = np.array([(sums[band].min(), sums[band].max()) for band in bands]).T
    # Centred on 0, every partial sum below is a whole number under 2**24. float32 holds those exactly, so
    # the order in which a BLAS adds them cannot matter.
    centred = codes.astype(np.float32) - 128
    weights = [np.vstack([-2 * centred[band].T, (centred[band] ** 2).sum(axis=1)]) for band in bands]

    def search(chunk: Array) -> Array:
        points = np.ones((len(chunk), _LENGTH + 1), np.float32)
        np.subtract(chunk, np.float32(128), out=points[:, :-1])
        norms = np.einsum("ij,ij->i", points, points).astype(np.int64) - 1
        totals = chunk.sum(axis=1, dtype=np.int64)
        home = np.searchsorted(highs[:-1], totals)
        best: Array = np.full(len(chunk), 2**50)  # distance * MAX_CODES + code

        def visit(band: int, wanted: Array) -> None:
            rows = np.flatnonzero(wanted)
            scores = points[rows] @ weights[band]
            winners = scores.argmin(axis=1)
            distances = scores[np.arange(len(rows)), winners].astype(np.int64) + norms[rows]
            best[rows] = np.minimum(best[rows], distances * MAX_CODES + bands[band][winners])

        for band in range(len(bands)):
            visit(band, home == band)
        for band in range(len(bands)):
            gaps = np.maximum(lows[band] - totals, totals - highs[band]).clip(0)
            visit(band, (home != band) & (gaps**2 <= _LENGTH * (best // MAX_CODES)))
        return best % MAX_CODES

    return np.concatenate([search(sample[start : start + _CHUNK]) for start in range(0, len(sample), _CHUNK)])
