"""The record, the store, ragged arrays, and publishing a result."""
