"""Around the one pass: checkpoints, the status that a monitor reads, and putting the files into OUT."""

import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokloom.core import files
from tokloom.core.errors import TokloomError, UserError
from tokloom.core.runner import Runner, Tally
from tokloom.core.settings import RuntimeSettings
from tokloom.core.store import MANIFEST, Manifest, read_manifest, to_json
from tokloom.pipeline.corpus import Job, Step, write_corpus
from tokloom.pipeline.status import STATE, STATUS, Status, StatusFile, read_status
from tokloom.pipeline.survey import unchanged
from tokloom.pipeline.tokenise import fast_or_reference

JOURNAL = f"{STATE}/written.json"  # the names that tokloom may have put into OUT, even if it then died


class Checkpoints(NamedTuple):
    folder: str | None = None  # None keeps them in OUT
    keep: bool = True
    resume: bool = True


def tokenise_corpus(
    job: Job,
    out: str,
    runtime: RuntimeSettings,
    checkpoints: Checkpoints,
    status: Status,
    show: Callable[[Status], None],
) -> tuple[Manifest, Tally]:
    """Write the corpus into `out`, a folder or a URL. An earlier result stays until the new one is whole."""
    out = files.absolute(out)
    with ExitStack() as stack:
        stack.enter_context(files.sole_writer(out))
        _refuse_running(out)
        owned = _owned(out)
        _refuse_foreign(out, {MANIFEST} - owned)
        scratch = (
            stack.enter_context(tempfile.TemporaryDirectory()) if files.is_url(out) else f"{out}/{STATE}"
        )
        building = Path(scratch, "building")
        stack.callback(files.remove, building)
        stack.callback(files.remove, passing := f"{out}/{STATE}/scratch")
        work = (checkpoints.folder or f"{out}/{STATE}/checkpoints") if checkpoints.keep else passing
        folders = [f"{out}/{STATE}", *([checkpoints.folder] if checkpoints.folder else [])]
        board = stack.enter_context(StatusFile(folders, status))
        # Checkpoints are not held to a size limit: resuming needs them all.
        runtime = replace(runtime, work_dir=work, work_max_gb=math.inf)
        runner = Runner(runtime, reuse=checkpoints.resume, keep=checkpoints.keep, progress=False)
        used: set[str] = set()

        def advance(step: Step) -> None:
            used.add(step.result.folder.rpartition("/")[2])
            board.advance(step.documents, step.tokens, step.bytes, step.result.reused)
            show(status)

        def attempt(fast: bool) -> None:
            board.restart()
            write_corpus(job, runner, building, fast, advance)

        with runner, unchanged([job.source]):
            fast_or_reference(runner, attempt)
        manifest = _install(building, out, owned)
        if not checkpoints.folder:
            runner.cache.trim(0, keep=used)
    return manifest, runner.take_tally()


def _refuse_running(out: str) -> None:
    """An object store has no locks, so the other run's status stands in for one."""
    if files.is_url(out) and files.exists(f"{out}/{STATE}/{STATUS}") and read_status(out).verdict == "alive":
        raise UserError(f"{out}: another tokloom run is writing here; wait for it, or write elsewhere")


def _owned(out: str) -> set[str]:
    names: set[str] = set()
    with suppress(FileNotFoundError, msgspec.DecodeError):
        names |= msgspec.json.decode(files.read_bytes(f"{out}/{JOURNAL}"), type=set[str])
    with suppress(TokloomError):
        manifest = read_manifest(out)
        names |= {MANIFEST, *manifest.files} if manifest.kind == "corpus" else set()
    return {name for name in names if ".." not in name.split("/")}


def _refuse_foreign(out: str, names: set[str]) -> None:
    for name in sorted(names):
        if files.exists(f"{out}/{name}"):
            raise UserError(f"{out}/{name}: tokloom did not write this; move it, or choose another OUT")


def _install(building: Path, out: str, owned: set[str]) -> Manifest:
    manifest = read_manifest(building)
    names = [*manifest.files, MANIFEST]
    _refuse_foreign(out, set(names) - owned)
    files.write_bytes(f"{out}/{JOURNAL}", to_json(sorted(owned | set(names))))
    for name in (MANIFEST, *sorted(owned - set(names))):
        files.remove(f"{out}/{name}")
    for name in names:
        files.move(building / name, f"{out}/{name}")
    files.write_bytes(f"{out}/{JOURNAL}", to_json(sorted(names)))
    return manifest
