"""Data sets as they were downloaded, read as records."""
