"""`verify --against-source`: a seeded sample, read from the source again and redone by transformers."""

import glob
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from jinja2 import TemplateError
from msgspec.structs import replace

from tokloom.api import load
from tokloom.chat.chat import ChatTokenizer
from tokloom.core.config import read_config
from tokloom.core.errors import RecordError, UserError, first_line
from tokloom.core.settings import Settings, SourceSettings
from tokloom.dataset.batches import sample_of
from tokloom.dataset.examples import Example, Examples
from tokloom.dataset.media import Image, TimedMedium
from tokloom.dataset.stores import Stores
from tokloom.files import storage
from tokloom.files.hub_datasets import is_hub
from tokloom.files.images import open_image
from tokloom.inspection.official_clips import is_official_clip
from tokloom.inspection.official_ids import TRUST, Official, is_official
from tokloom.media.clips import hash_of
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoders import encoder_of, official_inputs
from tokloom.media.image.encoding import Processed
from tokloom.media.image.processor import OwnProcessor
from tokloom.media.modalities import MODALITIES
from tokloom.objectives.tokenising import Options
from tokloom.pipeline.corpus import open_corpus
from tokloom.pipeline.job import open_sources
from tokloom.pipeline.settings import build_settings
from tokloom.runner.progress import read_status
from tokloom.runner.runner import Runner
from tokloom.sources.shards import Numbering, ending_of, parse
from tokloom.sources.source import Source, source_shards
from tokloom.store.arrays import Array, scramble
from tokloom.store.record import Kind, Origin, RecordSequence, decode_sequences
from tokloom.tokenizer.official import Keys, describe
from tokloom.tokenizer.tokenizer import Loadable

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
    with Runner.temporary() as runner:
        return _against_source(folder, sampling, runner)


def _against_source(folder: str, sampling: Sampling, runner: Runner) -> Outcome:
    dataset: Examples = load(folder, "all", sampling.data)
    outcome = Outcome()
    stores, is_corpus = dataset.stores, dataset.is_one_pass
    if is_corpus:
        settings, sources = Settings(), [_corpus_source(folder, sampling.data)]
    else:
        dataset, settings = Examples(stores, dataset.pack, None, unpacked=True), _settings(Path(folder))
        if not sampling.trust and any(source.map for source in settings.sources):
            raise UserError(
                f"{folder}: its source.map is code that would be run; allow it with --trust-remote-code"
            )
        sources = _pipeline_sources(stores, settings, runner)
    official = Official(_in_project(Path(folder), stores.tokens.meta.name), stores.tokenizer, sampling.trust)
    model = settings.encode.model if stores.codec else settings.model or settings.encode.model
    model = model and _in_project(Path(folder), model)
    examples = [dataset[number] for number in sampling.draw(len(dataset))]
    sequences = (dataset.sequence(example.record, 0) for example in examples)
    has_chats, seen = any(sequence.kind == Kind.CONVERSATION for sequence in sequences), set()
    chat = _chat_tokenizer(stores, settings, official) if has_chats else None
    processor = _own_processor(str(model), dataset.layout.processed) if dataset.layout.processed else None

    for source in sources:
        wanted = {one.origin: one for one in examples if is_corpus or one.origin.source == source.name}
        for origin, row in _reread(source, wanted):
            example = wanted[origin]
            hashes = _hashes(source.data, row["images"]) if row and not row["error"] else None
            if row is None or hashes is None:
                outcome.faults.append(f"{origin}: no longer in the source")
                continue
            # A corpus keeps no text to compare with.
            now = [row["text"], hashes]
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
            options, made = stores.options(example.record), dataset.sequences(example.record)
            if is_corpus and source.reading.formatted:
                options = options._replace(formatted=True, prefixes=("", ""))
            said = options.as_trained(decode_sequences(example.kind, str(now[0]), hashes), stores.tokenizer)
            _compare_text(made, said, options, official, chat, outcome)
            if processor:
                for sequence in made:
                    _compare_processed(sequence, processor, outcome)
            for medium in (medium for sequence in made for medium in sequence.media):
                if medium.entry in seen:
                    continue
                seen.add(medium.entry)
                if isinstance(medium, TimedMedium):
                    _compare_clip(medium, str(model), outcome)
                elif isinstance(medium, Image) and not processor:
                    _compare_image(medium, medium.source_bytes(), model, outcome)
    return outcome


def _chat_tokenizer(stores: Stores, settings: Settings, official: Official) -> ChatTokenizer:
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
        return open_corpus(data or (reading.path if is_hub(reading.path) else location), reading)
    except UserError as error:
        raise UserError(f"{error}; give the IN of `tokloom tokenise` as --data") from error


def _pipeline_sources(stores: Stores, settings: Settings, runner: Runner) -> list[Source]:
    folder, names = stores.folder, [source.name for source in stores.sample.meta.sources]
    try:
        data = stores.data
    except UserError:
        raise UserError(f"{folder}: its data is not at {settings.data}; give that folder as --data") from None
    if len(names) != len(settings.sources):
        raise UserError(f"{folder}: made with another `source` than the settings name now; run it again")
    named = zip(names, settings.sources, strict=True)
    sources = tuple(replace(source, name=name) for name, source in named)
    return open_sources(
        replace(settings, source=sources, objective=stores.tokens.meta.objective), data, runner
    )


def _hashes(data: str, names: list[str]) -> list[str] | None:
    try:
        return [hash_of(data, name) for name in names]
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
    stored: list[Example],
    said: list[RecordSequence],
    options: Options,
    official: Official,
    chat: ChatTokenizer | None,
    outcome: Outcome,
) -> None:
    example, tokens = stored[0], stored[0].layout.stores.tokens
    try:
        equal = is_official(stored, said, options, official, chat)
    except TemplateError:  # it removes a null content, which DeepSeek V3's template needs beside a call
        outcome.counts[UNRENDERED] += 1
        return
    text = "".join(options.prefixes) + msgspec.json.encode(said).decode()
    if not (equal or options.formatted) and official.spells_special(text):
        outcome.counts[SPELT] += 1
    else:
        path = tokens.path(tokens.locate(example.record)[0], "ids.npy")
        outcome.note(equal, "texts", f"{path}: not the official ids of {example.origin}")


def _compare_image(image: Image, content: bytes, model: str | None, outcome: Outcome) -> None:
    wanted = official_inputs(image.encoding, model, open_image(content))
    if wanted is None:
        outcome.counts[UNOFFICIAL] += 1
        return
    made, encoded = encoder_of(image.encoding).collate([[(image.values, image.grid)]]), image.stores.encoded
    path = encoded.path(encoded.locate(image.entry)[0], "grid.npy" if image.encoding.lazy else "values.npy")
    equal = all(np.array_equal(array, wanted[name]) for name, array in made.items())
    outcome.note(equal, "images", f"{path}: not the official pixels of {image.place[:200]}")


def _compare_clip(clip: TimedMedium, model: str, outcome: Outcome) -> None:
    path = clip.stores.encoded.path(clip.stores.encoded.locate(clip.entry)[0], "values.npy")
    fault = f"{path}: not the official input for {clip.probed.clip}"
    outcome.note(is_official_clip(clip, model), f"{MODALITIES[clip.kind].noun}s", fault)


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
