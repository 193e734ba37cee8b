"""Keeps a small result of each preset in the present format: `python -m tests.stored.make`.

Run it once for each new format version. An archive that is committed is never made again.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.runs import cli, write_jsonl, write_photo
from tokloom.store.manifest import FORMAT_VERSION

TEXTS = ["Noise, mostly grey.", "Bruit coloré", "More noise"]
EOS = 256
RUNS = {
    "captions": ["source=captions.jsonl", "image_max_len=4", "text_max_len=16"],
    "corpus": [
        "source=corpus.jsonl",
        "pack.max_len=16",
        "export.formats=[bin, llmc, megatron, arrow, parquet]",
    ],
    "chat": ["source=chat.jsonl", "image_max_len=64"],
    "vbpe": ["source=chat.jsonl", "image_max_len=16", "encode.codebook_size=4", "vbpe.num_merges=4"],
}


def save_byte_tokenizer(folder, added=()):
    """Each byte is its own id, so that a test can work out the ids without any tokenizer."""
    backend = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", *added])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(folder)


def write_data(folder):
    for number in range(len(TEXTS)):
        write_photo(folder / f"{number}.png", number, (28, 28))
    pairs = [{"image": f"{number}.png", "text": text} for number, text in enumerate(TEXTS)]
    write_jsonl(folder / "captions.jsonl", pairs)
    write_jsonl(folder / "corpus.jsonl", [{"text": text} for text in TEXTS])
    write_jsonl(
        folder / "chat.jsonl",
        [{"image": row["image"], "prompt": "What?", "answer": row["text"]} for row in pairs],
    )


def _anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if "/." in member.name else member


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"v{FORMAT_VERSION}.tar.xz")
    if archive.exists():
        sys.exit(f"{archive.name} is there already, and stands for what users have stored")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        save_byte_tokenizer("bytes")
        write_data(Path("data"))
        for preset, changes in RUNS.items():
            settings = [word for change in ("tokenise.tokenizer=bytes", *changes) for word in ("-S", change)]
            cli("run", "--preset", preset, "--data", "data", *settings, "--out", preset)
        cli("tokenise", "data/corpus.jsonl", "tokenised", "--tokenizer", "bytes", "--output-format", "bin")
        with tarfile.open(archive, "w:xz", dereference=True) as tar:
            for name in ("data", *RUNS, "tokenised"):
                tar.add(name, filter=_anonymous)
