"""The stages, wired one after another or in one pass."""
