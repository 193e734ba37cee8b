"""Gzipped JSON Lines to train.bin with gigatoken, in three ways. None keeps checkpoints or hashes.

`files`: gigatoken reads the files itself on two threads. `processes`: two processes do so on one thread each.
`batches`: two processes unzip with ISA-L and parse with msgspec, and gigatoken only encodes.
"""

import sys
from multiprocessing import Pool
from pathlib import Path

import awkward as ak
import gigatoken
import msgspec
import numpy as np
from isal import igzip

EOS = 50256
way, corpus, out, definition = sys.argv[1], *map(Path, sys.argv[2:])
tokenizer = gigatoken.Tokenizer.from_json(definition.read_bytes())


class Document(msgspec.Struct):
    text: str


def with_eos(ids):
    return np.insert(ak.to_numpy(ak.flatten(ids)).astype(np.uint16), np.cumsum(ak.to_numpy(ak.num(ids))), EOS)


def encode(paths):
    if way == "batches":
        documents = msgspec.json.Decoder(Document).decode_lines(igzip.decompress(paths[0].read_bytes()))
        return with_eos(tokenizer.encode_batch([one.text for one in documents], parallel=False))
    source = gigatoken.JsonlFileSource(list(map(str, paths)), field="text")
    return with_eos(tokenizer.encode_files(source, parallel=way == "files"))


if __name__ == "__main__":
    files, step = sorted(corpus.iterdir()), 8 if way == "files" else 1
    groups = [files[start : start + step] for start in range(0, len(files), step)]
    with open(out / "train.bin", "wb") as file:
        for ids in map(encode, groups) if way == "files" else Pool(2).imap(encode, groups):
            file.write(ids)
