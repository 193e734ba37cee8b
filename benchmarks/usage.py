"""The `tokloom` command, with one more line: its own CPU time and peak memory, and its workers' CPU time."""

import json
import resource
from pathlib import Path

from tokloom.cli.main import main

if __name__ == "__main__":
    main()
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    (peak,) = (
        line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )
    times = {"main": own.ru_utime + own.ru_stime, "workers": workers.ru_utime + workers.ru_stime}
    print(json.dumps(times | {"bytes": 1024 * int(peak)}))
