"""`verify --against-source`: a seeded sample, read from the source again and redone by transformers."""

import glob
import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from msgspec.structs import replace

from tokloom.api import load
from tokloom.chat.chat import ChatTokenizer
from tokloom.chat.rendering import official_date
from tokloom.chat.template import OWN_IMAGE
from tokloom.core.config import read_config
from tokloom.core.errors import RecordError, UserError, first_line
from tokloom.core.settings import Settings, SourceSettings, TokeniseSettings
from tokloom.dataset.batches import sample_of
from tokloom.dataset.examples import Example, Examples, Image, sequences_of
from tokloom.dataset.stores import Stores
from tokloom.files import storage
from tokloom.files.archives import read_place
from tokloom.files.images import open_image
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoders import encoder_of, official_inputs
from tokloom.media.image.encoding import Processed
from tokloom.media.image.processor import OwnProcessor
from tokloom.pipeline.corpus import open_corpus
from tokloom.pipeline.job import open_sources
from tokloom.pipeline.settings import build_settings
from tokloom.runner.progress import read_status
from tokloom.sources.shards import Numbering, ending_of, parse
from tokloom.sources.source import Source, source_shards
from tokloom.store.arrays import Array, scramble
from tokloom.store.record import Kind, Origin, RecordSequence, decode_sequences
from tokloom.tokenizer.official import Keys, add_tokens, describe
from tokloom.tokenizer.resolve import resolve
from tokloom.tokenizer.tokenizer import DEFINITION, Loadable, Tokenizer, auto_tokenizer, import_function

TRUST = "--trust-remote-code"
SPELT = "texts skipped for spelling a special token"
UNRENDERED = "conversations skipped that transformers cannot render"
REWRITTEN = "texts taken as stored, since filter.steps may have rewritten them"
UNOFFICIAL = "images skipped for having no official pixels"


@dataclass(frozen=True)
class Sampling:
    size: int
    seed: int
    data: str | None = None  # stands in for where the source was
    trust: bool = False  # never taken from the result's own settings, which would let a file run code

    def draw(self, count: int) -> Array:
        return np.sort(np.argsort(scramble(np.arange(count), self.seed))[: self.size])


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def note(self, equal: bool, what: str, fault: str) -> None:
        self.counts[f"{what} equal"] += equal
        if not equal:
            self.faults.append(fault)


def _tiktoken_reference(name: str) -> Any:
    """The encoding run by transformers instead of tiktoken."""
    loadable = resolve(TokeniseSettings(tokenizer=name))
    return auto_tokenizer(f"{loadable.place}/{DEFINITION}", False)


class _Official:
    """transformers' tokenizer; or the user's function, which is its own reference."""

    def __init__(self, name: str, used: Tokenizer, trust: bool) -> None:
        self.name, self.used, self.trust = name, used, trust
        if used.backend == "function" and not trust:
            raise UserError(f"{name} is code that would be run; allow it with {TRUST}")
        try:
            load = {"function": import_function, "tiktoken": _tiktoken_reference}.get(used.backend)
            self.tokenizer: Any = load(name) if load else auto_tokenizer(name, trust)
        except Exception as error:  # the hub, transformers and an import each have kinds of their own
            needs_trust = "trust_remote_code" in str(error)
            fix = f"allow its code with {TRUST}" if needs_trust else "is it still there?"
            raise UserError(f"cannot load the tokenizer {name} ({first_line(error)}); {fix}") from error
        if used.matched_tokens:
            add_tokens(self.tokenizer, used.matched_tokens)
        added = getattr(self.tokenizer, "added_tokens_decoder", {}).values()
        self.special = {token.content for token in added if token.special} | {*used.special_tokens.values()}

    def spells_special(self, text: str) -> bool:
        return any(token in text for token in self.special)

    def text(self, text: str, max_len: int | None) -> list[int]:
        if self.used.backend == "function":
            return list(self.tokenizer(text))[:max_len]
        self.tokenizer.truncation_side = "right"
        options = {"add_special_tokens": self.used.backend != "tiktoken", "split_special_tokens": True}
        cut = {"truncation": max_len is not None, "max_length": max_len}
        return list(self.tokenizer.encode(text, **options, **cut, verbose=False))

    def conversations(
        self, conversation: RecordSequence, chat: ChatTokenizer, prompt: bool
    ) -> Iterator[list[int]]:
        """The ids without the images: of all turns, and then of those up to each earlier answer.

        `prompt` adds the generation prompt.
        """
        prepared, (before, after) = chat.prepare(conversation, []), self.used.around_image
        template, turns = prepared.template, prepared.turns
        self.tokenizer.add_tokens([OWN_IMAGE], special_tokens=True)
        slot, head = self.tokenizer.convert_tokens_to_ids(OWN_IMAGE), list(self.used.head)
        for end in range(len(turns), 0, -1):
            if end == len(turns) or turns[end - 1].role == "assistant":
                with official_date():
                    text = self.tokenizer.apply_chat_template(
                        list(map(dict, template.messages(turns[:end]))),
                        prepared.tools,
                        chat_template=template.renderer.source,
                        add_generation_prompt=prompt,
                        tokenize=False,
                        **self.used.template_variables,
                    )
                text = text.replace(template.image, OWN_IMAGE).replace(OWN_IMAGE, before + OWN_IMAGE + after)
                _, stop = chat.rendered(prepared._replace(turns=turns[:end]))
                ids = self.tokenizer.encode(text + stop, add_special_tokens=False, verbose=False)
                lacks_head = self.used.template_takes_head and ids[: len(head)] != head
                yield [token for token in (head if lacks_head else []) + ids if token != slot]


def _reread(source: Source, origins: Collection[Origin]) -> Iterator[tuple[Origin, dict[str, Any] | None]]:
    """The source's record at each origin, in the source's order; None if it is no longer there."""
    wanted, numbering = {(origin.file, origin.index): origin for origin in origins}, Numbering(source.name)
    names = {origin.file for origin in origins}
    for shard in source_shards(source):
        if not wanted:
            return
        if any(chunk.entry.file in names for chunk in shard.chunks):
            rows = parse(shard).table
            keys = zip(rows["file"].to_pylist(), numbering.indices(rows).tolist(), strict=True)
            numbering = numbering.after(ending_of(rows))
            for row, key in enumerate(keys):
                if key in wanted:
                    yield wanted.pop(key), rows.slice(row, 1).to_pylist()[0]
    yield from ((origin, None) for origin in wanted.values())


def against_source(folder: str, sampling: Sampling) -> Outcome:
    dataset: Examples = load(folder, "all", sampling.data)
    outcome = Outcome()
    stores, is_corpus = dataset.stores, dataset.is_one_pass
    if is_corpus:
        settings, sources = Settings(), [_corpus_source(folder, sampling.data)]
    else:
        dataset, settings = Examples(stores, dataset.pack, None, unpacked=True), _settings(Path(folder))
        sources = _pipeline_sources(stores, settings)
    official = _Official(_in_project(Path(folder), stores.tokens.meta.name), stores.tokenizer, sampling.trust)
    model = settings.model or settings.encode.model
    model = model and _in_project(Path(folder), model)
    examples = [dataset[number] for number in sampling.draw(len(dataset))]
    sequences = (sequence for example in examples for sequence in sequences_of(example))
    has_chats, seen = any(sequence.kind == Kind.CONVERSATION for sequence in sequences), set()
    chat = _chat_tokenizer(stores, settings, official) if has_chats else None
    processor = _own_processor(str(model), dataset.layout.processed) if dataset.layout.processed else None

    for source in sources:
        wanted = {one.origin: one for one in examples if is_corpus or one.origin.source == source.name}
        for origin, row in _reread(source, wanted):
            example = wanted[origin]
            contents = _contents(source.data, row["images"]) if row and not row["error"] else None
            if row is None or contents is None:
                outcome.faults.append(f"{origin}: no longer in the source")
                continue
            # A corpus keeps no text to compare with.
            now = [row["text"], [hashlib.sha256(content).hexdigest() for content in contents]]
            stored = now if is_corpus else [stores.field(example.record, name) for name in ("text", "images")]
            if is_corpus and dataset.pack.manifest.meta.get("rewritten"):
                raise UserError(
                    f"{folder}: filter.steps rewrote its texts, and it keeps none to compare with"
                )
            if now[0] != stored[0] and stores.sample.meta.rewritten:
                outcome.counts[REWRITTEN] += 1
                now[0] = stored[0]
            if now != stored:
                outcome.faults.append(f"{origin}: changed since it was sampled")
                continue
            _compare_text(example, str(now[0]), official, chat, outcome)
            if processor:
                for sequence in sequences_of(example):
                    _compare_processed(sequence, processor, outcome)
                continue
            images = (image for sequence in sequences_of(example) for image in sequence.images)
            for image, content in zip(images, contents, strict=False):
                if image.entry not in seen:
                    seen.add(image.entry)
                    _compare_image(image, content, model, outcome)
    return outcome


def _chat_tokenizer(stores: Stores, settings: Settings, official: _Official) -> ChatTokenizer:
    """With the templates that the model has now, unless the user gave one."""
    used = stores.tokenizer
    if not settings.tokenise.chat_template and used.backend != "tiktoken":
        now = describe(official.name, official.trust, Keys(trust=TRUST)).tokenizer
        used = replace(used, chat_template=now.chat_template, tool_template=now.tool_template)
    return ChatTokenizer(Loadable(used, f"{stores.tokens.folder}/tokenizer"))


def _own_processor(model: str, processed: Processed) -> OwnProcessor:
    checkpoint = Checkpoint.of(model)
    try:
        return OwnProcessor(checkpoint.source, processed.markup, checkpoint.revision)
    except Exception as error:  # the hub, transformers and each processor have kinds of their own
        raise UserError(
            f"cannot load the processor of {model} ({first_line(error)}); is it still there?"
        ) from error


def _typed_path(out: str, typed: str) -> str:
    """IN is stored as it was typed, most likely in a folder above OUT."""
    bases = () if storage.is_url(out) or storage.is_url(typed) else Path(out).absolute().parents
    return next((str(base / typed) for base in bases if glob.glob(str(base / typed))), typed)


def _corpus_source(out: str, data: str | None) -> Source:
    try:
        status = read_status(out)
        location, reading = _typed_path(out, status.input), status.reading or SourceSettings()
    except UserError:
        location, reading = "", SourceSettings()
    if not (data or location):
        raise UserError(f"{out}: does not say where its text lies; give that IN as --data")
    try:
        return open_corpus(data or location, reading)
    except UserError as error:
        raise UserError(f"{error}; give the IN of `tokloom tokenise` as --data") from error


def _pipeline_sources(stores: Stores, settings: Settings) -> list[Source]:
    folder, names = stores.folder, [source.name for source in stores.sample.meta.sources]
    try:
        data = stores.data
    except UserError:
        raise UserError(f"{folder}: its data is not at {settings.data}; give that folder as --data") from None
    if len(names) != len(settings.sources):
        raise UserError(f"{folder}: made with another `source` than the settings name now; run it again")
    named = zip(names, settings.sources, strict=True)
    sources = tuple(replace(source, name=name) for name, source in named)
    return open_sources(replace(settings, source=sources, objective=stores.tokens.meta.objective), data)


def _contents(data: str, places: list[str]) -> list[bytes] | None:
    try:
        return [read_place(data, place) for place in places]
    except RecordError:
        return None


def _settings(folder: Path) -> Settings:
    for path in (folder / "config.json", folder.absolute().parent / "params.yaml"):
        if path.is_file():
            return build_settings(layers=[read_config(path)])
    raise UserError(f"{folder}: has no config.json, and no params.yaml beside it, to say what its source is")


def _in_project(folder: Path, name: str) -> str:
    """A relative path such as models/NAME means the project's, wherever this command runs."""
    return next((str(base / name) for base in folder.absolute().parents[:2] if (base / name).exists()), name)


def _compare_text(
    example: Example, text: str, official: _Official, chat: ChatTokenizer | None, outcome: Outcome
) -> None:
    tokens = example.layout.stores.tokens
    try:
        pairs = enumerate(zip(sequences_of(example), decode_sequences(example.kind, text), strict=True))
        equal = all(_is_official(*pair, example.kind, at > 0, official, chat) for at, pair in pairs)
    except TemplateError:  # it removes a null content, which DeepSeek V3's template needs beside a call
        outcome.counts[UNRENDERED] += 1
        return
    if not equal and official.spells_special(f"{tokens.meta.prefix}{tokens.meta.passage_prefix}{text}"):
        outcome.counts[SPELT] += 1
    else:
        path = tokens.path(tokens.locate(example.record)[0], "ids.npy")
        outcome.note(equal, "texts", f"{path}: not the official ids of {example.origin}")


def _is_official(
    sequence: Example,
    said: RecordSequence,
    kind: Kind,
    is_passage: bool,
    official: _Official,
    chat: ChatTokenizer | None,
) -> bool:
    """`kind` is the whole record's."""
    meta, ids = sequence.layout.stores.tokens.meta, list[int](sequence.text_ids.tolist())
    if said.turns and chat:
        whole = next(versions := official.conversations(said, chat, kind == Kind.PROMPT))
        return len(whole) == len(ids) + sequence.cut and (whole[: len(ids)] == ids or ids in versions)
    if kind == Kind.PAIR:
        eos = [] if meta.tokenizer.adds_own_eos or meta.tokenizer.eos_id is None else [meta.tokenizer.eos_id]
        return [*official.text(said.text, None), *eos][: meta.text_max_len] == ids
    prefix = meta.passage_prefix if is_passage else meta.prefix
    return official.text(said.text and prefix + said.text, meta.text_max_len) == ids


def _compare_image(image: Image, content: bytes, model: str | None, outcome: Outcome) -> None:
    wanted = official_inputs(image.encoding, model, open_image(content))
    if wanted is None:
        outcome.counts[UNOFFICIAL] += 1
        return
    made, encoded = encoder_of(image.encoding).collate([[(image.values, image.grid)]]), image.stores.encoded
    path = encoded.path(encoded.locate(image.entry)[0], "grid.npy" if image.encoding.lazy else "values.npy")
    equal = all(np.array_equal(array, wanted[name]) for name, array in made.items())
    outcome.note(equal, "images", f"{path}: not the official pixels of {image.place[:200]}")


def _compare_processed(example: Example, processor: OwnProcessor, outcome: Outcome) -> None:
    """Only the images' ids are stored, since the processor makes the tensors while loading."""
    if not example.images:
        return
    try:
        processor.inputs(
            [sample_of(example.input_ids, example.images)], example.layout.vocabulary.image_token or 0
        )
        outcome.counts["images equal"] += len(example.images)
    except RecordError as error:
        outcome.faults.append(f"{example.layout.stores.encoded.folder}: for {example.origin}, {error}")
