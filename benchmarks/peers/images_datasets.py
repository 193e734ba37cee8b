"""`datasets.map` with Qwen2-VL's own processor. Arguments: the data folder, workers, a cache folder."""

import sys

from datasets import load_dataset
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

folder, workers, cache = sys.argv[1], int(sys.argv[2]), sys.argv[3]
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 3136, "longest_edge": 196 * 256})


def prepare(batch):
    images = [processor(Image.open(f"{folder}/{name}"), return_tensors="np") for name in batch["image"]]
    return {
        "input_ids": tokenizer(batch["caption"])["input_ids"],
        "pixel_values": [image["pixel_values"] for image in images],
        "image_grid_thw": [image["image_grid_thw"][0] for image in images],
    }


pairs = load_dataset("json", data_files=f"{folder}/captions.jsonl", split="train", cache_dir=cache)
print(len(pairs.map(prepare, batched=True, batch_size=32, writer_batch_size=32, num_proc=workers)))
