"""Paths and URLs, compression, archives, and opening images."""
