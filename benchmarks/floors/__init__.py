"""Each job's bare steps in one process, with tokloom's libraries and none of its checks or accounts."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_seconds = Counter[str]()


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    _seconds[name] += time.process_time() - start


def report() -> None:
    print(json.dumps(_seconds))
