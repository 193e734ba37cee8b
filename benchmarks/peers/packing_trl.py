"""TRL's best-fit decreasing over all examples at once. Arguments: a .npy of lengths, and max_len."""

import sys
import time

import numpy as np
import pyarrow as pa
from trl.data_utils import _pack_bfd

lengths = np.load(sys.argv[1])
offsets = np.concatenate([[0], np.cumsum(lengths)])
# TRL moves the tokens as it packs. Null tokens take no memory, which leaves only its planning to be timed.
table = pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))})
start = time.perf_counter()
rows = _pack_bfd(table, int(sys.argv[2]))
print(len(rows), time.perf_counter() - start)
