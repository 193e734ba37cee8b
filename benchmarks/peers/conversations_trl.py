"""What TRL's `SFTTrainer` does to a data set before training. Arguments: JSON Lines, and a model."""

import sys

from datasets import load_dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

# The trainer needs a model, and a tiny one costs no time.
config = AutoConfig.for_model(
    "llama", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=49152
)
trainer = SFTTrainer(
    AutoModelForCausalLM.from_config(config),
    SFTConfig("out", packing=True, max_length=8192, dataset_num_proc=2, use_cpu=True, report_to=[]),
    train_dataset=load_dataset("json", data_files=sys.argv[1], split="train", cache_dir="cache"),
    processing_class=AutoTokenizer.from_pretrained(sys.argv[2]),
)
print(len(trainer.train_dataset))
