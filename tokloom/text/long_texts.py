"""Tokenises a very long text in stretches, giving the ids that it has as a whole.

The reference tokenizer needs over a hundred bytes of memory for each character of a text. A stretch ends
before a space, and only where the tokenizer shows that no token crosses it. The next is tokenised with the
text before it, so that nothing that a tokenizer does at a text's start can enter.
"""

import itertools
import re
from collections.abc import Callable

import numpy as np

from tokloom.store.arrays import Array

LONG = 2**21  # characters; a shorter text is tokenised whole
STRETCH = 2**18
CONTEXT = 512

_GAP = re.compile(r"(?<=\S)\s(?=\S)")


def encode_long(encode: Callable[[str], Array], text: str) -> Array:
    """The ids of `encode(text)`. A text without white space is still tokenised whole."""
    parts: list[Array] = []
    start = skipped = 0  # where the next stretch's context starts, and that context's tokens
    for near in range(STRETCH, len(text) - CONTEXT, STRETCH):
        for gap in itertools.islice(_GAP.finditer(text, near, near + STRETCH // 2), 16):
            before = encode(text[gap.start() - CONTEXT : gap.start()])
            across = encode(text[gap.start() - CONTEXT : gap.start() + CONTEXT])
            if np.array_equal(across[: len(before)], before):
                parts.append(encode(text[start : gap.start()])[skipped:])
                start, skipped = gap.start() - CONTEXT, len(before)
                break
    return np.concatenate([*parts, encode(text[start:])[skipped:]])
