"""Keeps what comparing with a model's official processor showed, with that processor's files.

A comparison takes seconds, so it is kept in the user's cache. The key covers the model's files, the
versions of the libraries, and the code that is compared.
"""

import hashlib
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from tokloom.core.child import ask_child
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.runner.fingerprints import stage_digest, version
from tokloom.tokenizer.resolve import local_identity

CACHE = "verdicts"  # in the user's cache
VERDICT, FILES = "verdict.json", "processor"  # in each folder there
LIBRARIES = ("transformers", "tokenizers", "pillow", "torch", "torchvision", "num2words")


class HasFiles(Protocol):
    @property
    def digest(self) -> str | None:
        """Of the processor's files, if they are to be kept."""


V = TypeVar("V", bound=HasFiles)


def remembered(
    checkpoint: Checkpoint, question: Any, kind: type[V], ask: Callable[[str], tuple[V, bool]]
) -> tuple[V, Path]:
    """The verdict, and the folder of the processor's files.

    `ask` is given a folder for those, and also says whether its verdict is worth keeping.
    """
    identity = local_identity(Path(checkpoint.source)) if checkpoint.local else checkpoint.pinned
    key = msgspec.json.encode([identity, question, list(map(version, LIBRARIES)), stage_digest("tokenise")])
    folder = storage.user_cache() / CACHE / hashlib.sha256(key).hexdigest()[:32]
    with suppress(OSError, ValueError):
        verdict = msgspec.json.decode((folder / VERDICT).read_bytes(), type=kind)
        if not verdict.digest or storage.tree_digest(folder / FILES) == verdict.digest:
            return verdict, folder / FILES
    log.info(f"comparing with the official processor of {checkpoint.given}, which is done once")
    with tempfile.TemporaryDirectory() as scratch:
        verdict, is_lasting = ask(scratch)
        for file in Path(scratch).iterdir() if verdict.digest else ():
            storage.write_bytes(folder / FILES / file.name, file.read_bytes())
    if is_lasting:
        storage.write_bytes(folder / VERDICT, msgspec.json.encode(verdict))
    return verdict, folder / FILES


def in_child(module: str, prove: Callable[[Any], V], request: Any, kind: type[V]) -> V:
    """So that this process need not import transformers, unless it has."""
    if "transformers" in sys.modules:
        return prove(request)
    return ask_child(module, request, kind, f"checking {request.model}")


def forget_verdicts() -> None:
    """TOKLOOM_CACHE may name a folder that holds other things too."""
    for folder in (storage.user_cache() / CACHE).glob("[0-9a-f]" * 32):
        if (folder / VERDICT).is_file():
            storage.remove(folder)
