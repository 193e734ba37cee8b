"""Small changes to a corpus: how long `tokloom diff` takes, and what DVC has to store."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from isal import igzip

from benchmarks.corpus import write_ten_copies
from benchmarks.images import size_of
from benchmarks.measure import TOKLOOM, data_folder, measure, print_table, verdict

ADDED, PART_TOKENS = 26, 1_000_000
REPEATS = 3


def add_documents(file: Path) -> None:
    """At the top, where they shift the most."""
    new = (data_folder() / "text/c4_demo.jsonl").read_bytes().splitlines(keepends=True)[:ADDED]
    file.write_bytes(igzip.compress(b"".join(new) + igzip.decompress(file.read_bytes()), 1))


def reword_documents(file: Path) -> None:
    text = igzip.decompress(file.read_bytes())
    file.write_bytes(igzip.compress(text.replace(b'{"text": "', b'{"text": "New: '), 1))


def time_diff(folder: Path) -> None:
    (data := folder / "data").mkdir()
    write_ten_copies(data)
    run, rows = [TOKLOOM, "run", "--preset", "corpus", "--data", data, "-S", "runtime.workers=2"], []
    fresh = measure([*run, "--out", "before"], folder).seconds
    file = sorted(data.iterdir())[40]
    original = file.read_bytes()
    for name, change in ((f"{ADDED} documents added", add_documents), ("all reworded", reword_documents)):
        file.write_bytes(original)
        change(file)
        measure([*run, "--out", "after"], folder)
        runs = sorted(measure([TOKLOOM, "diff", "before", "after", "--json"], folder) for _ in range(REPEATS))
        seconds, megabytes, output, _ = runs[REPEATS // 2]
        counts = ", ".join(f"{json.loads(output)[kind]:,}" for kind in ("added", "removed", "changed"))
        figures = f"{fresh:.1f}", f"{seconds:.2f}", f"{megabytes:,.0f}", f"{seconds / fresh:.3f}"
        rows.append([name, counts, *figures, verdict("at most 0.1", seconds <= fresh / 10)])
    header = [
        "In one file",
        "Added, removed, changed",
        "Fresh run, s",
        "Diff, s",
        "Peak MB",
        "Ratio",
        "Target",
    ]
    print_table("`tokloom diff` on two runs of ten times the corpus", header, rows)


def cache_growth(project: Path, part_tokens: int | None) -> list[str]:
    env = {"PATH": f"{TOKLOOM.parent}{os.pathsep}{os.environ['PATH']}", "DVC_NO_ANALYTICS": "1"}
    data = shutil.copytree(data_folder() / "text/corpus", project / "data", copy_function=shutil.copyfile)
    setting = f"export.part_tokens={part_tokens or 'null'}"
    measure([TOKLOOM, "init", "--preset", "corpus", "--data", "data", "-S", setting], project, env)

    def reproduce() -> tuple[int, dict[str, int]]:
        """The size of DVC's cache, and that of each .bin file by its hash."""
        measure(["dvc", "repro"], project, env)
        files = json.loads((project / "intermediate/export/bin/manifest.json").read_bytes())["files"]
        parts = {file["sha256"]: file["size"] for name, file in files.items() if name.endswith(".bin")}
        return size_of(project / ".dvc/cache"), parts

    before, old_parts = reproduce()
    add_documents(min(data.iterdir()))
    after, new_parts = reproduce()
    touched = [size for digest, size in new_parts.items() if digest not in old_parts]
    result = size_of(project / "intermediate")
    rest = (after - before - sum(touched)) / result
    return [
        f"{part_tokens:,}" if part_tokens else "null",
        f"{result / 1e6:.0f}",
        f"{(after - before) / 1e6:.1f}",
        f"{len(touched)} of {len(new_parts)}, {sum(touched) / 1e6:.1f} MB",
        f"{rest:.1%}",
        verdict("at most 5%", rest <= 0.05) if part_tokens else "",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [cache_growth(Path(scratch, str(tokens)), tokens) for tokens in (None, PART_TOKENS)]
    header = ["`export.part_tokens`", "Result, MB", "Added, MB", "New .bin files", "The rest", "Target"]
    print_table(f"DVC's cache after {ADDED} documents are added to the corpus", header, rows)
    with tempfile.TemporaryDirectory() as scratch:
        time_diff(Path(scratch))


if __name__ == "__main__":
    main()
