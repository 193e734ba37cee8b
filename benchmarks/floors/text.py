"""Gzipped JSON Lines to GPT-2's ids. Arguments: the folder, and a tokenizer.json."""

import hashlib
import sys
import tempfile
from pathlib import Path

import fastokens
import msgspec
import numpy as np
from isal import igzip
from xxhash import xxh3_128_digest

from benchmarks.floors import report, step

EOS, WORKERS = 50256, 2


class Document(msgspec.Struct):
    text: str


def run_worker(files: list[Path], definition: str) -> None:
    """Each has a tokenizer of its own, whose cache starts empty."""
    with step("load the tokenizer, in each worker"):
        tokenizer = fastokens.Tokenizer.from_file(definition)
    with tempfile.TemporaryFile() as out:
        for file in files:
            with step("unzip"):
                content = igzip.decompress(file.read_bytes())
            with step("parse"):
                texts = [one.text for one in msgspec.json.Decoder(Document).decode_lines(content)]
            with step("hash each text"):
                list(map(xxh3_128_digest, map(str.encode, texts)))
            with step("encode"):
                values, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
            with step("to uint16, with EOS"):
                ids = np.insert(
                    np.frombuffer(values, "<u4").astype(np.uint16), np.frombuffer(offsets, "<i8")[1:], EOS
                )
            with step("hash and write the ids"):
                hashlib.sha256(ids.data)
                out.write(ids.data)


if __name__ == "__main__":
    listed = sorted(Path(sys.argv[1]).iterdir())
    for worker in range(WORKERS):
        run_worker(listed[worker * len(listed) // WORKERS :][: len(listed) // WORKERS], sys.argv[2])
    report()
