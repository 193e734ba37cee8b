"""A user's DVC project: starting it, upgrading it, and the templates of its files."""
