"""A text corpus to GPT-2 tokens: whole processes with two workers, each from an empty work cache."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download
from isal import igzip

from benchmarks.measure import PEERS, ROOT, TOKLOOM, Measured, data_folder, measure, print_table, verdict
from tokloom.files.storage import sha256

REPEATS = 3
# GPT-2's files are fetched first, and no tool is charged for asking the hub again.
OFFLINE = {"HF_HUB_OFFLINE": "1"}

Command = Callable[[Path], Sequence[object]]


def median_run(command: Command, repeats: int, result: str | None = None) -> tuple[Measured, str | None]:
    """The run of median time with the highest memory of all, and the digest of the tokens that it wrote."""
    runs, digest = [], None
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(measure(command(Path(folder)), Path(folder), OFFLINE))
            digest = sha256(Path(folder, result)) if result else None
    return sorted(runs)[repeats // 2]._replace(megabytes=max(run.megabytes for run in runs)), digest


def main() -> None:
    corpus, peers = data_folder() / "text/corpus", ROOT / "benchmarks/peers"
    measure([TOKLOOM, "count", corpus])
    for name in ("merges.txt", "vocab.json", "tokenizer.json"):
        hf_hub_download("openai-community/gpt2", name)

    def one_pass(source: Path, form: str = "bin") -> Command:
        return lambda out: [TOKLOOM, "tokenise", source, out, "--output-format", form, "--num-workers", 2]

    def staged(source: Path) -> Command:
        flags = "--preset", "corpus", "--data", source, "-S", "runtime.workers=2"
        return lambda out: [TOKLOOM, "run", *flags, "--out", out / "result"]

    def mapped(engine: str) -> Command:
        return lambda out: [PEERS, peers / "corpus_datasets.py", engine, corpus, out]

    ours, digest = median_run(one_pass(corpus), REPEATS, "train.bin")
    nano, nano_digest = median_run(mapped("tiktoken"), REPEATS, "train.bin")
    auto, auto_digest = median_run(mapped("transformers"), 1, "train.bin")
    trove, _ = median_run(lambda out: [PEERS, peers / "corpus_datatrove.py", corpus, out], 1)
    arrow, _ = median_run(one_pass(corpus, "arrow"), REPEATS)
    stages, _ = median_run(staged(corpus), REPEATS)
    assert digest == nano_digest == auto_digest, "the tools wrote different ids"

    def row(name: str, run: Measured, ratio: float | None = None, target: float | None = None) -> list[str]:
        judged = verdict(f"{target:g}x", ratio >= target) if ratio and target else ""
        return [name, f"{run.seconds:.1f}", f"{run.megabytes:,.0f}", f"{ratio:.1f}x" if ratio else "", judged]

    rows = [
        row("`tokloom tokenise`, bin", ours),
        row("`tokloom tokenise`, arrow", arrow),
        row("`datasets.map` with tiktoken (nanoGPT's recipe)", nano, nano.seconds / ours.seconds, 4),
        row("`datasets.map` with AutoTokenizer", auto, auto.seconds / ours.seconds, 10),
        row("datatrove", trove, trove.seconds / ours.seconds, 10),
        row(
            "`tokloom run --preset corpus`, against nanoGPT's recipe",
            stages,
            nano.seconds / stages.seconds,
            2.5,
        ),
    ]
    print_table("A text corpus", ["Tool", "Seconds", "Peak MB", "tokloom's speed", "Target"], rows)

    with tempfile.TemporaryDirectory() as folder:
        write_ten_copies(Path(folder))
        large = [median_run(command(Path(folder)), 1)[0] for command in (one_pass, staged)]
    rows = [
        [name, f"{small.megabytes:,.0f}", f"{big.megabytes:,.0f}", verdict(target, met)]
        for name, small, big in zip(
            ("`tokloom tokenise`", "`tokloom run`"), (ours, stages), large, strict=True
        )
        for target, met in [
            ("under 1 GB, at most a fifth more", big.megabytes < min(1000, 1.2 * small.megabytes))
        ]
    ]
    print_table("Ten times the corpus", ["Tool", "Peak MB, once", "Peak MB, ten times", "Target"], rows)


def write_ten_copies(folder: Path) -> None:
    """Each copy starts its documents differently, so that no shard of one can be reused for another."""
    for file in sorted(data_folder().glob("text/corpus/*")):
        text = igzip.decompress(file.read_bytes())
        for copy in range(10):
            changed = text.replace(b'{"text": "', b'{"text": "%d ' % copy)
            (folder / f"{copy}-{file.name}").write_bytes(igzip.compress(changed, 1))


if __name__ == "__main__":
    main()
