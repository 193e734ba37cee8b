"""From a file's bytes to rows. Each format says what it looks like, where a row ends, and what a row holds."""
