"""Resolves a tokenizer, and runs it on documents."""
