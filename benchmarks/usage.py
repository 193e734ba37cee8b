"""The `tokloom` command, with one more line: what its main process used, in all and in each stage.

A second is *serial* if fewer than two calls are on the workers, so that more workers would not shorten it.
"""

import json
import resource
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from tokloom.cli.main import main
from tokloom.core.terminal import program

changes: list[tuple[float, int]] = []  # in the number of calls on the workers
stages: dict[str, dict[str, float]] = {}


def serial_seconds(start: float) -> float:
    serial, flying, before = 0.0, 0, start
    for moment, change in [*sorted(changes), (time.perf_counter(), 0)]:
        serial += max(moment - before, 0) * (flying < 2)
        flying, before = flying + change, max(moment, before)
    return serial


def counted(submit: Callable[..., Any]) -> Callable[..., Any]:
    def counting(*given: Any) -> Any:
        changes.append((time.perf_counter(), 1))
        (future := submit(*given)).add_done_callback(lambda _: changes.append((time.perf_counter(), -1)))
        return future

    return counting


def timed(stage: Callable[..., str]) -> Callable[..., str]:
    @wraps(stage)
    def timing(*given: Any, **options: Any) -> str:
        start, cpu = time.perf_counter(), time.process_time()
        summary = stage(*given, **options)
        stages[stage.__name__] = {"serial": serial_seconds(start), "main": time.process_time() - cpu}
        return summary

    return timing


if __name__ == "__main__":
    began = time.perf_counter()
    with program():  # which sets up the libraries' environment
        from tokloom.pipeline import all_stages
        from tokloom.runner.runner import Runner
    Runner._submit = counted(Runner._submit)
    all_stages.STAGES = tuple(map(timed, all_stages.STAGES))
    vars(all_stages).update({stage.__name__: stage for stage in all_stages.STAGES})  # some are called by name
    main()
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    (peak,) = (
        line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    used = {"main": own.ru_utime + own.ru_stime, "workers": workers.ru_utime + workers.ru_stime}
    used |= {"serial": serial_seconds(began), "bytes": 1024 * int(peak)}
    print(
        json.dumps(used | {f"{key} {name}": value for name in stages for key, value in stages[name].items()})
    )
