"""Conversations to labelled, packed rows: against `apply_chat_template` under `datasets.map`, and TRL."""

import itertools
import json
import random
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from isal import igzip

import tokloom
from benchmarks.measure import (
    PEERS,
    ROOT,
    TOKLOOM,
    Measured,
    data_folder,
    floor_of,
    in_turns,
    measure,
    print_budget,
    print_table,
    verdict,
)
from tokloom.chat.chat import ChatTokenizer, Mode
from tokloom.core.settings import TokeniseSettings
from tokloom.store.record import RecordSequence, ToolCall, Turn
from tokloom.tokenizer.official import Keys
from tokloom.tokenizer.resolve import resolve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
REPEATS = 3
TARGETS, LINEAR_TARGET = {"SmolLM2": 8, "Qwen3": 6, "Llama 3": 6, "SmolVLM2": 6}, 15
TURNS = (200, 2000)


def corpus_messages() -> Iterator[dict[str, str]]:
    """The corpus cut into questions and answers in turn, so that no text repeats."""
    lengths = random.Random(0)
    roles = itertools.cycle([("user", 40, 360), ("assistant", 100, 1250)])
    for file in sorted(data_folder().glob("text/corpus/*")):
        text = "\n".join(json.loads(line)["text"] for line in igzip.open(file))
        # Special tokens of SmolLM2 and Phi, which tokloom keeps as text and the peers do not.
        text = text.replace("<filename>", "filename").replace("<s>", "(s)")
        start = 0
        while start < len(text) - 2000:
            role, least, most = next(roles)
            stop = start + lengths.randint(least, most)
            yield {"role": role, "content": text[start:stop].strip() or "..."}
            start = stop


def write_conversations(path: Path) -> int:
    """JSON Lines of `messages`, with one to three exchanges each. Returns their count."""
    messages, exchanges = corpus_messages(), random.Random(1)
    with open(path, "w") as file:
        for count in itertools.count():
            turns = list(itertools.islice(messages, 2 * exchanges.randint(1, 3)))
            if not turns or len(turns) % 2:
                return count
            print(json.dumps({"messages": turns}, ensure_ascii=False), file=file)
    raise AssertionError


def compare(name: str, model: str, data: Path) -> tuple[list[list[str]], float]:
    """The rows of the table, and tokloom's CPU seconds."""

    def run(*command: object) -> Measured:
        with tempfile.TemporaryDirectory() as folder:
            measured = measure(command, Path(folder), OFFLINE)
            if command[0] == TOKLOOM:
                ids = tokloom.load(Path(folder, "out")).stores.tokens.column("ids")
                return measured._replace(output=f"{len(ids)} {ids.sum(dtype=np.int64)}\n")
            return measured

    ours = [TOKLOOM, "run", "--preset", "chat", "--data", data, "--out", "out"]
    ours += ["-S", f"model={model}", "-S", "runtime.workers=2", "-S", "pack.max_len=8192"]
    with tempfile.TemporaryDirectory() as folder:  # neither side pays for fetching the tokenizer
        measure([*ours, "--sample-size", 1], Path(folder))
    script = [PEERS, ROOT / "benchmarks/peers/conversations_datasets.py", data, model]
    jobs = {"own": lambda: run(*ours), "mapped": lambda: run(*script)}
    own, mapped = in_turns(jobs, REPEATS if name in TARGETS else 1).values()
    assert own.output == mapped.output, f"{name}: the tools wrote different ids"
    peers = {"`apply_chat_template` under `datasets.map`": mapped}
    if model == SMOLLM2:
        peers["TRL's `SFTTrainer`, with packing"] = run(
            PEERS, ROOT / "benchmarks/peers/conversations_trl.py", data, model
        )
    rows = [[name, "`tokloom run --preset chat`", f"{own.seconds:.1f}", f"{own.megabytes:,.0f}", "", ""]]
    for label, peer in peers.items():
        ratio = peer.seconds / own.seconds
        judged = (
            verdict(f"{TARGETS[name]}x", ratio >= TARGETS[name]) if name in TARGETS and peer is mapped else ""
        )
        rows.append(["", label, f"{peer.seconds:.1f}", f"{peer.megabytes:,.0f}", f"{ratio:.1f}x", judged])
    return rows, own.cpu


def long_conversation(turns: int, calls: bool) -> RecordSequence:
    texts = (message["content"] for message in corpus_messages())
    if not calls:
        roles = itertools.cycle(["user", "assistant"])
        return RecordSequence(tuple(Turn(next(roles), (next(texts),)) for _ in range(turns)))
    made = [Turn("user", (next(texts),))]
    for number in range(turns // 2 - 1):
        call = ToolCall("search", {"query": next(texts)}, f"{number:09}")
        made += [Turn("assistant", (), (call,)), Turn("tool", (next(texts),), call_id=call.id)]
    return RecordSequence((*made, Turn("assistant", (next(texts),))))


def growth(name: str, model: str, calls: bool) -> list[str]:
    """In one process, since starting one takes longer than either conversation."""
    chat = ChatTokenizer(resolve(TokeniseSettings(tokenizer=model), Keys("model", "", "")))
    seconds = []
    for conversation in (long_conversation(turns, calls) for turns in TURNS):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            chat.encode(conversation, Mode(fast=True))
            times.append(time.perf_counter() - start)
        seconds.append(min(times))
    ratio = seconds[1] / seconds[0]
    figures = [*(f"{1000 * one:.1f}" for one in seconds), f"{ratio:.1f}"]
    kind = "tool calls" if calls else "questions and answers"
    return [name, kind, *figures, verdict(f"at most {LINEAR_TARGET}", ratio <= LINEAR_TARGET)]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(data_folder() / "models.tar.xz") as archive:
            archive.extractall(scratch, filter="data")
        (folder := Path(scratch, "data")).mkdir()
        count = write_conversations(data := folder / "conversations.jsonl")
        local = f"{scratch}/models"
        models = {"SmolLM2": SMOLLM2, "Qwen3": f"{local}/qwen3", "Llama 3": f"{local}/llama3_1"}
        models |= {"SmolVLM2": f"{local}/smolvlm2", "Phi-3.5": f"{local}/phi3_5"}
        compared = {name: compare(name, model, data) for name, model in models.items()}
        print_table(
            f"{count:,} conversations, {data.stat().st_size / 1e6:.0f} MB",
            ["Template", "Tool", "Seconds", "Peak MB", "tokloom's speed", "Target"],
            [row for rows, _ in compared.values() for row in rows],
        )
        floors = {name: floor_of("conversations", data, models[name]) for name in TARGETS}
        print_budget("Their floor", floors, {"`tokloom run`": [compared[name][1] for name in TARGETS]})
        print_table(
            "One long conversation",
            ["Template", "Turns", *(f"ms for {turns:,}" for turns in TURNS), "Times as long", "Target"],
            [growth(name, models[name], calls) for name in list(models)[:3] for calls in (False, True)],
        )


if __name__ == "__main__":
    main()
