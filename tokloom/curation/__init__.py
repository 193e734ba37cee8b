"""Which records are kept, and in which split: duplicates, sampling and splits."""
