"""From a file's bytes to rows. A format says what it looks like, where a row ends, and what one holds."""
