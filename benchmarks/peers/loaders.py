"""Reads shuffled batches, and prints how many tokens or tiles came and in how many seconds.

Arguments: workers, epochs, the kind of loader, what it reads, and the batch size.
"""

import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

workers, epochs, kind, source, batch_size = sys.argv[1:]
options = {"batch_size": int(batch_size), "shuffle": True, "num_workers": int(workers)}
options["persistent_workers"] = int(workers) > 0

if kind == "tokloom":
    import tokloom

    loader = tokloom.loader(source, **options)
elif kind == "datasets":
    from datasets import Dataset

    loader = DataLoader(Dataset.from_file(source).with_format("numpy"), **options)
else:
    from PIL import Image
    from transformers import AutoImageProcessor, AutoProcessor

    processor = AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor = AutoImageProcessor.from_pretrained(SMOLVLM, backend=kind)

    def collate(pairs):
        images = [[Image.open(f"{source}/Images/{name}")] for name, _ in pairs]
        texts = [f"<image>{caption}" for _, caption in pairs]
        return dict(processor(text=texts, images=images, padding=True, return_tensors="pt"))

    pairs = [line.split("#0\t") for line in Path(source, "Flickr8k.token.txt").read_text().splitlines()]
    loader = DataLoader(pairs, collate_fn=collate, **options)

start, count = time.perf_counter(), 0
for _ in range(int(epochs)):
    for batch in loader:
        is_tile = batch.get("pixel_attention_mask")
        count += batch["input_ids"].numel() if is_tile is None else int(is_tile[:, :, 0, 0].sum())
print(count, time.perf_counter() - start)
