"""One epoch of clips, by tokloom's loader or by a collator that calls the processor on each file.

    python clip_loaders.py tokloom RESULT
    python clip_loaders.py processor SOURCE MODEL

Prints the tokens that it gave, and the seconds from its first batch to its last.
"""

import json
import sys
import time
from pathlib import Path

import torch

BATCH = 2


def by_processor(source, model):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(model)

    def collate(rows):
        talks = []
        for row in rows:
            kind = "video" if "videos" in row else "audio"
            question, answer = (message["content"].removeprefix(f"<{kind}>") for message in row["messages"])
            clip = {"type": kind, "path": str(Path(source).parent / row[f"{kind}s"][0])}
            asked = {"role": "user", "content": [clip, {"type": "text", "text": question}]}
            talks.append([asked, {"role": "assistant", "content": [{"type": "text", "text": answer}]}])
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(talks, **options, processor_kwargs={"padding": True})

    rows = list(map(json.loads, Path(source).read_text().splitlines()))
    return torch.utils.data.DataLoader(rows, BATCH, collate_fn=collate)


def by_tokloom(result):
    import tokloom

    return tokloom.loader(result, batch_size=BATCH, shuffle=False)


if __name__ == "__main__":
    batches = iter({"tokloom": by_tokloom, "processor": by_processor}[sys.argv[1]](*sys.argv[2:]))
    next(batches)
    start = time.perf_counter()
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    print(tokens, time.perf_counter() - start)
