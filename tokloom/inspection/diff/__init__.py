"""`tokloom diff`: the settings and the records that differ between two results."""
