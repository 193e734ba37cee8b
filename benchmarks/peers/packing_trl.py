"""TRL's best-fit decreasing over all examples at once. Arguments: a .npy of lengths, and max_len."""

import sys
import time
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from trl.data_utils import _pack_bfd


def unmoved(values, _):
    return values


lengths = np.load(sys.argv[1])
offsets = np.concatenate([[0], np.cumsum(lengths)])
table = pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))})
# TRL also moves every token, which the others do not; without those copies only its planning is timed.
with patch("trl.data_utils.pc", SimpleNamespace(**{**vars(pc), "take": unmoved, "filter": unmoved})):
    start = time.perf_counter()
    rows = _pack_bfd(table, int(sys.argv[2]), "split")
    print(len(rows), time.perf_counter() - start)
