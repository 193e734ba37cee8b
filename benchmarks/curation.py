"""Near de-duplication of a corpus: the whole `sample` stage with two workers, from an empty work cache."""

import json
import string
import sys
import tempfile
from pathlib import Path

import numpy as np
from isal import igzip

from benchmarks.corpus import write_ten_copies
from benchmarks.measure import PEERS, ROOT, Measured, data_folder, measure, print_table, verdict

MEMORY_GB = 1


def sampled(corpus: Path, repeats: int = 3) -> tuple[Measured, int]:
    """The run of median time with the highest memory of all, and the documents that it keeps."""
    settings = {"data": str(corpus), "source": ".", "sample_size": "all", "sample": {"dedup": "near"}}
    settings["runtime"] = {"workers": 2, "max_memory_gb": MEMORY_GB}
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "params.yaml").write_text(json.dumps(settings))
            runs.append(measure([sys.executable, ROOT / "stages/sample.py"], Path(folder)))
            manifest = json.loads(Path(folder, "intermediate/sample/manifest.json").read_text())
    run = sorted(runs)[repeats // 2]._replace(megabytes=max(run.megabytes for run in runs))
    return run, manifest["meta"]["records"]["kept"]


def write_ten_ciphers(folder: Path) -> None:
    """Each copy has its letters and digits shifted by another amount, so that it repeats no other."""
    for file in sorted(data_folder().glob("text/corpus/*")):
        texts = [
            json.loads(line)["text"].encode() for line in igzip.decompress(file.read_bytes()).splitlines()
        ]
        for shift in range(10):
            alphabets = [letters.encode() for letters in (string.ascii_lowercase, string.digits)]
            table = bytes.maketrans(
                b"".join(alphabets), b"".join(own[shift:] + own[:shift] for own in alphabets)
            )
            lines = (
                json.dumps({"text": text.translate(table).decode()}, ensure_ascii=False) for text in texts
            )
            (folder / f"{shift}-{file.name}").write_bytes(igzip.compress("\n".join(lines).encode(), 1))


def write_short_records(folder: Path) -> None:
    """Four million, of which a tenth are repeats. Their signatures take twice MEMORY_GB."""
    random = np.random.default_rng(0)
    for part in range(8):
        words = random.integers(0, 10**6, (450_000, 10)).tolist()
        lines = (json.dumps({"text": " ".join(map(str, own))}) for own in words + words[:50_000])
        (folder / f"{part}.jsonl").write_text("\n".join(lines))


def main() -> None:
    corpus = data_folder() / "text/corpus"
    ours, kept = sampled(corpus)
    with tempfile.TemporaryDirectory() as out:
        theirs = measure([PEERS, ROOT / "benchmarks/peers/curation_datatrove.py", corpus, out])
        they_kept = sum(file.read_bytes().count(b"\n") for file in Path(out).glob("kept/*"))

    def row(name: str, run: Measured, count: int, *more: str) -> list[str]:
        return [name, f"{run.seconds:.1f}", f"{run.megabytes:,.0f}", f"{count:,}", *more]

    ratio, header = theirs.seconds / ours.seconds, ["Seconds", "Peak MB", "Documents kept"]
    rows = [
        row("tokloom", ours, kept, "", ""),
        row("datatrove's four stages", theirs, they_kept, f"{ratio:.0f}x", verdict("30x", ratio >= 30)),
    ]
    print_table("Near de-duplication", ["Tool", *header, "tokloom's speed", "Target"], rows)

    rows = []
    for name, write in (("ten distinct copies", write_ten_ciphers), ("ten near-copies", write_ten_copies)):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            large, kept = sampled(Path(folder))
        growth = large.seconds / ours.seconds
        met = growth <= 12 and large.megabytes * 1e6 < MEMORY_GB * 2**30
        rows.append(
            row(name, large, kept, f"{growth:.1f}", verdict(f"at most 12, under {MEMORY_GB} GB", met))
        )
    print_table("Ten times the corpus", ["Data", *header, "Times as long", "Target"], rows)

    with tempfile.TemporaryDirectory() as folder:
        write_short_records(Path(folder))
        many, kept = sampled(Path(folder), 1)
    target = verdict(f"under {MEMORY_GB} GB", many.megabytes * 1e6 < MEMORY_GB * 2**30)
    rows = [row("4,000,000 short records", many, kept, target)]
    print_table("More signatures than memory", ["Data", *header, "Target"], rows)


if __name__ == "__main__":
    main()
