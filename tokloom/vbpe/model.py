"""Visual BPE: merges that shorten a grid of codes to a sequence of tokens."""

import itertools
import pickle
import pickletools
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, get_args

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from tokloom.core.errors import UserError, first_line, nearest, plural
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.files.storage import Location
from tokloom.store.arrays import Array

Method = Literal["spatial", "being"]

FORMAT_VERSION = 1
INIT_SIZE = 8192
MAX_INIT_SIZE = 2**24
PROGRESS_SECONDS = 5.0
LARGEST = 2**31 - 1  # the loops number cells, and hold ids and steps, in int32


@dataclass(frozen=True)
class VisualBPE:
    """Tokens count from 0: first `init_size` codes, then one for each merge.

    A `spatial` merge is `(first, second, down, right)`: two tokens, and the step from the first cell of one
    to the first cell of the other. A `being` merge is `(first, second)`. `vocab_pad` and `vocab_end`, a
    language model's ids for the first code and the first merge, matter only to `ids`.
    """

    method: Method
    init_size: int
    merges: tuple[tuple[int, ...], ...] = field(repr=False)
    vocab_pad: int | None = None
    vocab_end: int | None = None

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise UserError(f"method: there is no {self.method}; {nearest(self.method, get_args(Method))}")
        if not 1 <= self.init_size <= MAX_INIT_SIZE:
            raise UserError(f"init_size: expected the codebook's size, 1 to {MAX_INIT_SIZE:,}")
        if (self.vocab_pad or 0) < 0:
            raise UserError(f"vocab_pad: expected an id from 0 up, not {self.vocab_pad}")
        if self.vocab_end is not None and self.vocab_end < (end := (self.vocab_pad or 0) + self.init_size):
            raise UserError(
                f"vocab_end: {self.vocab_end} is not past the codes, which take the ids "
                f"{self.vocab_pad or 0} to {end - 1}; use {end} or more"
            )
        for token, merge in enumerate(self.merges, self.init_size):
            step = merge[2:]
            forward = len(step) == 2 and step > (0, 0) and max(map(abs, step)) <= LARGEST
            shaped = forward if self.method == "spatial" else len(merge) == 2
            if not shaped or not (0 <= merge[0] < token and 0 <= merge[1] < token):
                raise UserError(f"token {token}: {list(merge)} is no {self.method} merge of earlier tokens")

    @property
    def vocab_size(self) -> int:
        return self.init_size + len(self.merges)

    @property
    def lossless(self) -> bool:
        """Whether `decode` and `regions` work. Being-VL's first merge forgets which way its pair lay."""
        return self.method == "spatial"

    @classmethod
    def train(
        cls,
        grids: Iterable[ArrayLike],
        num_merges: int,
        *,
        method: Method = "spatial",
        init_size: int = INIT_SIZE,
        vocab_pad: int | None = None,
        vocab_end: int | None = None,
    ) -> Self:
        """Learn up to `num_merges` from integer grids (rows, cols) of any shapes, or one (N, rows, cols)."""
        empty = cls(method, int(init_size), (), vocab_pad, vocab_end)
        if num_merges < 0:
            raise UserError(f"num_merges: expected a whole number from 0 up, not {num_merges}")
        checked = [check_grid(grid, init_size, f"grid {at}") for at, grid in enumerate(grids)]
        codes = left = sum(grid.size for grid in checked)
        if not 0 < codes <= LARGEST:
            raise UserError(f"cannot train on {plural(codes, 'code')}; give grids of 1 to {LARGEST:,} in all")

        from tokloom.vbpe.learn import being, spatial

        merges, logged = [], time.monotonic()
        learn = being if method == "being" else spatial
        steps = learn([grid for grid in checked if grid.size], empty.init_size)
        for merge, saved in itertools.islice(steps, min(num_merges, codes + 1)):
            merges.append(merge)
            left -= saved
            if len(merges) % max(num_merges // 8, 64) == 0 or time.monotonic() - logged > PROGRESS_SECONDS:
                logged = time.monotonic()
                log.info(
                    f"merge {len(merges):,} of {num_merges:,}: {merge[0]} + {merge[1]} in "
                    f"{plural(saved, 'place')}; {left / codes:.1%} of the tokens left"
                )
        if len(merges) < num_merges:
            log.warning(f"the pairs ran out after {len(merges):,} of {plural(num_merges, 'merge')}")
        return replace(empty, merges=tuple(merges))

    def encode(self, grid: ArrayLike) -> Array:
        """Integer (rows, cols) to int32 (tokens,), in the raster order of each token's first cell."""
        codes = check_grid(grid, self.init_size, "grid").astype(np.int32, order="C")
        if not self.merges or not codes.size:
            return codes.reshape(-1)

        from tokloom.vbpe import kernels

        if self.method == "being":
            codes = kernels.fold(codes, self.merges[0][0], self.merges[0][1], self.init_size)
        return kernels.apply_merges(kernels.Board.of([codes]), *self._table)

    def decode(self, tokens: ArrayLike, shape: Sequence[int]) -> Array:
        """int32 (rows, cols): the grid of this shape that `encode` turned into these tokens."""
        return self._lay_out(tokens, shape)[0]

    def regions(self, tokens: ArrayLike, shape: Sequence[int]) -> Array:
        """int32 (rows, cols): for each cell, the index in `tokens` of the token that covers it."""
        return self._lay_out(tokens, shape)[1]

    def ids(self, tokens: ArrayLike) -> Array:
        """int64: tokens as a language model's ids, codes from `vocab_pad` and merges from `vocab_end`."""
        values, pad = np.asarray(tokens, np.int64), self.vocab_pad or 0
        shift = pad if self.vocab_end is None else self.vocab_end - self.init_size
        return values + np.where(values < self.init_size, pad, shift)

    def tokens_left(self, histogram: Array) -> Array:
        """int64 (merges + 1,): how long some encoded grids were after 0, 1, 2... merges.

        `histogram` is (vocab_size,), and says how often each token occurs in them.
        """
        made = histogram.tolist()
        for token in reversed(range(self.init_size, self.vocab_size)):
            for part in self.merges[token - self.init_size][:2]:
                made[part] += made[token]
        left: Array = sum(made[: self.init_size]) - np.cumsum([0, *made[self.init_size :]])
        return left

    def to_json(self) -> bytes:
        return msgspec.json.encode({"format_version": FORMAT_VERSION, **asdict(self)}) + b"\n"

    def save(self, path: Location) -> None:
        """Write JSON or, to a path that ends in .pkl, Being-VL's list."""
        if is_being_file(path) and self.method != "being":
            raise UserError(f"{path}: a .pkl file holds only merges of the being method; save as .json")
        data = dump(self.merges, self.init_size) if is_being_file(path) else self.to_json()
        storage.write_bytes(path, data)

    @classmethod
    def load(cls, path: Location) -> Self:
        """Read what `save` or Being-VL's trainer wrote. No file can run code."""
        try:
            data = storage.read_bytes(path)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror or 'not found'}; name a file of merges") from error
        try:
            if is_being_file(path):
                pairs, init_size = parse(data)
                return cls("being", INIT_SIZE if init_size is None else init_size, pairs)
            body = msgspec.json.decode(data, type=dict[str, Any])
            if body.get("format_version") != FORMAT_VERSION:
                raise ValueError(f"its format_version is not {FORMAT_VERSION}")
            return msgspec.convert(body, cls)
        except (ValueError, msgspec.MsgspecError) as error:
            raise UserError(
                f"{path}: not a file of merges ({first_line(error)}); make one with `tokloom vbpe train`"
            ) from error

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        """The merges as `kernels.apply_merges` looks them up."""
        rows = [(*merge, token) for token, merge in enumerate(self.merges, self.init_size)]
        if self.method == "being":
            # After the first merge the grid is one row, where a pair's step is its first token's length.
            lengths, flat = dict[int, int](), []
            for a, b, token in rows[1:]:
                lengths[token] = min(lengths.get(a, 1) + lengths.get(b, 1), LARGEST)
                flat.append((a, b, 0, lengths.get(a, 1), token))
            rows = list(flat)
        table = np.array(sorted(rows), np.int32).reshape(-1, 5).T.copy()
        return table, np.searchsorted(table[0], np.arange(self.vocab_size + 1))

    def _lay_out(self, tokens: ArrayLike, shape: Sequence[int]) -> tuple[Array, Array]:
        """Put each token on the first free cell. Returns each cell's code, and its token's index."""
        if not self.lossless:
            raise UserError("the being method cannot be decoded; train with the spatial method")
        values = np.asarray(tokens)
        if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
            raise UserError(f"tokens: expected one row of integers, not {values.dtype} {values.shape}")
        if len(shape) != 2 or min(shape) < 0:
            raise UserError(f"shape: expected (rows, cols), not {shape}")
        rows, cols = map(int, shape)
        misfit = f"these tokens do not tile a grid of {rows}x{cols}; give the shape that was encoded"
        codes, covering, free = [0] * (rows * cols), [-1] * (rows * cols), 0
        for index, token in enumerate(values.tolist()):
            if not 0 <= token < self.vocab_size:
                raise UserError(f"tokens[{index}]: {token} is outside 0 to {self.vocab_size - 1}")
            while free < len(covering) and covering[free] >= 0:
                free += 1
            parts = [(token, *divmod(free, cols or 1))]
            while parts:
                part, row, col = parts.pop()
                if part >= self.init_size:
                    first, second, down, right = self.merges[part - self.init_size]
                    parts += (first, row, col), (second, row + down, col + right)
                elif row < rows and 0 <= col < cols and covering[row * cols + col] < 0:
                    codes[row * cols + col], covering[row * cols + col] = part, index
                else:
                    raise UserError(f"tokens[{index}]: {misfit}")
        if -1 in covering:
            raise UserError(misfit)
        return np.array(codes, np.int32).reshape(rows, cols), np.array(covering, np.int32).reshape(rows, cols)


def is_being_file(path: Location) -> bool:
    return Path(path).suffix.lower() == ".pkl"


def check_grid(grid: ArrayLike, init_size: int, name: str, first: int = 0) -> Array:
    """The grid as an array, if it is integer (rows, cols) and holds only codes, which count from `first`."""
    try:
        codes = np.asarray(grid)
    except ValueError:
        raise UserError(f"{name}: its rows differ in length; expected the shape (rows, cols)") from None
    if codes.ndim != 2:
        raise UserError(f"{name}: expected the shape (rows, cols), not {codes.shape}")
    if codes.dtype.kind not in "iu":
        raise UserError(f"{name}: expected an integer dtype, not {codes.dtype}")
    last = first + init_size - 1
    if codes.size and not first <= int(codes.min()) <= int(codes.max()) <= last:
        row, col = np.argwhere((codes < first) | (codes > last))[0]
        raise UserError(
            f"{name}: code {codes[row, col]} in row {row}, column {col} is outside {first} to {last}; "
            "init_size must be the codebook's size"
        )
    return codes


# Without any other instruction a pickle can name no class and call nothing.
_HARMLESS = {
    *("PROTO", "FRAME", "MARK", "STOP", "MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"),
    *("GET", "BINGET", "LONG_BINGET", "EMPTY_LIST", "LIST", "APPEND", "APPENDS"),
    *("EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"),
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1"),
}


def dump(merges: Sequence[tuple[int, ...]], init_size: int) -> bytes:
    return pickle.dumps([((a, b), token) for token, (a, b) in enumerate(merges, init_size)], protocol=4)


def parse(data: bytes) -> tuple[tuple[tuple[int, int], ...], int | None]:
    """The pairs and the first one's id, if there is one. Raises ValueError for anything else."""
    for instruction, argument, _ in pickletools.genops(data):
        if instruction.name not in _HARMLESS:
            raise ValueError(f"it holds more than lists, tuples and whole numbers: {instruction.name}")
        # The unpickler allocates a table as long as the largest such index.
        if instruction.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
            raise ValueError("it is damaged")
    try:
        entries = msgspec.convert(pickle.loads(data), list[tuple[tuple[int, int], int]])
    except (pickle.UnpicklingError, AttributeError, msgspec.ValidationError) as error:
        raise ValueError(f"expected a list of ((first, second), id): {error}") from error
    first = entries[0][1] if entries else None
    if any(token != entries[0][1] + at for at, (_, token) in enumerate(entries)):
        raise ValueError("its ids do not count up one by one")
    return tuple(pair for pair, _ in entries), first
