"""One rank of test_ranks.py: trains for two epochs in each way, and prints what it saw."""

import json
import sys

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator

import tokloom


def epochs(model, loader):
    """For each epoch and step: the rows, the loss and the largest gradient."""
    for _ in range(2):
        steps = []
        for batch in loader:
            model.zero_grad()
            (loss := model(**batch).loss).backward()
            rows = [bytes(row[(row >= 0) & (row < 256)].tolist()).decode() for row in batch["labels"]]
            steps.append([rows, loss.item(), max(one.grad.abs().max().item() for one in model.parameters())])
        assert len(steps) == len(loader)
        yield steps


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=257, **sizes))
    together, seen = torch.nn.parallel.DistributedDataParallel(llama), {}
    for size in (1, 2, 3):
        seen[f"plain {size}"] = list(epochs(together, tokloom.loader(sys.argv[1], batch_size=size)))
        prepared = Accelerator(cpu=True).prepare(tokloom.loader(sys.argv[1], batch_size=size))
        seen[f"accelerate {size}"] = list(epochs(together, prepared))
    print(json.dumps(seen))
    dist.destroy_process_group()
