"""The commands in this process, and everything that lies in a folder."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tokloom
from tests.stored.make import save_byte_tokenizer
from tokloom.cli.main import main

EOS = 256


class Done(NamedTuple):
    status: int
    stdout: str
    stderr: str


def call(*words, status=0):
    """`status=None` takes any."""
    with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
        try:
            main(list(map(str, words)))
            ended = 0
        except SystemExit as stop:
            ended = stop.code
    assert status in (None, ended), stderr.getvalue()
    return Done(ended, stdout.getvalue(), stderr.getvalue())


def run(tokenizer, *words, data="data", out="out", preset="corpus", status=0):
    """A word with `=` sets a parameter."""
    changes = [f"tokenise.tokenizer={tokenizer}", "runtime.workers=1", *map(str, words)]
    flags = [f"-S{word}" if "=" in word else word for word in changes]
    return call("run", "--preset", preset, "--data", data, "--out", out, *flags, status=status)


def job(model, *words, data="data", status=0):
    """`tokloom run` as a new user types it: a model, some data and no preset."""
    flags = [f"-S{word}" if "=" in word else word for word in ("runtime.workers=1", *map(str, words))]
    named = ["--model", model] if model else []
    return call("run", *named, "--data", data, "--out", "out", *flags, status=status)


def byte_model(folder, model_type="llama", **config):
    """The files of a model of that type, with the byte tokenizer."""
    save_byte_tokenizer(folder)
    Path(folder, "config.json").write_text(json.dumps({"model_type": model_type, **config}))
    return Path(folder)


def stored_texts(split="all", out="out"):
    """The examples of a result of the byte tokenizer, without their EOS and last line break."""
    examples = tokloom.load(out, split)
    return [
        bytes(one.input_ids[one.input_ids < EOS].tolist()).decode().removesuffix("\n") for one in examples
    ]


def tokenise(tokenizer, source, out, *words, status=0):
    return call("tokenise", source, out, "--tokenizer", tokenizer, "--num-workers", 1, *words, status=status)


def everything(folder):
    """Each file's bytes, each link's target and None for each folder, hidden ones too."""
    return {
        str(path): os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def put(path, content=b"mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path)


def texts_of(path, skip=0):
    """The documents of a .bin file of the byte tokenizer."""
    if not Path(path).exists():
        return []
    ids = np.fromfile(path, np.uint16, offset=skip)
    return [bytes(part[:-1].tolist()).decode() for part in np.split(ids, np.flatnonzero(ids == EOS) + 1)[:-1]]
