"""seqpacker's default strategy through its fastest call. Arguments: a .npy of lengths, and max_len."""

import sys
import time

import numpy as np
from seqpacker import Packer

lengths = np.load(sys.argv[1])
start = time.perf_counter()
_, borders = Packer(int(sys.argv[2])).pack_flat(lengths)
print(len(borders) + 1, time.perf_counter() - start)
