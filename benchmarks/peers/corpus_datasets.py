"""A corpus to train.bin through `datasets.map`, with tiktoken (as nanoGPT does it) or AutoTokenizer."""

import sys
from pathlib import Path

import datasets
import numpy as np

GPT2, EOS = "openai-community/gpt2", 50256


def with_tiktoken(corpus):
    import tiktoken
    from huggingface_hub import hf_hub_download
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = data_gym_to_mergeable_bpe_ranks(
        *(hf_hub_download(GPT2, name) for name in ("merges.txt", "vocab.json"))
    )
    encoding = tiktoken.Encoding("hub", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})

    def tokenise(row):
        ids = [*encoding.encode_ordinary(row["text"]), EOS]
        return {"ids": ids, "len": len(ids)}

    return corpus.map(tokenise, remove_columns=["text"], num_proc=2)


def with_transformers(corpus):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)

    def tokenise(rows):
        ids = [[*own, EOS] for own in tokenizer(rows["text"], split_special_tokens=True).input_ids]
        return {"ids": ids, "len": list(map(len, ids))}

    return corpus.map(tokenise, batched=True, remove_columns=["text"], num_proc=2)


if __name__ == "__main__":
    engine, source, out = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    files = sorted(map(str, source.iterdir()))
    corpus = datasets.Dataset.from_json(files, cache_dir=str(out / "cache"), num_proc=2)
    tokenised = {"tiktoken": with_tiktoken, "transformers": with_transformers}[engine](corpus)
    with open(out / "train.bin", "wb") as file:
        for batch in tokenised.with_format("numpy").iter(1000):
            np.concatenate(batch["ids"]).astype(np.uint16).tofile(file)
