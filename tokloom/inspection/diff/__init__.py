"""`tokloom diff`: the settings and the records that differ between two results.

sides.py, revisions.py   open a folder, a Git revision or a DVC experiment
digests.py               workers hash the records of the shards that differ
matching.py              decides which record of A is which record of B
changes.py               the added, removed, changed and moved records, as arrays
summary.py, excerpts.py  the counts, and a few records side by side
rendering.py             those as text and as Markdown
"""
