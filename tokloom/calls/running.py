"""`tokloom.run` and `tokloom.preview`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tokloom.api import Dataset, load
from tokloom.calls.sources import Entry, entries_of, gather, with_shared_keys
from tokloom.core.errors import NothingLeft, UserError
from tokloom.core.terminal import log, logging_to_stderr
from tokloom.dataset.examples import Example, ExampleList, Examples
from tokloom.files import storage
from tokloom.pipeline.all_stages import STAGES, new_folder, run_all
from tokloom.pipeline.job import start_job
from tokloom.pipeline.pack import pack
from tokloom.pipeline.run import Run
from tokloom.pipeline.settings import build_settings, merged
from tokloom.runner.cache import default_folder
from tokloom.runner.pickling import send
from tokloom.runner.user_code import PASSED, passed

Location = str | os.PathLike[str]
Functions = dict[str, tuple[str, Callable[..., Any]]]  # by name, each after the key that it was given for


def run(data: Any, model: Location | None = None, out: Location | None = None, **parameters: Any) -> Dataset:
    """Build a result as `tokloom run` does, and return it as `load` does.

    `data` is a path, a name on the hub, a `Dataset`, a `DatasetDict`, a data frame, a list of rows, or a list
    of sources. A source is any of the others, or a dict with one under `path`, and its own settings.

    `parameters` are `preset`, and those of params.yaml with a dict for a section: `pack={"max_len": 4096}`.
    A source's keys, such as `map` or `prompt`, may be given too, and then hold for all sources.
    `map` and `filter.steps` take functions. `out` defaults to a new folder in `intermediate/`.
    """
    folder = os.path.expanduser(out or new_folder())
    with ExitStack() as stack:
        if not (out and storage.exists(folder)):
            stack.callback(storage.remove_if_empty, folder)
        if not log.hasHandlers():
            stack.enter_context(logging_to_stderr())
        job, described = stack.enter_context(_job(entries_of(data), model, folder, parameters))
        log.info(described)
        for summary in run_all(job):
            log.info(summary)
    return load(folder, data=job.data)


def preview(row: Any, model: Location | None = None, **parameters: Any) -> list[Example]:
    """The examples that one row gives under the parameters of `run`. None if a filter drops it.

    It works in a temporary folder, which goes when the examples do.
    """
    scratch = tempfile.mkdtemp(prefix="tokloom-")
    alone: dict[str, Any] = {"runtime": {"workers": 1, "scheduler": None, "work_dir": f"{scratch}/work"}}
    alone |= {
        "sample": {"val_share": 0, "test_share": 0},
        "pack": {"mix": [], "repeat": [], "max_tokens": None},
    }
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch)
        try:
            with _job([{"path": [row]}], model, f"{scratch}/out", merged(parameters, alone)) as (job, _):
                for stage in STAGES[: STAGES.index(pack) + 1]:
                    stage(job)
        except NothingLeft as why:
            log.warning(str(why))
            return ExampleList()
        examples = Examples.open(job.out, data=job.data, unpacked=True)
        weakref.finalize(examples.stores, stack.pop_all().close)
    return examples[:]


@contextmanager
def _job(
    entries: list[Entry], model: Location | None, out: str, parameters: dict[str, Any]
) -> Iterator[tuple[Run, str]]:
    functions = Functions()
    given = _plain(parameters, "", functions)
    preset = given.pop("preset", None)
    entries = [
        _plain(entry | {"path": None}, "source.", functions) | {"path": entry["path"]} for entry in entries
    ]
    entries = with_shared_keys(entries, given)
    work = (given.get("runtime") or {}).get("work_dir") or default_folder()
    inputs = Path(storage.absolute(default_folder() if storage.is_url(work) else work), "inputs")
    filters = (own for own in (given.get("filter"), *(entry.get("filter") for entry in entries)) if own)
    folder = gather(entries, [own["decontaminate"] for own in filters if own.get("decontaminate")], inputs)
    source = entries if entries[1:] else "auto" if entries[0] == {"path": "auto"} else entries[0]
    layers = [given, {"data": folder, "source": source}]
    layers += [{"model": os.fspath(model)}] if model else []
    with Run.open(build_settings(preset, layers), out) as opened:
        try:
            passed.update(
                {
                    name: send(key, name, function, opened.runner.cache)
                    for name, (key, function) in functions.items()
                }
            )
            yield start_job(opened, preset, layers)
        finally:
            for name in functions:
                passed.pop(name, None)


def _plain(value: Any, key: str, functions: Functions) -> Any:
    """As params.yaml would have it, with a name in place of each function."""
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}{name}.", functions) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key, functions) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not callable(value):
        return value
    if not key.endswith(("map.", "steps.")):
        raise UserError(f"{key[:-1]}: takes no function; only map and filter.steps do")
    inner = getattr(value, "func", value)  # of a partial
    name = stem = PASSED + getattr(inner, "__name__", type(inner).__name__).strip("<>")
    while name in functions and functions[name][1] is not value:
        name = f"{stem}{len(functions) + 1}" if name == stem else f"{name}_"
    functions[name] = "source.map" if key.endswith("map.") else "filter.steps", value
    return name
