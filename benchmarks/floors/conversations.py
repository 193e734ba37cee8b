"""Conversations to ids, with no loss mask. Arguments: JSON Lines of `messages`, and a model."""

import hashlib
import itertools
import sys
import tempfile
from pathlib import Path

import minijinja
import msgspec

from benchmarks.floors import report, step
from tokloom.core.settings import TokeniseSettings
from tokloom.tokenizer.engines import _fastokens
from tokloom.tokenizer.equivalents import equivalent
from tokloom.tokenizer.resolve import resolve
from tokloom.tokenizer.tokenizer import from_definition, read_definition

WORKERS, BATCH = 2, 500


def run_worker(lines: list[bytes], model: str) -> None:
    tokenizer, folder, _ = resolve(TokeniseSettings(tokenizer=model))
    # SmolVLM2's definition is quick only as tokloom rewrites it.
    definition, adapted = equivalent(given := read_definition(folder), from_definition(given))
    with step("load the tokenizer, in each worker"):
        encode = adapted(_fastokens(definition.decode(), False))
    templates = minijinja.Environment(trim_blocks=True, lstrip_blocks=True, globals=tokenizer.special_tokens)
    templates.add_template("chat", tokenizer.chat_template)
    waiting = iter(lines)
    with tempfile.TemporaryFile() as out:
        while batch := list(itertools.islice(waiting, BATCH)):
            with step("parse"):
                rows = list(map(msgspec.json.decode, batch))
            with step("render with minijinja"):
                texts = [templates.render_template("chat", **row) for row in rows]
            with step("encode"):
                ids = encode(texts).values
            with step("hash and write the ids"):
                hashlib.sha256(ids.data)
                out.write(ids.data)


if __name__ == "__main__":
    listed = Path(sys.argv[1]).read_bytes().splitlines()
    for worker in range(WORKERS):
        run_worker(listed[worker::WORKERS], sys.argv[2])
    report()
