"""Real tokens a second of SmolLM2's training steps on Alpaca conversations, packed against padded."""

import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tokloom
from benchmarks.measure import TOKLOOM, data_folder, measure, print_table, verdict

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES, MAX_LEN = 12, 512
# Rows in a batch. Padding to the longest wastes nothing in a batch of one, and more as it grows.
STRATEGIES = {"fixed": 2, "pad": 4, "best": 2}


def plan(out: Path, strategy: str) -> None:
    settings = {
        "data": data_folder() / "alpaca",
        "sample_size": EXAMPLES,
        "text_max_len": MAX_LEN,
        "tokenise.tokenizer": MODEL,
        "pack.strategy": strategy,
        "pack.max_len": MAX_LEN,
    }
    flags = [word for key, value in settings.items() for word in ("-S", f"{key}={value}")]
    measure([TOKLOOM, "run", "--preset", "chat", "--out", out, *flags], cwd=out.parent)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(batch: dict[str, torch.Tensor]) -> int:
        model(**batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return batch["input_ids"].numel()

    # The first step also allocates the optimiser's state.
    step(dict.fromkeys(("input_ids", "labels"), torch.ones(1, 8, dtype=torch.long)))
    speeds, rows = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for strategy, batch_size in STRATEGIES.items():
            plan(out := Path(folder, strategy), strategy)
            tokens = sum(len(example.input_ids) for example in tokloom.load(out))
            loader, start = tokloom.loader(out, batch_size=batch_size), time.perf_counter()
            positions = sum(map(step, loader))
            speeds[strategy] = tokens / (time.perf_counter() - start)
            padding = f"{1 - tokens / positions:.1%}"
            rows.append([strategy, batch_size, len(loader), padding, f"{speeds[strategy]:,.0f}"])
    for row, speed in zip(rows, speeds.values(), strict=True):
        gain = speeds["best"] / speed
        row.append("" if row[0] == "best" else f"{gain:.2f}x ({verdict('above 1', gain > 1)})")
    print_table(
        f"One epoch of {EXAMPLES} conversations ({tokens:,} tokens) in rows of up to {MAX_LEN}, on the CPU",
        ["Strategy", "Rows a batch", "Steps", "Padding", "Real tokens a second", "`best` against it"],
        rows,
    )


if __name__ == "__main__":
    main()
