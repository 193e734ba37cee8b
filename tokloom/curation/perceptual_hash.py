"""A perceptual hash, by which resized and recompressed copies of a photo are found.

As in pHash, its bits are the signs of a thumbnail's lowest frequencies. Those near zero are the ones that
a copy flips, so an image has a key for each choice of them. The thumbnails themselves confirm a match.
"""

import numpy as np

from tokloom.core.errors import RecordError, UserError
from tokloom.curation.similar import KEYS, SIGNATURES
from tokloom.files.archives import read_place
from tokloom.files.images import open_image
from tokloom.runner.cache import Output, Result
from tokloom.store.arrays import Array, scramble

SIDE, COLOUR_SIDE = 64, 8  # of the thumbnails in grey and in colour
GREY_VALUES, SIGNATURE_VALUES = SIDE**2, SIDE**2 + 3 * COLOUR_SIDE**2
FREQUENCIES = (5, 6, 8)  # along each side, for three hashes from coarse to fine
UNSURE_BITS = 4
# How far the edges of two copies may differ, where unrelated ones differ by 1. Half-size copies of photos at
# JPEG quality 10 measured up to 0.18, and different photos and pages of text in one layout from 0.41.
EDGE_DIFFERENCE = 0.33
COLOUR_DIFFERENCE = 0.25  # on average, as a share of the contrast

# Whole numbers, so that every machine gets the same bits.
_COSINES = np.rint(1024 * np.cos(np.pi * np.outer(range(8), np.arange(SIDE) + 0.5) / SIDE)).astype(np.int64)
_CHOICES = np.arange(2**UNSURE_BITS)[:, None] >> np.arange(UNSURE_BITS) & 1


def perceptual_hashes(data: str, checked: Result) -> Output:
    """For each image of a result of `check_images`. A bad one is black, and so is a clip."""
    checks = checked.read("checks.arrow")
    signatures = np.zeros((len(checks), SIGNATURE_VALUES), np.uint8)
    for at, row in enumerate(checks.select(["place", "error", "clip"]).to_pylist()):
        try:
            signatures[at] = (
                0 if row["error"] or row["clip"] else signature_of(read_place(data, row["place"]))
            )
        except RecordError:
            raise UserError(f"{row['place'][:200]}: changed during the run; run it again") from None
    return Output(len(checks), {SIGNATURES: signatures, KEYS: np.array(list(map(keys_of, signatures)))})


def signature_of(content: bytes) -> Array:
    """uint8 (SIGNATURE_VALUES,): both thumbnails."""
    from PIL.Image import Resampling

    small = open_image(content).resize((SIDE, SIDE), Resampling.BILINEAR, reducing_gap=4)
    return np.concatenate([small.convert("L"), small.reduce(SIDE // COLOUR_SIDE)], axis=None)


def keys_of(signature: Array) -> Array:
    spectrum, keys = _COSINES @ signature[:GREY_VALUES].reshape(SIDE, SIDE).astype(np.int64) @ _COSINES.T, []
    for count in FREQUENCIES:
        waves = spectrum[:count, :count].ravel()[1:]
        # A symmetric picture has many waves of exactly zero, which should not all be unsure.
        waves = waves - np.abs(waves).sum() // (16 * len(waves))
        bits = np.int64(1) << np.arange(len(waves))
        unsure = np.argsort(np.abs(waves), kind="stable")[:UNSURE_BITS]
        keys.append(scramble(bits[waves > 0].sum() ^ (_CHOICES @ bits[unsure]), count))
    return np.concatenate(keys)


def same_photos(first: Array, second: Array) -> Array:
    """bool (n,), from the signatures of n pairs. Edges are compared only where the colours agree."""
    colours = np.array([first[:, GREY_VALUES:], second[:, GREY_VALUES:]], np.int16)
    contrast = colours.reshape(2, len(first), -1, 3).std(axis=2).mean(axis=2).min(axis=0)
    allowed = COLOUR_DIFFERENCE * contrast + 2
    same: Array = np.abs(colours[0] - colours[1]).mean(axis=1) <= allowed
    for at in np.flatnonzero(same):
        greys = np.array([first[at], second[at]], np.int64)[:, :GREY_VALUES].reshape(2, SIDE, SIDE)
        edges = (np.diff(greys, axis=axis) for axis in (1, 2))
        same[at] = all(((one[0] - one[1]) ** 2).sum() <= EDGE_DIFFERENCE * (one**2).sum() for one in edges)
    return same
