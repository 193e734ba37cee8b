"""A corpus to token files through datatrove, unshuffled."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    source, out = sys.argv[1:]
    tokenizer = DocumentTokenizer(
        f"{out}/tokens",
        tokenizer_name_or_path="openai-community/gpt2",
        eos_token="<|endoftext|>",
        shuffle_documents=False,
    )
    LocalPipelineExecutor(
        [JsonlReader(source), tokenizer], tasks=2, workers=2, logging_dir=f"{out}/logs"
    ).run()
