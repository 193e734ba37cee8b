"""The tokenise stage: each record's text to ids, with a loss mask and a slot for each image."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tokloom.core.code import version
from tokloom.core.errors import UserError
from tokloom.core.runner import Runner, Task
from tokloom.core.store import Store
from tokloom.core.terminal import log, plural
from tokloom.pipeline.run import Run
from tokloom.text.engines import Disagreement
from tokloom.text.resolve import resolve
from tokloom.text.shard import Options, tokenise_shard
from tokloom.text.tokenizer import DEFINITION, Loadable, saved_files

T = TypeVar("T")

LIBRARIES = ("tokenizers", "fastokens", "jinja2")
TEXT_MEMORY = 20  # bytes of working memory for each byte of a shard's text
DEFINITION_MEMORY = 60  # and of a tokenizer's definition, once both engines have loaded it


def tokenise(run: Run) -> str:
    settings, max_len = run.settings.tokenise, run.settings.text_max_len
    loadable = resolve(settings)
    own = len(loadable.tokenizer.head) + len(loadable.tokenizer.tail)
    if max_len is not None and max_len <= own:
        raise UserError(f"text_max_len: the tokenizer itself adds {own} tokens; allow at least {own + 1}")
    records, shared = run.store("sample/records"), within_reach(run.runner, loadable)

    def build(fast: bool) -> None:
        options = Options(max_len, settings.prefix, settings.train_on, fast)
        tasks = (
            Task(
                [shard.summary["text"], loadable.tokenizer, options],
                (records.path(at, "records.arrow"), shared, options),
                TEXT_MEMORY * shard.files["records.arrow"].size,
            )
            for at, shard in enumerate(records.shards)
        )
        with run.writer("tokenise") as writer:
            for name, content in saved_files(loadable).items():
                writer.write_file(f"tokenizer/{name}", content)
            for result in run.runner.map(tokenise_shard, tasks, libraries=LIBRARIES):
                writer.link_shard(result.shard, result.folder)
            writer.meta = {
                "tokenizer": loadable.tokenizer,
                "name": settings.tokenizer,
                "text_max_len": max_len,
                "prefix": settings.prefix,
                "train_on": settings.train_on,
                "versions": {name: version(name) for name in ("transformers", "tokenizers")},
                "inputs": {"sample/records": records.digest},
            }

    fast_or_reference(run.runner, build)
    return _summary(run, run.store("tokenise"))


def fast_or_reference(runner: Runner, work: Callable[[bool], T]) -> T:
    """Do the work on the fast path; if that is ever caught disagreeing, do all of it again without."""
    try:
        return work(True)
    except Disagreement as error:
        log.warning(f"{error}; the reference redoes all the work")
        runner.take_tally()
        return work(False)


def within_reach(runner: Runner, loadable: Loadable) -> Loadable:
    """Make room for the tokenizer in each worker. Those on other machines find it in the work cache."""
    definition = saved_files(loadable).get(DEFINITION, b"")
    runner.reserve(DEFINITION_MEMORY * len(definition))
    if not definition or not runner.remote:
        return loadable
    key = loadable.tokenizer.sha256[:40]
    if runner.cache.get(key) is None:
        runner.cache.put(key, 0, {DEFINITION: definition}, {})
    return loadable._replace(place=runner.cache.path(key))


def _summary(run: Run, store: Store) -> str:
    lengths = np.concatenate([store.ragged(at, "ids").lengths for at in range(len(store.shards))])
    lines = [
        f"tokenise: {plural(int(lengths.sum()), 'token')} in {plural(len(lengths), 'record')}, lengths "
        f"{lengths.min():,} to {lengths.max():,}, mean {lengths.mean():,.1f}; {run.runner.take_tally()}"
    ]
    if truncated := np.count_nonzero(store.column("cut")):
        lines.append(f"  cut {plural(int(truncated), 'record')} at text_max_len {run.settings.text_max_len}")
    if failed := store.reasons():
        lines.append(f"  could not use {len(failed):,}, which pack lists as dropped")
    return "\n".join(lines)
