"""Compares tokloom's ids and tensors for images with those of a model's official processor."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokloom.chat.chat import WHOLE, ChatTokenizer, Mode
from tokloom.chat.rendering import official_date
from tokloom.chat.template import OWN_IMAGE
from tokloom.core.child import answer_parent
from tokloom.core.errors import RecordError, first_line
from tokloom.core.settings import TokeniseSettings
from tokloom.files import storage
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.encoders import encoder_of, official_inputs
from tokloom.media.image.encoding import Encoding, Processed
from tokloom.media.image.families.table import FAMILIES
from tokloom.media.image.pixels import PillowImage
from tokloom.media.image.processor import OwnProcessor, Sample, load_processor
from tokloom.media.image.towers import quiet
from tokloom.model.verdicts import in_child, remembered
from tokloom.store.arrays import Array
from tokloom.store.record import IMAGE, RecordSequence, Turn
from tokloom.tokenizer.resolve import resolve
from tokloom.tokenizer.tokenizer import Loadable, from_definition, read_definition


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

    @property
    def digest(self) -> str | None:
        return self.processed.digest if self.processed else None


def verdict_on(checkpoint: Checkpoint, fast: Encoding | None, trust: bool) -> tuple[Verdict, Path]:
    """The verdict, and the folder of the processor's files if it has `processed`."""
    needed = FAMILIES[fast.layout].processor_files if fast else ("tokenizer_config.json",)

    def ask(folder: str) -> tuple[Verdict, bool]:
        has_processor = bool(needed) and all(map(checkpoint.read, needed))
        request = Request(checkpoint.pinned, fast, has_processor, trust, folder)
        verdict = in_child(__name__, prove, request, Verdict)
        # What failed may work after an install, or once the hub answers.
        is_usable = verdict.processed or (verdict.pixels_equal and not verdict.difference)
        hub_may_have_failed = has_processor and not (checkpoint.local or verdict.lacks_package)
        return verdict, bool(is_usable) and not (verdict.unchecked and hub_may_have_failed)

    return remembered(checkpoint, [fast, trust], Verdict, ask)


WIDE, TALL, THIN, SMALL = (421, 290), (333, 517), (640, 30), (32, 32)
# A user's turn each, with a size for each image. Line breaks beside an image can merge with the processor's.
PROBES: dict[str, tuple[str | tuple[int, int], ...]] = {
    "no image": ("Hello there.",),
    "one image": (WIDE, "What is this?"),
    "two images": ("Compare\n", TALL, " with ", WIDE, "\nplease."),
    "a thin image": ("And this?", THIN),
}

Tensors = dict[str, Any]


class Probe(NamedTuple):
    name: str
    turn: Turn
    images: list[PillowImage]


def prove(request: Request) -> Verdict:
    with quiet():
        return _prove(request)


def _prove(request: Request) -> Verdict:
    checkpoint, fast = Checkpoint.of(request.model), request.fast
    pixels_equal = fast is not None and _has_official_pixels(fast, request.model)
    verdict = Verdict(pixels_equal, None if pixels_equal or fast is None else "other pixels")
    if not request.has_processor:
        return replace(verdict, unchecked="it has no tokenizer and processor of its own")
    loadable = resolve(TokeniseSettings(tokenizer=request.model, trust_remote_code=request.trust))
    chat = ChatTokenizer(loadable)
    try:
        importlib.import_module("torch")  # some processors load without it, and fail only when called
        official = load_processor(checkpoint.source, checkpoint.revision)
    except Exception as error:  # the hub, transformers and each processor have kinds of their own
        if fast and chat.image_markup not in (OWN_IMAGE, *_markups(fast)):
            verdict = replace(verdict, difference=f"other markers than {chat.image_markup}")
        why = f"its processor cannot be loaded ({first_line(error).partition('. ')[0]})"
        return replace(verdict, unchecked=why, lacks_package=isinstance(error, ImportError))

    markup = chat.image_markup
    if markup == OWN_IMAGE:
        markup = str(getattr(official, "image_token", ""))
    try:
        wanted = list(_official_results(official, chat, markup))
        if fast and pixels_equal:
            reference = from_definition(read_definition(loadable.place))
            difference = _first_difference(wanted, partial(_by_family, fast, chat, reference))
            verdict = replace(verdict, difference=difference)
        if fast and not verdict.difference:
            return verdict
        official.save_pretrained(request.folder)
        storage.remove(f"{request.folder}/additional_chat_templates")  # the tokenizer's store has those
        processor = OwnProcessor(request.folder, markup)
        processed = _described(processor, request.folder)
        tokenizer = replace(loadable.tokenizer, around_image=processed.around)
        chat = ChatTokenizer(Loadable(tokenizer, loadable.place))
        if difference := _first_difference(wanted, partial(_by_processor, processor, processed, chat)):
            return replace(verdict, unchecked=f"tokloom cannot follow its {processed.name} ({difference})")
    except RecordError as error:
        return replace(verdict, unchecked=f"a probe failed ({error})")
    return replace(verdict, processed=processed)


def _noise(size: tuple[int, int]) -> PillowImage:
    from PIL import Image

    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8))


def _has_official_pixels(fast: Encoding, model: str) -> bool:
    for image in map(_noise, (WIDE, TALL, THIN)):
        wanted = official_inputs(fast, model, image)
        made = fast.family.inputs([[fast.family.pixels(image, fast.resample, fast.colours)]], fast.colours)
        if wanted and not all(np.array_equal(array, wanted.get(name, ())) for name, array in made.items()):
            return False
    return True


def _markups(fast: Encoding) -> tuple[str, str]:
    """What a template may write for an image of this family."""
    return FAMILIES[fast.layout].markers[0], encoder_of(fast).placeholder((1, 0, 0), 1)


def _official_results(official: Any, chat: ChatTokenizer, markup: str) -> Iterator[tuple[Probe, Tensors]]:
    for name, parts in PROBES.items():
        turn = Turn("user", tuple(part if isinstance(part, str) else IMAGE for part in parts))
        probe = Probe(name, turn, [_noise(part) for part in parts if not isinstance(part, str)])
        try:
            text = _official_text(official, chat, turn).replace(OWN_IMAGE, markup)
            bos = official.tokenizer.bos_token
            # As `apply_chat_template` calls it.
            options = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
            images = [probe.images] if probe.images else None
            result = official(text=[text], images=images, return_tensors="pt", **options)
        except Exception as error:  # each processor has kinds of its own
            raise RecordError(f"the model's processor refused {name}: {first_line(error)}") from error
        yield probe, {key: value for key, value in result.items() if key != "attention_mask"}


def _official_text(official: Any, chat: ChatTokenizer, turn: Turn) -> str:
    prepared = chat.prepare(RecordSequence((turn,)), Mode(), [])
    if not official.chat_template:
        return prepared.render(1).text
    with official_date():
        return str(official.apply_chat_template(list(map(dict, prepared.template.messages([turn])))))


def _first_difference(wanted: list[tuple[Probe, Tensors]], make: Callable[[Probe], Tensors]) -> str | None:
    for probe, official in wanted:
        made = make(probe)
        for name in sorted(official, key=lambda name: name != "input_ids"):
            if name not in made or not np.array_equal(made[name], official[name]):
                return f"other {name} for {probe.name}"
    return None


def spliced(chat: ChatTokenizer, turn: Turn, blocks: list[Array]) -> tuple[Array, list[tuple[int, int]]]:
    """The ids of one turn with its media's in their slots, and where those are."""
    ((ids, _, slots, *_),) = chat.encode(RecordSequence((turn,)), Mode(WHOLE))
    spans, shift = [], 0
    for slot, block in zip(slots.tolist(), blocks, strict=True):
        ids = np.insert(ids, slot + shift, block)
        spans.append((slot + shift, slot + shift + len(block)))
        shift += len(block)
    return ids, spans


def _by_family(fast: Encoding, chat: ChatTokenizer, reference: Any, probe: Probe) -> Tensors:
    grids = [fast.family.grid_of(*image.size) for image in probe.images]
    texts = [encoder_of(fast).placeholder(grid, fast.family.tokens_of(grid)) for grid in grids]
    ids, _ = spliced(
        chat, probe.turn, [reference.encode(text, add_special_tokens=False).ids for text in texts]
    )
    made = {"input_ids": ids[None]}
    if fast.layout == "qwen":
        made["mm_token_type_ids"] = ids[None] == reference.token_to_id(FAMILIES[fast.layout].markers[0])
    pixels = [fast.family.pixels(image, fast.resample, fast.colours) for image in probe.images]
    return made | (fast.family.inputs([pixels], fast.colours) if pixels else {})


def _by_processor(
    processor: OwnProcessor, processed: Processed, chat: ChatTokenizer, probe: Probe
) -> Tensors:
    count = 2 if processed.counts_images and len(probe.images) > 1 else 1
    blocks = [processor.written([image.size] * count)[1] for image in probe.images]
    sample = Sample(*spliced(chat, probe.turn, blocks), probe.images)
    images, tokens, (sources,) = processor.inputs([sample], processed.image_token)
    spread = {name: tensor[sources[1:-1]][None] for name, tensor in tokens.items()}
    return {"input_ids": sample.ids[None], **images, **spread}


def _described(processor: OwnProcessor, folder: str) -> Processed:
    around, block = processor.written([WIDE])
    image_token = int(np.bincount(block).argmax())
    ids = np.array([0, *block, 0])
    inputs = processor.inputs([Sample(ids, [(1, len(ids) - 1)], [_noise(WIDE)])], image_token)
    # A model makes rotary positions from a grid, and its masks from tensors for tokens, for a row as a whole.
    ties_row = bool(inputs.tokens) or any("grid" in name for name in inputs.images)
    return Processed(
        name=type(processor.official).__name__,
        files=tuple(sorted(file.name for file in Path(folder).iterdir())),
        digest=storage.tree_digest(Path(folder)),
        markup=processor.markup,
        around=around,
        image_token=image_token,
        least_tokens=int(np.count_nonzero(processor.written([SMALL])[1] == image_token)),
        counts_images=not np.array_equal(block, processor.written([WIDE, WIDE])[1]),
        packable=not ties_row,
    )


if __name__ == "__main__":
    answer_parent(prove, Request)
