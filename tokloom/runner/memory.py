"""The memory limit: what a process costs, and the refusal of work that cannot be done within it."""

import math

from tokloom.core.errors import UserError

PROCESS_BYTES = 120 * 2**20  # a process with its libraries
LEAST_SHARD_BYTES = 50 * 2**20  # the least that a worker must have for its shard to be worth starting
LARGE_TEXT = 8 * 2**20  # bytes; a shard with more may hold one very long record


def text_memory(size: int) -> int:
    """The bytes that it takes to read or tokenise `size` bytes of text.

    A Python string has up to 4 bytes a character. The tokenizer's own share is bounded by its batches.
    """
    return 12 * size + 8 * min(size, LARGE_TEXT)


def check_fits(needed: int, limit_gb: float, what: str, otherwise: str) -> None:
    """Refuse what one process could not do within the limit. `otherwise` is the fix besides a higher one."""
    least = (PROCESS_BYTES + needed) / 2**30
    if least > limit_gb:
        raise UserError(
            f"{what} needs about {least:.1f} GB of memory, more than the {limit_gb:g} GB allowed; set "
            f"runtime.max_memory_gb (--max-memory-gb) to {math.ceil(least * 12) / 10:g}, or {otherwise}"
        )
