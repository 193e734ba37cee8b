"""`datasets.map` with an official image processor, on two workers.

Arguments: the data folder, `qwen` or `smolvlm`, `Pillow` or `torchvision`, and how many photos.
"""

import sys

import transformers
from datasets import load_dataset
from PIL import Image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

folder, family, backend, count = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLVLM)
suffix = {"Pillow": "Pil", "torchvision": ""}[backend]
if family == "qwen":
    size = {"shortest_edge": 3136, "longest_edge": 196 * 256}
    processor, at_once = getattr(transformers, f"Qwen2VLImageProcessor{suffix}")(size=size), 32
else:
    processor, at_once = getattr(transformers, f"Idefics3ImageProcessor{suffix}").from_pretrained(SMOLVLM), 4


def prepare(batch):
    images = [processor(Image.open(f"{folder}/{name}"), return_tensors="np") for name in batch["image"]]
    columns = {"input_ids": tokenizer(batch["caption"])["input_ids"]}
    if family == "qwen":
        columns["image_grid_thw"] = [image["image_grid_thw"][0] for image in images]
        return columns | {"pixel_values": [image["pixel_values"] for image in images]}
    # Arrow takes a flat array far quicker than one of four dimensions.
    return columns | {"pixel_values": [image["pixel_values"].reshape(-1) for image in images]}


pairs = load_dataset("json", data_files=f"{folder}/captions.jsonl", split="train", cache_dir="cache")
pairs = pairs.select(range(int(count)))
print(len(pairs.map(prepare, batched=True, batch_size=at_once, writer_batch_size=at_once, num_proc=2)))
