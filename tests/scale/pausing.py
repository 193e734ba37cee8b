"""The `tokloom` command, stopped by SIGSTOP at an exact point of its progress.

Arguments: FUNCTION, N, then the command's own. It stops just before the Nth file operation that the main
process makes inside FUNCTION or, if that is `shards`, after the Nth shard. With an N of 0 it runs through,
and its last line counts every function's.
"""

import json
import os
import signal
import sys
import traceback
from collections import Counter

from tokloom.cli.main import main
from tokloom.runner.progress import Progress

CHANGES = ("os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir")


def watch(event, details):
    opens_result = event == "open" and "/out/" in str(details[0])
    if (opens_result or event in CHANGES) and os.getpid() == pid and "__pycache__" not in str(details[0]):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = {
            frame.f_code.co_name for frame in frames if frame.f_globals["__name__"].startswith("tokloom")
        }
        counts.update(inside)
        if function in inside and counts[function] == moment:
            os.kill(pid, signal.SIGSTOP)


def advance(progress, *done, real=Progress.advance):
    real(progress, *done)
    counts["shards"] += 1
    if (function, moment) == ("shards", counts["shards"]):
        os.kill(pid, signal.SIGSTOP)


if __name__ == "__main__":
    function, moment, pid, counts = sys.argv[1], int(sys.argv[2]), os.getpid(), Counter()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it ignored
    Progress.advance = advance
    sys.addaudithook(watch)
    main(sys.argv[3:])
    print(json.dumps(counts))
