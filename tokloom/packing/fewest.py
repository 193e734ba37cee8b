"""The `best` strategy: ever costlier searches, until one comes close to the lower bound."""

from functools import partial

from tokloom.packing.histogram import Histogram, Pattern, Stock, fill_rows, longest_first, row_count
from tokloom.packing.programme import solve_templates

TRIES = {2: 16, 3: 3}  # lengths tried for the shortest of a row's last two or three examples


def fewest_rows(histogram: Histogram, bound: int) -> list[Pattern]:
    """Patterns for all examples, never more rows than first-fit decreasing needs. None has under `bound`."""
    best = fill_rows(Stock(histogram), longest_first)
    if row_count(best) > bound + bound // 10_000:
        best = min(best, fill_rows(Stock(histogram), _fill_exactly), key=row_count)
    if row_count(best) > bound + bound // 1000 and any(histogram.images):
        images = sum(held * count for held, count in zip(histogram.images, histogram.counts, strict=True))
        fill = partial(_fill_images_first, quota=-(-images // bound))
        best = min(best, fill_rows(Stock(histogram), fill), key=row_count)
    if row_count(best) > bound + bound // 1000 + 32:
        best = min(best, _follow_templates(histogram), key=row_count)
    return best


def _fill_exactly(stock: Stock) -> None:
    stock.put(stock.longest(stock.room))
    _top_up(stock)


def _top_up(stock: Stock) -> None:
    """Take the longest examples while the room is large, then the few that leave the smallest gap."""
    while (kind := stock.longest(stock.room)) >= 0:
        length = stock.lengths[kind]
        if not length:
            stock.put(kind, stock.fitting(kind))
        elif stock.room > 3 * length:
            stock.put(kind, min(stock.fitting(kind), stock.room // length - 2))
        else:
            for chosen in _closest(stock, 3)[1]:
                stock.put(chosen)


def _closest(stock: Stock, most: int) -> tuple[int, tuple[int, ...]]:
    """The smallest gap found with up to `most` more examples, and their kinds.

    Few examples of even length are tried first, which saves the short ones for gaps that nothing else fits.
    """
    if most == 1:
        kind = stock.longest(stock.room)
        return (stock.room - stock.lengths[kind], (kind,)) if kind >= 0 else (stock.room, ())
    gap, kinds = _closest(stock, most - 1)
    limit = stock.room // most
    for _ in range(TRIES[most]):
        if not gap or (first := stock.longest(limit)) < 0:
            break
        stock.put(first)
        left, others = _closest(stock, most - 1)
        stock.put_back()
        if left < gap:
            gap, kinds = left, (*others, first)
        limit = stock.lengths[first] - 1
    return gap, kinds


def _fill_images_first(stock: Stock, quota: int) -> None:
    """Give a row its share of the images before text takes the room, or the last rows hold images alone."""
    stock.put(stock.longest(stock.room))
    wanted = quota - stock.images[stock.row[0]]
    while wanted > 0:
        shelves = stock.shelves.items()
        fitting = [shelf.longest(stock.room * n // wanted) for n, shelf in shelves if 0 < n <= wanted]
        kind = max(fitting, default=-1)
        if kind >= 0:
            stock.put(kind)
        wanted -= stock.images[kind] if kind >= 0 else 1
    _top_up(stock)


def _follow_templates(histogram: Histogram) -> list[Pattern]:
    """Fill the rows that the linear programme asks for, and pack what its rounding leaves."""
    stock, patterns = Stock(histogram), []
    for limits, rows in solve_templates(histogram):
        while rows:
            for limit in limits:
                if (kind := stock.longest(limit)) >= 0:
                    stock.put(kind)
            if not stock.row:
                break
            _top_up(stock)
            patterns.append(stock.close(rows))
            rows -= patterns[-1].repeats
    return patterns + fill_rows(stock, _fill_exactly)
