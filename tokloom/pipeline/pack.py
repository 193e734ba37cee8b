"""The pack stage: plans which examples share a row. It stores indices, never tokens."""

from msgspec.structs import replace

from tokloom.core.errors import UserError, plural
from tokloom.core.settings import IMAGE_PROMPT
from tokloom.core.terminal import log
from tokloom.dataset.layout import ExampleLayout, PackMeta, build_vocabulary
from tokloom.dataset.planning import write_plan
from tokloom.dataset.stores import Stores
from tokloom.model.limits import check_max_len, settled
from tokloom.pipeline.run import Run
from tokloom.store.ledger import listing
from tokloom.store.record import Kind, kind_counts


def pack(run: Run, *, rows: bool = True) -> str:
    """Without `rows` the plan only serves an export of whole examples, so no model limits it."""
    stores = Stores.open(run.out)
    commits = {stores.tokens.meta.commit, stores.encoded.meta.commit} - {None}
    if len(commits) > 1:
        raise UserError(
            f"model: {stores.tokens.meta.name} changed in the hub's cache between tokenise and encode; "
            "run it again, under DVC with `dvc repro -f`, or name one commit as NAME@COMMIT"
        )
    given = replace(run.settings.pack, mix=run.settings.weights or run.settings.pack.mix)
    if not stores.objective.packs and given.strategy == "auto":
        given = replace(given, strategy="pad")
    if rows:
        check_max_len(stores.tokens.meta.name, stores.profile, given, is_model=stores.tokens.meta.is_model)
    settings, why_unpacked = settled(given, stores.profile, stores.encoding, stores.clip_model)
    if (
        settings.image_prompt != IMAGE_PROMPT
        and not _has_jina_rows(stores)
        and stores.tokens.meta.image_prompt is None
    ):
        log.warning(
            "pack.image_prompt has no effect: it is for captions with a chat model or Qwen's patches, and "
            "there are none"
        )
    reference = stores.new_reference() if stores.encoding or stores.codec else None
    vocabulary = build_vocabulary(
        stores.tokenizer, reference, stores.encoding, stores.merges, settings, stores.codec
    )
    layout = ExampleLayout(stores, vocabulary, settings, reference)
    has_texts = any(sum(shard.summary["kinds"][: Kind.CONVERSATION]) for shard in stores.records.shards)
    if layout.append_eos and has_texts:
        stores.tokenizer.need_eos("tokenise.eos_token", "set pack.append_eos: false")

    with run.writer("pack") as writer:
        writer.meta = meta = write_plan(run.runner, layout, replace(run.settings, pack=settings), writer)
    for finding, key in meta.overused():
        log.warning(f"{finding}; change {key}, or add data")
    return _summary(meta) + (f"\n  not packed: {why_unpacked}" if why_unpacked else "")


def _has_jina_rows(stores: Stores) -> bool:
    has_captions = bool(kind_counts(stores.records.shards).keys() & {Kind.CAPTION, Kind.CONTRASTIVE})
    return has_captions and stores.encoding is not None and stores.encoding.layout == "qwen"


def _summary(meta: PackMeta) -> str:
    settings, vocabulary = meta.settings, meta.vocabulary
    lines = [
        f"pack: {plural(meta.tokens, 'token')} in {plural(meta.rows, 'row')} of up to "
        f"{settings.max_len:,} by {settings.strategy}, {meta.padding:.2%} padding"
    ]
    if vocabulary.size != vocabulary.text_size:
        added = [*vocabulary.appended, *([f"{vocabulary.codes:,} codes"] if vocabulary.codes else [])]
        added += [f"{vocabulary.merges:,} merges"] if vocabulary.merges else []
        lines.append(
            f"  the vocabulary grows from {vocabulary.text_size:,} to {vocabulary.size:,}: {', '.join(added)}"
        )
    lines += [f"  {mixed.line(settings)}" for mixed in meta.mix]
    if dropped := sum(reason.count for reason in meta.dropped):
        lines.append(f"  dropped {dropped:,}, listed in pack/dropped.jsonl:{listing(meta.dropped)}")
    return "\n".join(lines)
