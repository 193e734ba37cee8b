"""Both methods written the slow and obvious way: everything is counted afresh for each merge."""

from collections import Counter
from itertools import pairwise, permutations


def most_frequent(counts):
    return min(counts, key=lambda pair: (-counts[pair], pair), default=None)


def pieces_of(grid):
    """Each token by its first cell: its id, and the cells that it covers."""
    return {(y, x): (int(code), {(y, x)}) for y, row in enumerate(grid) for x, code in enumerate(row)}


def spatial_pairs(pieces):
    for (p, (a, cells)), (q, (b, others)) in permutations(pieces.items(), 2):
        if p < q and any(abs(y - v) + abs(x - u) == 1 for y, x in cells for v, u in others):
            yield a, b, q[0] - p[0], q[1] - p[1]


def spatial_merge(pieces, merge, token):
    a, b, down, right = merge
    for p in sorted(pieces):
        q = (p[0] + down, p[1] + right)
        if p in pieces and q in pieces and (pieces[p][0], pieces[q][0]) == (a, b):
            pieces[p] = (token, pieces[p][1] | pieces.pop(q)[1])


def spatial_train(grids, num_merges, init_size):
    images, merges = [pieces_of(grid) for grid in grids], []
    for token in range(init_size, init_size + num_merges):
        merge = most_frequent(Counter(pair for pieces in images for pair in spatial_pairs(pieces)))
        if merge is None:
            break
        merges.append(merge)
        for pieces in images:
            spatial_merge(pieces, merge, token)
    return merges


def spatial_pieces(grid, merges, init_size):
    pieces = pieces_of(grid)
    for token, merge in enumerate(merges, init_size):
        spatial_merge(pieces, merge, token)
    return [pieces[p] for p in sorted(pieces)]


def spatial_encode(grid, merges, init_size):
    return [token for token, _ in spatial_pieces(grid, merges, init_size)]


def being_encode(grid, merges, init_size):
    cells = {p: token for p, (token, _) in pieces_of(grid).items()}
    for y, x in sorted(cells) if merges else ():
        for q in ((y, x + 1), (y + 1, x)):
            if (cells.get((y, x)), cells.get(q)) == tuple(merges[0]):
                cells[y, x] = init_size
                del cells[q]
    tokens = list(cells.values())
    for token, pair in enumerate(merges[1:], init_size + 1):
        at = 0
        while at < len(tokens):
            if tokens[at : at + 2] == list(pair):
                tokens[at : at + 2] = [token]
            at += 1
    return tokens


def being_pairs(grid, merges, init_size):
    if merges:
        return pairwise(being_encode(grid, merges, init_size))
    cells = pieces_of(grid)
    beside = [((y, x), q) for y, x in cells for q in ((y, x + 1), (y + 1, x), (y + 1, x + 1))]
    return [(cells[p][0], cells[q][0]) for p, q in beside if q in cells]


def being_train(grids, num_merges, init_size):
    merges = []
    for _ in range(num_merges):
        pairs = (pair for grid in grids for pair in being_pairs(grid, merges, init_size))
        merge = most_frequent(Counter((a, b) for a, b in pairs if a < b))
        if merge is None:
            break
        merges.append(merge)
    return merges


TRAIN = {"spatial": spatial_train, "being": being_train}
ENCODE = {"spatial": spatial_encode, "being": being_encode}
