"""Which files an earlier `tokloom vbpe` command wrote. Having no manifest, they are known by content."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from tokloom.core.errors import UserError
from tokloom.sources.outputs import is_loose_output
from tokloom.vbpe.model import VisualBPE
from tokloom.vision import codebook
from tokloom.vision.encoding import CODEBOOK


def earlier_json(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of these lists of records, bad records or statistics that are there, and tokloom's."""
    return [name for name in names if is_loose_output(folder / name)]


def earlier_merges(path: Path) -> list[str]:
    with suppress(UserError):
        if not (path.is_file() and path.stat().st_size == 0):  # as `mktemp` leaves it
            VisualBPE.load(path)
        return [path.name]
    return []


def earlier_codes(path: Path, *, with_codebook: bool) -> list[str]:
    """The grids and the list of their files, if those two agree; and the codebook beside them."""
    listing, book = (path.with_name(f"{path.stem}_{ending}") for ending in ("files.txt", CODEBOOK))
    names = []
    with suppress(OSError, ValueError, EOFError):
        grids = np.lib.format.open_memmap(path, "r")
        if grids.ndim == 3 and grids.dtype == np.uint16 and listing.read_bytes().count(b"\n") == len(grids):
            names += [path.name, listing.name]
            if with_codebook:
                codebook.load(book)
                names.append(book.name)
    return names
