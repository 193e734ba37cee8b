"""`tokloom find` against zgrep, and the page of `tokloom view`, on ten times the corpus."""

import re
import subprocess
import tempfile
import time
from html import unescape
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

import psutil

from benchmarks.corpus import write_ten_copies
from benchmarks.measure import TOKLOOM, data_folder, in_turns, measure, print_table, verdict

TEXTS = ("spinlock held", "deprecated")
PAGES = 20


def fetch(url: str) -> tuple[float, str]:
    start = time.perf_counter()
    with build_opener(ProxyHandler({})).open(url) as response:
        page = response.read().decode()
    return time.perf_counter() - start, page


def browse(result: Path) -> tuple[dict[str, float], int, int]:
    """The seconds of each kind of view, the server's resident bytes after them, and the records."""
    start = time.perf_counter()
    with subprocess.Popen(
        [TOKLOOM, "view", result, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout
            first = server.stdout.readline().strip()
            seconds, base = (
                {"start, until the URL is printed": time.perf_counter() - start},
                first.partition("/?")[0],
            )

            def link(page: str, pattern: str) -> str:
                return base + unescape(re.findall(pattern + r' href="([^"]+)"', page)[0])

            seconds["the first view"], page = fetch(first)
            records = int(re.findall(r"([\d,]+) records", page)[0].replace(",", ""))
            for name, url in (
                ("the next page", first),
                ("the next page, by length", f"{first}&sort=tokens&down=1"),
            ):
                times, page = [], fetch(url)[1]
                for _ in range(PAGES):
                    took, page = fetch(link(page, '<a rel="next"'))
                    times.append(took)
                seconds[f"{name}, the slowest of {PAGES}"] = max(times)
            urls = (link(fetch(f"{first}&page={at + 1}")[1], '"name"><a') for at in range(5))
            seconds["a record, the median of 5"] = median(fetch(url)[0] for url in urls)
            return seconds, psutil.Process(server.pid).memory_info().rss, records
        finally:
            server.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (data := folder / "data").mkdir()
        write_ten_copies(data)
        for name, source in (("once", data_folder() / "text/corpus"), ("ten", data)):
            flags = "--preset", "corpus", "--data", source, "-S", "export.formats=[]"
            measure([TOKLOOM, "run", *flags, "--out", folder / name], folder)
        rows = []
        for text in TEXTS:
            jobs = {
                "find": lambda text=text: measure([TOKLOOM, "find", folder / "ten", text]),
                "zgrep": lambda text=text: measure(["zgrep", "-ic", text, *sorted(data.iterdir())]),
            }
            ours, theirs = in_turns(jobs, 3).values()
            ratio, hits = theirs.seconds / ours.seconds, ours.output.count("\n")
            judged = verdict(f"{ratio:.1f} times as fast, more than 1", ratio > 1)
            rows.append([f"`{text}`", f"{hits:,}", f"{ours.seconds:.1f}", f"{theirs.seconds:.1f}", judged])
        (_, small, few), (seconds, large, many) = (browse(folder / name) for name in ("once", "ten"))
    print_table(
        f"Searching {many:,} records", ["Text", "Hits", "`tokloom find`", "`zgrep -ic`", "Target"], rows
    )
    growth = (large - small) / (many - few)
    views = [
        [name, f"{took:.2f} s", "" if name.startswith("start") else verdict("under 0.5 s", took < 0.5)]
        for name, took in seconds.items()
    ]
    memory = f"{large / 1e6:,.0f} MB, and {growth:.0f} bytes more for each record"
    views.append(["memory", memory, verdict("at most 100", growth <= 100)])
    print_table(f"`tokloom view` on {many:,} records", ["What", "Measured", "Target"], views)


if __name__ == "__main__":
    main()
