"""Video and audio: loading and preparing, against a collator that calls the processor on each file."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import av

from benchmarks.measure import ROOT, TOKLOOM, Measured, data_folder, in_turns, measure, print_table, verdict

SCRIPT = ROOT / "benchmarks/peers/clip_loaders.py"
REPEATS = 3
VIDEOS, AUDIOS = 120, 48
MEMORY_GB = 2


def write_source(folder: Path, kind: str, originals: list[Path], count: int) -> Path:
    """Each copy has a comment of its own, so that all are distinct."""
    folder.mkdir()
    rows = []
    for number in range(count):
        original = originals[number % len(originals)]
        repeated(original, folder / f"{number}{original.suffix}", kind, 1, str(number))
        turns = [
            {"role": "user", "content": f"<{kind}>What is this?"},
            {"role": "assistant", "content": "A clip."},
        ]
        rows.append(json.dumps({"messages": turns, f"{kind}s": [f"{number}{original.suffix}"]}) + "\n")
    (folder / "rows.jsonl").write_text("".join(rows))
    return folder / "rows.jsonl"


def repeated(original: Path, path: Path, kind: str, times: int, comment: str = "") -> None:
    """Its packets so many times over, without encoding them again."""
    with av.open(path, "w") as target:
        target.metadata["comment"] = comment
        for turn in range(times):
            with av.open(original) as source:
                stream = source.streams.best(kind)
                copy = target.streams[0] if turn else target.add_stream_from_template(stream)
                for packet in (packet for packet in source.demux(stream) if packet.size):
                    packet.pts += turn * stream.duration
                    packet.dts += turn * stream.duration
                    packet.stream = copy
                    target.mux(packet)


def prepare(source: Path, model: Path, *changes: str) -> Measured:
    """From an empty work cache."""
    for name in ("out", ".work"):
        shutil.rmtree(source.parents[1] / name, ignore_errors=True)
    flags = [word for change in ("pack.strategy=pad", *changes) for word in ("-S", change)]
    return measure(
        [TOKLOOM, "run", "--model", model, "--data", source, "--out", "out", *flags], source.parents[1]
    )


def compare(title: str, source: Path, model: Path, judges_preparing: bool) -> None:
    ffmpeg = os.environ.get("TOKLOOM_TEST_FFMPEG")
    libraries = {"LD_LIBRARY_PATH": f"{ffmpeg}/lib"} if ffmpeg else {}
    prepare(source, model)  # which compares with the official processor, once on a machine
    jobs = {
        "`tokloom run`": partial(prepare, source, model),
        "`tokloom.loader`": partial(measure, [sys.executable, SCRIPT, "tokloom", source.parents[1] / "out"]),
        "the collator": partial(measure, [sys.executable, SCRIPT, "processor", source, model], env=libraries),
    }
    prepared, own, peer = in_turns(jobs, REPEATS).values()
    (tokens, seconds), (peers_tokens, peers_seconds) = (map(float, run.output.split()) for run in (own, peer))
    assert tokens == peers_tokens, f"the loaders gave {tokens} and {peers_tokens} tokens"
    epochs, speed = prepared.seconds / peer.seconds, peers_seconds / seconds
    targets = (
        verdict(f"{epochs:.2f} epochs of the collator, at most 1", epochs <= 1) if judges_preparing else "",
        verdict(f"{speed:.1f} times as fast, at least 10", speed >= 10),
        "",
    )
    inside = "", f"{seconds:.2f}", f"{peers_seconds:.1f}"
    rows = [
        [name, f"{run.seconds:.1f}", batches, f"{run.megabytes:,.0f}", target]
        for name, run, batches, target in zip(jobs, (prepared, own, peer), inside, targets, strict=True)
    ]
    print_table(title, ["Program", "Seconds", "From the first batch on", "Peak MB", "Target"], rows)


def an_hour(folder: Path, original: Path, models: Path) -> None:
    source = write_source(folder, "video", [original], 1)
    repeated(original, folder / "0.mp4", "video", 371)
    rows = []
    for name in ("qwen3_vl", "smolvlm2"):
        run = prepare(
            source,
            models / name,
            f"runtime.max_memory_gb={MEMORY_GB}",
            "pack.max_len=" + ("32768" if name == "qwen3_vl" else "8192"),
        )
        target = verdict(f"under {MEMORY_GB} GB", run.megabytes * 1e6 < MEMORY_GB * 2**30)
        rows.append([name, f"{run.seconds:.1f}", f"{run.megabytes:,.0f}", target])
    print_table("`tokloom run` on a video of an hour", ["Model", "Seconds", "Peak MB", "Target"], rows)


def main() -> None:
    media = data_folder() / "media"
    with tempfile.TemporaryDirectory() as name, tarfile.open(data_folder() / "models.tar.xz") as archive:
        archive.extractall(scratch := Path(name), filter="data")
        videos = [media / "llamafactory/mllm_demo_data" / name for name in ("1.mp4", "3.mp4")]
        videos.append(media / "video/nasa_13013.mp4")
        source = write_source(scratch / "videos", "video", videos, VIDEOS)
        compare(f"{VIDEOS} videos of 6 to 13 s for Qwen3-VL", source, scratch / "models/qwen3_vl", True)
        source = write_source(scratch / "audios", "audio", sorted(media.glob("ljspeech/wavs/*")), AUDIOS)
        compare(
            f"{AUDIOS} clips of LJ Speech for Qwen2.5-Omni", source, scratch / "models/qwen2_5_omni", False
        )
        an_hour(scratch / "hour", videos[0], scratch / "models")


if __name__ == "__main__":
    main()
