"""One script for each stage of dvc.yaml."""

import gc

gc.set_threshold(100_000)  # with Python's own, a stage's imports take a fifth longer
