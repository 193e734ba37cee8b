"""Looking at a source or a result: check, count, show, verify and diff."""
