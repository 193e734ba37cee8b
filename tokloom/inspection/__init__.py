"""Looking at a source or a result: check, count, show and verify."""
