"""`tokloom.pack_stream`: rows from data that is never stored."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice, takewhile
from numbers import Integral
from queue import Empty, Queue
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tokloom.core.errors import UserError
from tokloom.packing.rows import Rows, check_integer, check_options
from tokloom.packing.strategies import arrange
from tokloom.store.arrays import Array

Item = TypeVar("Item")

FULL = 0.995  # of either budget; a row with less may wait for better company
MAX_CARRIES = 7


class _Buffered(NamedTuple):
    item: Any
    length: int
    images: int
    carries: int = 0


def pack_stream(
    iterable: Iterable[Item],
    max_len: int,
    *,
    strategy: str = "best",
    buffer_size: int = 4096,
    max_images: int | None = None,
    length: Callable[[Item], int] | None = None,
    images: Callable[[Item], int] | None = None,
    prefetch: int = 1,
) -> Generator[list[Item], None, None]:
    """Yield rows, each a list of items, packing `buffer_size` items at a time.

    By default an item's tokens are its `input_ids` (key or attribute), else the item itself, and its images
    are its `images`, if any; the functions `length` and `images` count them otherwise. A thread keeps
    `prefetch` packed buffers ready; with 0 there is no thread. The rows do not depend on timing.
    """
    check_options(strategy, max_len, max_images)
    check_integer("buffer_size", buffer_size)
    check_integer("prefetch", prefetch, least=0)
    if not all(count is None or callable(count) for count in (length, images)):
        raise UserError("length and images must be functions that take an item and return its count")
    source, stop = iter(iterable), threading.Event()

    def measure(number: int, item: Item) -> _Buffered:
        tokens = _checked((length or _tokens_of)(item), number, "length", "max_len", max_len)
        count = (images or _images_of)(item) if max_images else 0
        return _Buffered(item, tokens, _checked(count, number, "images", "max_images", max_images or 0))

    entries = (measure(*pair) for pair in takewhile(lambda _: not stop.is_set(), enumerate(source)))
    buffers = _pack_buffers(entries, strategy, int(max_len), max_images and int(max_images), buffer_size)
    return _ahead(buffers, prefetch, stop) if prefetch else (row for rows in buffers for row in rows)


def _field(item: object, name: str, default: object) -> Any:
    return item.get(name, default) if isinstance(item, Mapping) else getattr(item, name, default)


def _tokens_of(item: object) -> object:
    ids = _field(item, "input_ids", item)
    if hasattr(ids, "shape") and ids.shape:
        # A tokenizer asked for tensors returns (1, L).
        return ids.shape[-1] if all(size == 1 for size in ids.shape[:-1]) else None
    return _size(ids)


def _images_of(item: object) -> object:
    images = _field(item, "images", None)
    return 0 if images is None else _size(images)


def _size(value: object) -> object:
    if isinstance(value, Integral):
        return value
    return len(value) if isinstance(value, Sized) and not isinstance(value, str | Mapping) else None


def _checked(count: object, number: int, name: str, budget_name: str, budget: int) -> int:
    if not isinstance(count, Integral) or int(count) < 0:
        raise UserError(f"item {number}: cannot tell its {name}; pass {name}=, a function from item to count")
    if int(count) > budget:
        raise UserError(
            f"item {number}: {name} {count} is more than {budget_name} {budget}; "
            f"cut or leave out such items, or raise {budget_name}"
        )
    return int(count)


def _pack_buffers(
    entries: Iterator[_Buffered], strategy: str, max_len: int, max_images: int | None, size: int
) -> Iterator[list[list[Any]]]:
    """The finished rows of one buffer after another."""
    buffer: list[_Buffered] = []
    while buffer := buffer + list(islice(entries, size - len(buffer))):
        lengths, images, carries = np.array([entry[1:] for entry in buffer], np.int64).T
        rows = Rows(*arrange(lengths, images, strategy, max_len, max_images))
        if len(buffer) < size or len(rows) == 1 or strategy in ("pad", "fixed"):
            waiting = set()
        elif strategy == "greedy":
            waiting = {len(rows) - 1}
        else:
            tokens, pictures = (
                np.add.reduceat(sizes[rows.values], rows.offsets[:-1]) for sizes in (lengths, images)
            )
            waiting = _underfull(rows, np.maximum(tokens / max_len, pictures / (max_images or 1)), carries)
        # Sorting by arrival keeps training from seeing each buffer's long examples first.
        ready = sorted(row for number, row in enumerate(rows) if number not in waiting)
        yield [[buffer[index].item for index in row] for row in ready]
        kept = sorted(index for number in waiting for index in rows[number])
        buffer = [buffer[index]._replace(carries=buffer[index].carries + 1) for index in kept]


def _underfull(rows: Rows, fill: Array, carries: Array) -> set[int]:
    """The rows to pack again: the emptiest, up to half the buffer, unless an item has waited long enough."""
    patient = np.maximum.reduceat(carries[rows.values], rows.offsets[:-1]) < MAX_CARRIES
    order = np.argsort(fill, kind="stable")
    order = order[(patient & (fill < FULL))[order]]
    return set(order[np.cumsum(np.diff(rows.offsets)[order]) <= len(carries) // 2].tolist())


def _ahead(
    buffers: Iterator[list[Item]], prefetch: int, stop: threading.Event
) -> Generator[Item, None, None]:
    """The buffers' rows, made by a thread that ends when this generator does."""
    queue: Queue[list[Item] | BaseException | None] = Queue(prefetch)

    def produce() -> None:
        try:
            for rows in buffers:
                queue.put(rows)
                if stop.is_set():
                    return
            queue.put(None)
        except BaseException as error:
            queue.put(error)

    thread = threading.Thread(target=produce, name="tokloom.pack_stream", daemon=True)
    thread.start()
    try:
        while (result := queue.get()) is not None:
            if isinstance(result, BaseException):
                raise result
            yield from result
    finally:
        # From here the producer puts at most once more, so one free slot is enough.
        stop.set()
        with suppress(Empty):
            queue.get_nowait()
        # A source that blocks cannot be interrupted, and must not hang the caller.
        if thread is not threading.current_thread():
            thread.join(timeout=2)
