"""The tokenise stage: each record's text to ids, with a loss mask and a slot for each image."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from tokloom.chat.budget import TemplateOverBudget
from tokloom.chat.findings import NO_ANSWER, Changed, Finding, Tally, summed, tally_of
from tokloom.core.errors import UserError, nearest, plural, some
from tokloom.core.settings import Settings
from tokloom.core.terminal import log
from tokloom.media.image.encoders import ENCODERS
from tokloom.model.choice import (
    caption_prompts,
    check_pairing,
    has_pictured_conversations,
    named_tokenizer,
    shared_commit,
    text_around_image,
)
from tokloom.model.clip_choice import clip_kinds, text_around_clips
from tokloom.model.limits import check_objective
from tokloom.objectives.classify import in_models_order
from tokloom.objectives.table import OBJECTIVES
from tokloom.objectives.tokenising import Options, TokeniseMeta, tokenise_shard
from tokloom.objectives.transcripts import language_of
from tokloom.pipeline.run import Run
from tokloom.runner.cache import Result, Task
from tokloom.runner.executors import LARGE_TEXT, text_memory
from tokloom.runner.fingerprints import versions
from tokloom.runner.runner import Runner
from tokloom.store.ledger import origin_at
from tokloom.store.manifest import Shard
from tokloom.store.record import CHATS, Kind, Origin, Reading, RecordsMeta, kind_counts
from tokloom.store.store import Store, read_file
from tokloom.store.tables import numbers, utf8
from tokloom.tokenizer.engines import Disagreement
from tokloom.tokenizer.resolve import template_kwargs
from tokloom.tokenizer.special import Spelt, undecided
from tokloom.tokenizer.tokenizer import DEFINITION, Loadable, Tokenizer, saved_files

T = TypeVar("T")

LIBRARIES = ("tokenizers", "fastokens", "jinja2", "minijinja")
DEFINITION_MEMORY = 60  # bytes for each of a tokenizer's definition, once both engines have loaded it
CONVERSATION_MEMORY = 250  # and for each of one conversation, which the reference tokenises whole


def tokenise(run: Run, *, preview: bool = False) -> str:
    """A `preview` goes on whatever the chat template dropped, which is in the manifest."""
    try:
        return _tokenise(run, preview)
    except TemplateOverBudget as error:
        given, model = (
            run.settings.tokenise.chat_template,
            run.settings.model or run.settings.tokenise.tokenizer,
        )
        template = f"the chat template {given or f'of {model}'}"
        raise UserError(
            f"{template} {error.problem}; fix its loop, or name another in tokenise.chat_template"
        ) from None


def _tokenise(run: Run, preview: bool) -> str:
    settings, max_len = run.settings.tokenise, run.settings.text_max_len
    records = Store(f"{run.out}/sample/records", RecordsMeta)
    kinds = kind_counts(records.shards)
    objective = records.meta.objective
    loadable = checked_tokenizer(run.settings, conversations=bool(_conversations(kinds)))
    commit = shared_commit(run.settings)
    clip_prompts = caption_prompts(run.settings, loadable, records)
    _warn_of_unused(run.settings, kinds, bool(clip_prompts))
    image_prompt = clip_prompts.pop("image", None)
    if run.settings.model:
        check_objective(run.settings.model, loadable, objective)
    prefix, passage_prefix = OBJECTIVES[objective].prefixes(settings, loadable.profile)
    if has_pictured_conversations(records) or image_prompt is not None:
        loadable = _for_images(run.settings, loadable)
    loadable = _for_clips(run.settings, loadable, clip_kinds(records), objective)
    shared, resident = within_reach(run.runner, loadable)

    inputs = {"sample/records": records.digest}

    def build(fast: bool) -> None:
        options = Options(objective, max_len, (prefix, passage_prefix), settings.train_on, fast)
        options = options._replace(image_prompt=image_prompt, clip_prompts=tuple(clip_prompts.items()))
        with run.writer("tokenise", len(records)) as writer:
            for name, content in saved_files(loadable).items():
                writer.write_file(f"tokenizer/{name}", content)
            for result in _tokenised(run.runner, records, shared, options, resident):
                writer.add_shard(result.shard, result.folder)
                run.runner.progress.advance(result.shard.entries, result.shard.entries, _tokens(result.shard))
            writer.meta = TokeniseMeta(
                loadable.tokenizer,
                run.settings.model or settings.tokenizer,
                max_len,
                prefix,
                settings.train_on,
                versions("transformers", "tokenizers"),
                inputs,
                _findings(writer.shards, records),
                objective,
                passage_prefix,
                loadable.profile,
                commit,
                is_model=run.settings.model is not None,
                image_prompt=image_prompt,
                clip_prompts=clip_prompts,
                classes=in_models_order(records.meta.classes, loadable.profile.classes),
                questions=list(_questions(writer.shards, records)),
            )
            if writer.meta.questions and not preview:
                raise UserError(writer.meta.questions[0])
            if not (preview or settings.allow_dropped):
                _refuse_losses(writer.meta.findings)

    fast_or_reference(run.runner, build)
    store = Store(f"{run.out}/tokenise", TokeniseMeta)
    for tally in store.meta.findings:
        if tally.is_loss and not preview:
            log.warning(tally.line)
    if run.settings.model and loadable.profile.has_towers and not preview:
        _check_text_tower(run.settings.model, store)
    return _summary(run, store)


def _tokenised(
    runner: Runner, records: Store[Any], loadable: Loadable, options: Options, resident: int
) -> Iterator[Result]:
    """Shards with a very long record are mapped by themselves, so that only they have fewer workers."""
    call, needs = (
        runner.cached(tokenise_shard, "tokenise", LIBRARIES),
        [_needs(records, at) for at in range(len(records.shards))],
    )
    for oversized, group in groupby(range(len(needs)), lambda at: needs[at][1]):
        shards = list(group)
        memory = resident + max(needs[at][0] for at in shards)
        if oversized:
            runner.check_fits(memory, oversized)
        own = {at: options.for_shard(records.shards[at]) for at in shards}
        keys = ([records.shards[at].summary["text"], loadable.tokenizer, own[at]] for at in shards)
        args = ((records.path(at, "records.arrow"), loadable, own[at]) for at in shards)
        yield from runner.map(call, map(Task, keys, args), memory=memory, batch=runner.batch_for(len(shards)))


def _tokens(shard: Shard) -> int:
    return math.prod(shard.files["ids.npy"].shape or ())


def _conversations(kinds: Counter[Kind]) -> int:
    """How many records go through the chat template."""
    return sum(count for kind, count in kinds.items() if kind in CHATS)


def _refuse_losses(findings: list[Tally]) -> None:
    for tally in findings:
        if tally.is_loss:
            raise UserError(f"{tally.line}; or, to train without it, set tokenise.allow_dropped: true")


def _check_text_tower(name: str, store: Store[TokeniseMeta]) -> None:
    """Rows hold its images too, so `pack.max_len` cannot keep the texts within the context."""
    context = store.meta.profile.context
    longest = max(int(store.read(shard, "sequences.npy")[:, 0].max()) for shard in range(len(store.shards)))
    if context and longest > context:
        raise UserError(
            f"text_max_len: a text has {longest:,} tokens, and {name} takes {context:,}; set it to {context}"
        )


def _for_images(settings: Settings, loadable: Loadable) -> Loadable:
    """Checked against the image processing, and given the text that this writes around an image."""
    if warning := check_pairing(settings, loadable):
        log.warning(warning)
    return loadable._replace(tokenizer=replace(loadable.tokenizer, around_image=text_around_image(settings)))


def _for_clips(settings: Settings, loadable: Loadable, kinds: list[str], objective: str) -> Loadable:
    """Given the text that the processor writes around a clip or, for Whisper, its language and task."""
    tokenizer, audio, name = loadable.tokenizer, settings.audio, settings.model or settings.tokenise.tokenizer
    speech = tokenizer.speech if objective == "seq2seq" else None
    if speech and not kinds:
        raise UserError(
            f"model: {name} takes audio, and the data has none; name its column in source.fields.audio"
        )
    if not (speech and speech.languages) and (
        audio.task != "transcribe" or audio.language not in (None, *["en"] * bool(speech))
    ):
        raise UserError(
            f"audio.language and audio.task: {name} is told neither; set them back to null and transcribe"
        )
    if not kinds:
        return loadable
    tokenizer = replace(tokenizer, around_clips=text_around_clips(settings, kinds))
    if bool(tokenizer.speech) != (objective == "seq2seq"):
        raise UserError(
            "objective: transcripts for Whisper are seq2seq, and conversations with clips are not; change "
            "it, or the model"
        )
    if speech:
        if audio.language and speech.languages and not language_of(speech, audio.language):
            raise UserError(
                f"audio.language: {name} has no {audio.language}; {nearest(audio.language, speech.languages)}"
            )
        tokenizer = replace(
            tokenizer,
            head=(),
            speech=replace(speech, language=audio.language or speech.language, task=audio.task),
        )
    return loadable._replace(tokenizer=tokenizer)


def _findings(shards: list[Shard], records: Store[Any]) -> list[Tally]:
    totals = summed(
        replace(tally, record=records.starts[number] + tally.record)
        for number, shard in enumerate(shards)
        for tally in _tallies(shard)
    )
    for tally in totals:
        tally.first = str(_origin(records, *records.locate(tally.record)))
    return totals


def _tallies(shard: Shard) -> list[Tally]:
    tallies = msgspec.convert(shard.summary.get("findings", []), list[Tally])
    if "spelt" in shard.summary:
        count, row, token = shard.summary["spelt"]
        tallies.append(replace(tally_of(Finding(Changed.SPECIAL_AS_TEXT, token), row), count=count))
    return tallies


def _origin(records: Store[Any], shard: int, row: int) -> Origin:
    return origin_at(records.read(shard, "origins.arrow"), row)


def _questions(shards: list[Shard], records: Store[Any]) -> Iterator[str]:
    """One for each source that may be formatted, and does not say."""
    if not any("spelt" in shard.summary for shard in shards):
        return
    unset = (at for at, shard in enumerate(records.shards) if Reading.of(shard).formatted is None)
    for source, group in groupby(unset, lambda at: _origin(records, at, 0).source):
        own = list(group)
        if spelt := {at: Spelt(*shards[at].summary["spelt"]) for at in own if "spelt" in shards[at].summary}:
            _, row, token = spelt[min(spelt)]
            counts = sum(one.records for one in spelt.values()), sum(shards[at].entries for at in own)
            if question := undecided(source, *counts, str(_origin(records, min(spelt), row)), token):
                yield question


def _needs(records: Store[Any], shard: int) -> tuple[int, str]:
    """A shard's memory and, if it holds a very long record, where that is."""
    size, kinds = records.shards[shard].files["records.arrow"].size, kind_counts([records.shards[shard]])
    if size <= (LARGE_TEXT // 4 if _conversations(kinds) else LARGE_TEXT):
        return text_memory(size), ""
    table = read_file(records.path(shard, "records.arrow"))
    lengths = np.array(list(map(len, utf8(table["text"]))))
    whole = np.where(numbers(table["kind"]) >= Kind.CONVERSATION, CONVERSATION_MEMORY * lengths, 0)
    memory = max(text_memory(size), int(whole.max()))
    if lengths.max() <= LARGE_TEXT and whole.max() <= text_memory(LARGE_TEXT):
        return memory, ""
    longest = int((whole if whole.any() else lengths).argmax())
    origin = origin_at(records.read(shard, "origins.arrow"), longest)
    return memory, f"{origin}: a record of {lengths[longest] / 1e6:,.0f} MB"


def checked_tokenizer(settings: Settings, *, conversations: bool = False) -> Loadable:
    tokenise, loadable = settings.tokenise, named_tokenizer(settings, conversations=conversations)
    if tokenise.chat_template or tokenise.template_kwargs:
        _check_templates(loadable.tokenizer, template_kwargs(tokenise))
    check_text_max_len(settings, loadable.tokenizer)
    return loadable


def check_text_max_len(settings: Settings, tokenizer: Tokenizer) -> None:
    added = len(tokenizer.head) + len(tokenizer.tail)
    if settings.text_max_len is not None and settings.text_max_len <= added:
        raise UserError(f"text_max_len: the tokenizer itself adds {added} tokens; allow at least {added + 1}")


def _check_templates(tokenizer: Tokenizer, given: Iterable[str]) -> None:
    from tokloom.chat.rendering import Renderer

    sources = (tokenizer.chat_template, tokenizer.tool_template)
    known = {name for source in sources for name in Renderer(source, {}).variables}
    for name in given:
        if name not in known:
            fix = nearest(name, sorted(known)) if known else "take it out"
            raise UserError(f"tokenise.template_kwargs: the chat template does not read {name}; {fix}")


def _warn_of_unused(settings: Settings, kinds: Counter[Kind], captions_are_answers: bool) -> None:
    tokenise, conversations = settings.tokenise, _conversations(kinds) or captions_are_answers
    if tokenise.prefix and _conversations(kinds) - kinds[Kind.CLASSIFIED] == kinds.total():
        log.warning("tokenise.prefix has no effect: it is for documents and captions, and there are none")
    predicts_codes = tokenise.train_on == "all" and ENCODERS[settings.encode.encoder].in_vocabulary
    given = {"chat_template": tokenise.chat_template, "train_on": tokenise.train_on != "assistant"}
    given["template_kwargs"] = bool(tokenise.template_kwargs)
    for key, is_set in given.items():
        if is_set and not conversations and not (key == "train_on" and predicts_codes):
            log.warning(f"tokenise.{key} has no effect: it is for conversations, and there are none")


def fast_or_reference(runner: Runner, work: Callable[[bool], T]) -> T:
    """Do the work on the fast path; if that is ever caught disagreeing, do all of it again without."""
    try:
        return work(True)
    except Disagreement as error:
        log.warning(f"{error}; the reference redoes all the work")
        runner.take_tally()
        return work(False)


def within_reach(runner: Runner, loadable: Loadable) -> tuple[Loadable, int]:
    """The tokenizer where workers on other machines find it too, and the bytes that it takes in each."""
    definition = saved_files(loadable).get(DEFINITION, b"")
    if definition and runner.remote:
        loadable = loadable._replace(
            place=runner.cache.share(loadable.tokenizer.sha256, {DEFINITION: definition})
        )
    return loadable, DEFINITION_MEMORY * len(definition)


def objective_hints(failures: dict[int, str], records: int) -> list[str]:
    """What the reasons of the records that could not be tokenised say about `objective`."""
    if 2 * list(failures.values()).count(NO_ANSWER) <= records:
        return []
    return ["most conversations have no answer; for prompts alone, set `objective: prompt`"]


def _split_lines(store: Store[TokeniseMeta]) -> list[str]:
    """The added tokens are those beyond each conversation's last example, which holds all of its turns."""
    records = examples = added = 0
    for at, shard in enumerate(store.shards if OBJECTIVES[store.meta.objective].packs else ()):
        if "examples.npy" in shard.files:
            sequences = store.ragged(at, "sequences")
            counts, lengths = sequences.lengths[sequences.lengths > 1], sequences.values[:, 0]
            records, examples = records + len(counts), examples + int(counts.sum())
            added += int(lengths.sum() - lengths[sequences.offsets[1:] - 1].sum())
    if not records:
        return []
    return [
        f"  split {plural(records, 'conversation')} into {examples:,} examples, so that each answer has the "
        f"context that it is generated in; that added {plural(added, 'token')}"
    ]


def _summary(run: Run, store: Store[TokeniseMeta]) -> str:
    summaries, tokens = [shard.summary for shard in store.shards], sum(map(_tokens, store.shards))
    shortest, longest = min(one["shortest"] for one in summaries), max(one["longest"] for one in summaries)
    truncated = sum(one.get("truncated", 0) for one in summaries)
    lines = [
        f"tokenise: {plural(tokens, 'token')} in {plural(len(store), 'record')}, lengths "
        f"{shortest:,} to {longest:,}, mean {tokens / len(store):,.1f}; {run.runner.take_tally()}"
    ]
    if truncated:
        lines.append(f"  cut {plural(truncated, 'record')} at text_max_len {store.meta.text_max_len}")
    lines += _split_lines(store)
    if store.meta.image_prompt is not None:
        lines.append(f'  each caption is the answer to its image and "{store.meta.image_prompt}"')
    lines += [
        f'  each caption is the answer to its {kind} and "{prompt}"'
        for kind, prompt in store.meta.clip_prompts.items()
    ]
    if store.meta.classes:
        lines.append(f"  {len(store.meta.classes):,} classes, from id 0: {some(store.meta.classes, 20)}")
    tokenizer, prefixes = store.meta.tokenizer, (store.meta.prefix, store.meta.passage_prefix)
    if OBJECTIVES[store.meta.objective].embeds and any(prefixes):
        lines.append('  anchors start with "{}", and positives and negatives with "{}"'.format(*prefixes))
    elif store.meta.prefix:
        lines.append(f'  documents and captions start with "{store.meta.prefix}"')
    if tokenizer.matched_tokens:
        lines.append(f"  with tokenise.special_tokens the vocabulary has {tokenizer.vocab_size:,} ids")
    lines += [f"  {tally.line}" for tally in store.meta.findings if not tally.is_loss]
    if failed := store.failures():
        lines.append(f"  could not use {len(failed):,}, which pack lists as dropped")
        lines += [f"  {hint}" for hint in objective_hints(failed, len(store))]
    return "\n".join(lines)
