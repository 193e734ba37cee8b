"""Which role each column plays, and the account of those that play none."""
