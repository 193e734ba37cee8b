"""Fine-tune SmolVLM on packed conversations, for a few steps on a CPU.

    python examples/finetune.py                      # the demo's conversations
    python examples/finetune.py --data my/folder --source chats.json --steps 100 --save tuned

Each image is one tile, and a row has 512 tokens and at most two images. A row of the chat preset's own
size would take minutes on a CPU.
"""

import argparse
import itertools
import subprocess
import sys

import torch
from transformers import AutoModelForImageTextToText

import tokloom


def main(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--data", help="a folder of conversations and their images (default: the demo)")
    parser.add_argument("--source", help="the file in it, if there are several")
    parser.add_argument("--out", default="intermediate/tokens_finetune", help="where the packed rows go")
    parser.add_argument("--image-max-len", type=int, default=64, help="tokens for each image; a tile has 64")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--save", help="a folder for the tuned model")
    args = parser.parse_args(words)

    settings = {
        "data": args.data,
        "source": args.source,
        "tokenise.tokenizer": args.model,
        "encode.model": args.model,
        "image_max_len": args.image_max_len,
        "pack.max_len": 512,
        "pack.max_images": 2,
        "pack.overflow": "drop",  # rows this short keep a step quick on a CPU
    }
    flags = [word for key, value in settings.items() if value for word in ("-S", f"{key}={value}")]
    command = [sys.executable, "-m", "tokloom", "run", "--preset", "chat", "--out", args.out, *flags]
    if status := subprocess.run(command).returncode:
        sys.exit(status)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    model.model.vision_model.requires_grad_(False)
    optimiser = torch.optim.AdamW(
        [weights for weights in model.parameters() if weights.requires_grad], args.lr
    )

    loader = tokloom.loader(args.out, batch_size=1, trim=True)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in enumerate(itertools.islice(epochs, args.steps), 1):
        loss = model(**batch.to(device)).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        print(f"step {step}: loss {loss.item():.3f} on {batch['input_ids'].numel()} tokens", flush=True)
    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
