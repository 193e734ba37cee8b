"""What comparing with a model's official processor showed.

The comparison takes seconds, so it is kept in the user's cache. The key covers the model's files, the
versions of the libraries, and the code that is compared.
"""

import hashlib
import importlib
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from tokloom.core.errors import TokloomError, UserError
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.runner.fingerprints import stage_digest, version
from tokloom.text.resolve import local_identity
from tokloom.vision.checkpoint import Checkpoint
from tokloom.vision.encoding import Encoding
from tokloom.vision.families.table import FAMILIES
from tokloom.vision.processed import FOLDER, Processed

CACHE, VERDICT = "verdicts", "verdict.json"  # in the user's cache, and in each folder there
LIBRARIES = ("transformers", "tokenizers", "pillow", "torch", "torchvision", "num2words")
PROOF = "tokloom.model.proof"


class Request(Struct, frozen=True):
    model: str
    fast: Encoding | None  # at the model's own size, if a fast family claims the model
    has_processor: bool  # and not only an image processor
    trust: bool  # its tokenizer's code
    folder: str  # for the processor's files


class Verdict(Struct, frozen=True):
    pixels_equal: bool  # the fast family's are those of the official image processor
    difference: str | None = None  # what the fast family gives that the processor does not
    processed: Processed | None = None  # the processor itself can be used, in place of a fast family
    unchecked: str | None = None  # why the processor was of no use, as a reference or by itself
    lacks_package: bool = False


def verdict_on(checkpoint: Checkpoint, fast: Encoding | None, trust: bool) -> tuple[Verdict, Path]:
    """The verdict, and the folder of the processor's files if it has `processed`."""
    model = "@".join(filter(None, [checkpoint.source, checkpoint.revision]))
    identity = local_identity(Path(model)) if checkpoint.local else [checkpoint.source, checkpoint.revision]
    code = stage_digest("encode")
    key = msgspec.json.encode([identity, fast, trust, list(map(version, LIBRARIES)), code])
    folder = storage.user_cache() / CACHE / hashlib.sha256(key).hexdigest()[:32]
    with suppress(OSError, ValueError):
        verdict = msgspec.json.decode((folder / VERDICT).read_bytes(), type=Verdict)
        if not verdict.processed or storage.tree_digest(folder / FOLDER) == verdict.processed.digest:
            return verdict, folder / FOLDER

    log.info(f"comparing with the official processor of {checkpoint.given}, which is done once")
    needed = FAMILIES[fast.layout].processor_files if fast else ("tokenizer_config.json",)
    has_processor = bool(needed) and all(map(checkpoint.read, needed))
    with tempfile.TemporaryDirectory() as scratch:
        verdict = _ask(Request(model, fast, has_processor, trust, scratch))
        for file in Path(scratch).iterdir() if verdict.processed else ():
            storage.write_bytes(folder / FOLDER / file.name, file.read_bytes())
    # What failed may work after an install, or once the hub answers.
    is_usable = verdict.processed or (verdict.pixels_equal and not verdict.difference)
    hub_may_have_failed = has_processor and not (checkpoint.local or verdict.lacks_package)
    if is_usable and not (verdict.unchecked and hub_may_have_failed):
        storage.write_bytes(folder / VERDICT, msgspec.json.encode(verdict))
    return verdict, folder / FOLDER


def _ask(request: Request) -> Verdict:
    """A child process spares this one the memory of transformers, and leaves it able to fork."""
    if "transformers" in sys.modules:
        verdict: Verdict = importlib.import_module(PROOF).prove(request)
        return verdict
    child = subprocess.run([sys.executable, "-m", PROOF, msgspec.json.encode(request)], capture_output=True)
    if child.returncode:
        raise TokloomError(f"checking {request.model} failed: {child.stderr.decode(errors='replace')[-500:]}")
    answer = msgspec.json.decode(child.stdout.splitlines()[-1], type=Verdict | str)
    if isinstance(answer, str):
        raise UserError(answer)
    return answer


def forget_verdicts() -> None:
    """TOKLOOM_CACHE may name a folder that holds other things too."""
    for folder in (storage.user_cache() / CACHE).glob("[0-9a-f]" * 32):
        if (folder / VERDICT).is_file():
            storage.remove(folder)
