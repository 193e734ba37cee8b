"""Byte-pair encoding over grids of visual codes."""
