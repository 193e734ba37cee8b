"""`verify --against-source`: a seeded sample, read from the source again and redone by transformers."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from jinja2 import TemplateError
from msgspec.structs import replace

from tokloom.api import load
from tokloom.chat.chat import ChatTokenizer
from tokloom.core.errors import RecordError, UserError, first_line
from tokloom.core.settings import Settings
from tokloom.dataset.batches import sample_of
from tokloom.dataset.examples import Example, Examples
from tokloom.dataset.media import Image, TimedMedium
from tokloom.dataset.stores import Stores
from tokloom.files.images import open_image
from tokloom.inspection.official_clips import is_official_clip
from tokloom.inspection.official_ids import TRUST, Official, is_official
from tokloom.inspection.source_records import open_result_sources, reread
from tokloom.media.clips import hash_of
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoders import encoder_of, official_inputs
from tokloom.media.image.encoding import Processed
from tokloom.media.image.processor import OwnProcessor
from tokloom.media.modalities import MODALITIES
from tokloom.objectives.tokenising import Options
from tokloom.runner.runner import Runner
from tokloom.store.arrays import Array, scramble
from tokloom.store.record import Kind, RecordSequence, decode_sequences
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


def against_source(folder: str, sampling: Sampling) -> Outcome:
    with Runner.temporary() as runner:
        return _against_source(folder, sampling, runner)


def _against_source(folder: str, sampling: Sampling, runner: Runner) -> Outcome:
    dataset: Examples = load(folder, "all", sampling.data)
    outcome = Outcome()
    stores, is_corpus = dataset.stores, dataset.is_one_pass
    settings, sources = open_result_sources(dataset, runner, sampling.data, sampling.trust)
    if not is_corpus:
        dataset = Examples(stores, dataset.pack, None, unpacked=True)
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
        for origin, row in reread(source, wanted):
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


def _hashes(data: str, names: list[str]) -> list[str] | None:
    try:
        return [hash_of(data, name) for name in names]
    except RecordError:
        return None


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
