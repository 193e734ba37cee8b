"""Items that pairs link, however indirectly: a union-find on arrays."""

import numpy as np

from tokloom.store.arrays import Array


class Groups:
    """A group is named by its lowest item, so the order in which pairs come does not matter."""

    def __init__(self, count: int) -> None:
        self._parents = np.arange(count)

    def of(self, items: Array) -> Array:
        parents = self._parents
        roots: Array = parents[items]
        while ((above := parents[roots]) != roots).any():
            parents[roots] = parents[above]
            roots = parents[roots]
        parents[items] = roots
        return roots

    def of_all(self) -> Array:
        return self.of(np.arange(len(self._parents)))

    def apart(self, pairs: Array) -> Array:
        """Those of the pairs (2, n) that are in two groups."""
        first, second = self.of(pairs)
        return pairs[:, first != second]

    def join(self, pairs: Array) -> None:
        while (pairs := self.apart(pairs)).size:
            roots = self.of(pairs)
            np.minimum.at(self._parents, roots.max(axis=0), roots.min(axis=0))
