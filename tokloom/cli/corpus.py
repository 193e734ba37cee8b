"""`tokloom tokenise`, `count` and `monitor`: a text corpus in one pass."""

import argparse
import time
from typing import TYPE_CHECKING, Any, get_args

from tokloom.cli.arguments import Commands, amount, natural, positive, share
from tokloom.core.errors import TokloomError, UserError, plural
from tokloom.core.settings import Compression, Documents, OwnSplits, Unsupported
from tokloom.core.terminal import log, say
from tokloom.files import storage

if TYPE_CHECKING:
    from tokloom.pipeline.corpus import Corpus

# The workers (None for all cores) and the documents in a call, unless flags say otherwise.
MODES = {"hybrid": (None, 1000), "batch": (1, 1000), "streaming": (1, 16)}
SAMPLE_FLAGS = (
    "val_share",
    "test_share",
    "max_rejected",
    "unsupported",
    "own_splits",
    "allow_leaks",
    "max_leaked",
)
READING = ("source.config", "source.split", "source.sheet")  # what -S may set for `count`
# What -S may set. The other parameters have a flag, or are about rows, images or conversations.
PARAMETERS = (
    "filter.",
    "sample.",
    "sample_size",
    "source.formatted",
    *READING,
    "text_max_len",
    "tokenise.prefix",
    "tokenise.special_tokens",
    "export.shuffle",
    "export.part_tokens",
)


def add_commands(commands: Commands) -> None:
    parser = commands.add_parser("tokenise", aliases=["tokenize"], help="tokenise a text corpus in one pass")
    _add_input(parser, "filter.min_chars=200 or sample.dedup=near")
    add = parser.add_argument
    add("out", metavar="OUT", help="a folder, or a URL such as s3://bucket/folder")
    add("--val-share", type=share, default=0.0, help="share of documents for val")
    add("--test-share", type=share, default=0.0, help="share of documents for test")
    meaning = "with a share: keep the source's val and test (default), or replace them"
    add("--own-splits", default="keep", choices=get_args(OwnSplits), help=meaning)
    add(
        "--max-rejected",
        type=share,
        default=0.05,
        help="share of damaged records above which it fails (0.05)",
    )
    add("--allow-leaks", action="store_true", help="keep training documents that repeat held-out ones")
    add("--max-leaked", type=share, default=0.1, help="share of train that may be left out for that (0.1)")
    meaning = "for a sound record that cannot be read (default: stop)"
    add("--unsupported", default="stop", choices=get_args(Unsupported), help=meaning)
    formats, codecs = ("arrow", "parquet", "bin", "llmc", "megatron"), get_args(Compression)
    add("--output-format", choices=formats, help="default: arrow, or parquet with gzip or snappy")
    add("--compression", type=str.lower, default="none", choices=codecs, help="for parquet; arrow has zstd")
    add("--max-seq-length", type=positive, help="tokens in a row of arrow or parquet (2048)")
    add("--chunk-size", type=positive, help="documents in an arrow or parquet file (10,000)")
    add("--mode", default="hybrid", choices=list(MODES), help="all cores, one process, or the least memory")
    add("--batch-size", type=positive, help="documents in a tokenizer call")
    add("--scheduler", metavar="ADDRESS", help="a Dask scheduler's address, or local")
    add("--resume", action=argparse.BooleanOptionalAction, default=True, help="reuse finished shards")
    add("--no-checkpoint", action="store_true", help="keep no shards for a later run")
    add("--checkpoint-dir", metavar="DIR", help="default: OUT/.tokloom/checkpoints")
    add("--checkpoint-interval", type=positive, metavar="N", help="checkpoint at least every N files")
    add("--no-rich-ui", action="store_true", help="print plain progress lines instead of a bar")
    add("--report-interval", type=positive, default=1000, metavar="N", help="documents between those lines")
    parser.set_defaults(run=tokenise)

    parser = commands.add_parser("count", help="estimate or count a corpus's tokens")
    _add_input(parser, "source.config=en")
    parser.add_argument("--sample-size", type=positive, default=1000, help="documents to sample (1,000)")
    parser.add_argument("--exact", action="store_true", help="count them all")
    parser.set_defaults(run=count)

    parser = commands.add_parser("monitor", help="watch a run from another terminal")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument(
        "--checkpoint-dir", metavar="DIR", help="the run's checkpoint folder, if OUT is not readable"
    )
    parser.add_argument("--continuous", action="store_true", help="keep watching until the run ends")
    parser.set_defaults(run=monitor)


def _add_input(parser: argparse.ArgumentParser, examples: str) -> None:
    add = parser.add_argument
    add("input", metavar="IN", help="a file, folder or glob, or OWNER/NAME on the hub")
    add("--tokenizer", default="openai-community/gpt2", help="a hub name, a folder or tiktoken:NAME")
    add("--model", help="the same, for the model that is trained: no row is longer than its context")
    add("--trust-remote-code", action="store_true", help="let a tokenizer run its own code")
    meaning = "a name or a path such as a.b; repeat it to join fields (default: detected)"
    add("--text-field", action="append", metavar="NAME", help=meaning)
    add("--ignore", action="append", metavar="NAME", help="a field that is left out on purpose; repeatable")
    add("--input-format", metavar="FORMAT", help="json, jsonl, txt, parquet or arrow (default: detected)")
    separators = get_args(Documents)
    add("--documents", default="auto", choices=separators, help="what separates the documents of a .txt")
    add("--encoding", help="of text that is not UTF-8, such as cp1250")
    add("--no-append-eos", action="store_true", help="append no EOS to a document")
    add("--eos-token", metavar="TOKEN", help="the EOS token (default: the tokenizer's)")
    add("--seed", type=natural, default=42, help="random seed for splitting and sampling")
    add("--num-workers", type=positive, help="default: all cores")
    add("--max-memory-gb", type=amount, help="default: half of the machine's")
    meaning = f"set a parameter that has no flag, such as {examples}"
    add("-S", "--set-param", action="append", default=[], metavar="KEY=VALUE", help=meaning)


def _open_corpus(arguments: argparse.Namespace, allowed: tuple[str, ...], **sections: Any) -> "Corpus":
    """The flags that `tokenise` and `count` share, as settings. `sections` are the other flags' settings."""
    import psutil

    from tokloom.pipeline.corpus import Corpus
    from tokloom.pipeline.settings import build_settings
    from tokloom.sources.listing import split_location

    data, path = split_location(arguments.input)
    source = {"path": path, "format": arguments.input_format, "documents": arguments.documents}
    names = arguments.text_field or [None]
    source |= {"encoding": arguments.encoding, "fields": {"text": names if len(names) > 1 else names[0]}}
    source |= {"ignore": arguments.ignore or []}
    tokenise = {name: getattr(arguments, name) for name in ("tokenizer", "eos_token", "trust_remote_code")}
    tokenise["tokenizer"] = arguments.model or arguments.tokenizer
    memory = arguments.max_memory_gb or round(psutil.virtual_memory().total / 2**31, 1)
    shared = {"data": data, "source": source, "seed": arguments.seed, "tokenise": tokenise}
    shared |= {"model": arguments.model}
    shared |= {"pack": {"append_eos": not arguments.no_append_eos}, "runtime": {"max_memory_gb": memory}}
    changes = [_parameter(change, allowed) for change in arguments.set_param]
    settings = build_settings("corpus", [shared, sections, *changes])
    if settings.export.part_tokens and settings.export.formats[0] in ("arrow", "parquet"):
        raise UserError(
            "-S export.part_tokens: --chunk-size decides the files of arrow and parquet; take it out"
        )
    corpus = Corpus.open(settings)
    detected = "; ".join(f"{key} {value}" for key, value in corpus.source.found.items())
    size = f"{plural(len(corpus.source.files), 'file')}, {corpus.source.size / 1e6:,.1f} MB"
    log.info(f"{arguments.input}: {size}; {detected}")
    return corpus


def _parameter(change: str, allowed: tuple[str, ...]) -> dict[str, Any]:
    from tokloom.core.config import parse_change

    keys = parse_change(change)
    if not change.strip().startswith(allowed):
        listed = ", ".join(name + "*" * name.endswith(".") for name in allowed)
        raise UserError(f"-S {change}: this command takes only {listed}; use a flag, or `tokloom run`")
    return keys


def _with_flags(message: str) -> str:
    """The stages' messages name parameters, some of which are flags here."""
    message = message.replace("set sample.allow_leaks: true", "pass --allow-leaks")
    for name in SAMPLE_FLAGS:
        flag = f"--{name.replace('_', '-')}"
        message = message.replace(f"set sample.{name}:", f"pass {flag}").replace(f"sample.{name}", flag)
    return message


def _output_format(arguments: argparse.Namespace) -> str:
    from tokloom.pipeline.settings import COMPRESSIONS, check_compression

    chosen: str = arguments.output_format or "arrow"
    if not arguments.output_format and arguments.compression not in COMPRESSIONS["arrow"]:
        chosen = "parquet"
        log.info(f"writing Parquet, since Arrow has no {arguments.compression} (--output-format)")
    check_compression("--compression", arguments.compression, chosen)
    table_flags = {"--max-seq-length": arguments.max_seq_length, "--chunk-size": arguments.chunk_size}
    for flag, value in table_flags.items():
        if value and chosen not in COMPRESSIONS:
            log.warning(f"{flag} is for arrow and parquet; {chosen} holds whole documents end to end")
    return chosen


def tokenise(arguments: argparse.Namespace) -> None:
    try:
        _tokenise(arguments)
    except UserError as error:
        raise UserError(_with_flags(str(error))) from error


def _tokenise(arguments: argparse.Namespace) -> None:
    from tokloom.pipeline.corpus import Checkpoints, tokenise_corpus
    from tokloom.runner.progress import Progress
    from tokloom.store.ledger import listing, unused_lines

    output_format = _output_format(arguments)
    out, location = arguments.out, storage.absolute(arguments.input)
    if f"{storage.absolute(out)}/".startswith(f"{location}/"):
        raise UserError(f"{out} lies in {arguments.input}, so it would be read too; choose another OUT")
    workers, batch_size = MODES[arguments.mode]
    if arguments.mode == "batch" and (arguments.num_workers or 1) > 1:
        log.info("--mode batch is one process, so --num-workers does nothing")
    elif arguments.num_workers:
        workers = arguments.num_workers
    sample = {name: getattr(arguments, name) for name in SAMPLE_FLAGS} | {"split_seed": arguments.seed}
    export = {"formats": [output_format], "compression": arguments.compression}
    if arguments.chunk_size and output_format in ("arrow", "parquet"):
        export["chunk_size"] = arguments.chunk_size
    pack = {"max_len": arguments.max_seq_length} if arguments.max_seq_length else {}
    runtime = {"workers": workers or "auto", "scheduler": arguments.scheduler}
    corpus = _open_corpus(arguments, PARAMETERS, sample=sample, pack=pack, export=export, runtime=runtime)
    batch_size = arguments.batch_size or batch_size
    corpus = corpus._replace(batch_size=batch_size, files_per_shard=arguments.checkpoint_interval)
    checkpoints = Checkpoints(arguments.checkpoint_dir, not arguments.no_checkpoint, arguments.resume)
    folders = [storage.absolute(out), *filter(None, [checkpoints.folder])]
    progress = Progress(folders, plain=arguments.no_rich_ui, interval=arguments.report_interval)
    status = progress.status
    status.input, status.reading = arguments.input, corpus.settings.sources[0]
    meta, tally = tokenise_corpus(corpus, folders[0], checkpoints, progress)
    status.documents = meta.records["kept"]  # without the leaks
    status.tokens = sum(split.tokens for split in meta.splits.values())
    lines = [f"wrote {out} as {meta.format}: {status.totals()}; {tally}", *meta.split_lines()]
    lines += [f"  {meta.type_note()}"] if meta.dtype else []
    for split in ("val", "test"):
        if sample[f"{split}_share"] and split not in meta.splits:
            lines.append(f"  {split}: no document fell into it; raise --{split}-share")
    if meta.rejected:
        count, reasons = meta.records["rejected"], listing(meta.rejected)
        lines.append(f"  rejected {count:,} (--max-rejected), listed in rejected.jsonl:{reasons}")
    if repeats := meta.records.get("duplicates"):
        what = "other" if corpus.settings.sample.dedup else "held-out"
        lines.append(f"  left out {repeats:,} that repeat {what} documents, listed in duplicates.jsonl")
    if filtered := meta.records.get("filtered"):
        lines.append(f"  filtered {filtered:,}, listed in filtered.jsonl")
    if unsampled := meta.records.get("not_sampled"):
        lines.append(f"  {unsampled:,} not sampled (sample_size)")
    if meta.skipped:
        lines.append(f"  skipped {plural(meta.skipped, 'file')}, listed in skipped.jsonl")
    lines += [f"  {line}" for line in unused_lines(meta.unused, "--ignore NAME leaves a field out")]
    say("\n".join(lines))


def count(arguments: argparse.Namespace) -> None:
    from tokloom.inspection.count import count_all, estimate
    from tokloom.runner.runner import Runner

    corpus = _open_corpus(arguments, READING, runtime={"workers": arguments.num_workers or "auto"})
    draws = arguments.sample_size
    with Runner.temporary(corpus.settings.runtime) as runner:
        counted = count_all(corpus, runner) if arguments.exact else estimate(corpus, runner, draws)
    eos = "" if corpus.eos is None else ", with an EOS after each"
    if counted.margin is None:
        print(f"{plural(counted.tokens, 'token')} in {plural(counted.documents, 'document')}{eos} (exact)")
    else:
        margin = f"± {counted.margin:,} ({counted.margin / max(counted.tokens, 1):.1%}, at 95% confidence)"
        documents = f"about {counted.documents:,} documents{eos}"
        print(f"about {counted.tokens:,} tokens {margin} in {documents}; from {draws:,} draws")
    if counted.rejected:
        print(f"not counted: {plural(counted.rejected, 'bad record')}; `tokloom check` shows why")


def monitor(arguments: argparse.Namespace) -> None:
    from tokloom.runner.progress import read_status

    while True:
        status = read_status(arguments.out, arguments.checkpoint_dir)
        if status.health != "alive":
            # It may have finished, and gone, since the file was read.
            status = read_status(arguments.out, arguments.checkpoint_dir)
            break
        print(f"alive: {status.line()}", flush=True)
        if not arguments.continuous:
            return
        time.sleep(1)
    if status.health == "finished":
        print(f"finished: {status.totals()}")
        return
    print(f"dead: at {status.share:.0%}, after {status.totals()}")
    cause = status.error or "killed"
    raise TokloomError(f"the run stopped ({cause}); the same command resumes it")
