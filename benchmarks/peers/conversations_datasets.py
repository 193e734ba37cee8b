"""`apply_chat_template` under `datasets.map`, which makes no labels. Arguments: JSON Lines, and a model."""

import sys

import pyarrow.compute as pc
from datasets import load_dataset
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])


def tokenise(batch):
    return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}


conversations = load_dataset("json", data_files=sys.argv[1], split="train", cache_dir="cache")
tokenised = conversations.map(tokenise, batched=True, num_proc=2, remove_columns="messages")
ids = pc.list_flatten(tokenised.data["input_ids"])
print(len(ids), pc.sum(ids).as_py())
