"""Finds out how a model's processor takes video and audio, and compares tokloom's results with its own.

The probes are conversations with clips of noise. The processor gets each whole, and tokloom puts it together
from the text's ids and the clips'. A fast conversion is kept only if it changes nothing.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tokloom.chat.chat import ChatTokenizer
from tokloom.chat.rendering import official_date
from tokloom.chat.template import SLOTS, compile_template
from tokloom.core.child import answer_parent
from tokloom.core.errors import RecordError, first_line
from tokloom.core.settings import TokeniseSettings
from tokloom.files import storage
from tokloom.media.audio.features import run_audio
from tokloom.media.clip_encoding import AudioInput, ClipEncoding, ClipModel, Markup, Plan, Rope, VideoInput
from tokloom.media.clip_processor import TOKEN_TYPES, ClipProcessor, Tensors
from tokloom.media.clip_tensors import StoredClip, audio_block, clip_tensors, video_block, with_sound
from tokloom.media.clips import Clip, Probed
from tokloom.media.image.checkpoint import Checkpoint
from tokloom.media.image.families import smolvlm
from tokloom.media.image.towers import quiet
from tokloom.media.modalities import CLIP_KINDS
from tokloom.media.video import qwen
from tokloom.media.video.frames import SOUND, plan_frames, resized, run_video, shape_only, timing_of
from tokloom.model.parity import spliced
from tokloom.model.verdicts import in_child, remembered
from tokloom.store.arrays import Array
from tokloom.store.record import AUDIO, VIDEO, Turn
from tokloom.tokenizer.resolve import resolve


class Request(Struct, frozen=True):
    model: str
    trust: bool  # its tokenizer's code
    folder: str  # for the processor's files


class ClipVerdict(Struct, frozen=True):
    model: ClipModel | None = None
    problems: dict[str, str] = {}  # by kind: why the processor takes it, and tokloom cannot
    lacks_package: bool = False

    @property
    def digest(self) -> str | None:
        return self.model.digest if self.model else None


def clip_verdict(checkpoint: Checkpoint, trust: bool) -> tuple[ClipVerdict, Path]:
    def ask(folder: str) -> tuple[ClipVerdict, bool]:
        verdict = in_child(__name__, prove, Request(checkpoint.pinned, trust, folder), ClipVerdict)
        return verdict, verdict.model is not None

    return remembered(checkpoint, ["clips", trust], ClipVerdict, ask)


class Noise(NamedTuple):
    """A clip. Audio has no frames."""

    seconds: float
    frames: int = 0
    size: tuple[int, int] = (0, 0)
    has_sound: bool = False


WIDE, TALL, LONG = Noise(4.2, 3, (90, 150)), Noise(4.2, 3, (131, 70)), Noise(75.0, 4, (90, 150))
# A user's turn each. Spaces and line breaks beside a clip can merge with the processor's own text.
PROBES: dict[str, list[tuple[str | Noise, ...]]] = {
    "video": [(WIDE, "What is this?"), ("Look at ", LONG, "\nplease."), ("Compare\n", WIDE, " with ", TALL)],
    "audio": [(Noise(1.33), "What is this?"), ("Compare\n", Noise(0.2), " with ", Noise(2.0), "\nplease.")],
    "sound": [(WIDE._replace(has_sound=True), "What is said?")],
}


def prove(request: Request) -> ClipVerdict:
    checkpoint = Checkpoint.of(request.model)
    with quiet(), official_date():
        try:
            reference = ClipProcessor(checkpoint.source, checkpoint.revision)
            if not any(
                hasattr(reference.official, name) for name in ("video_processor", "feature_extractor")
            ):
                return ClipVerdict()
            reference.official.save_pretrained(request.folder)
            storage.remove(f"{request.folder}/additional_chat_templates")  # the tokenizer's store has those
            saved = ClipProcessor(request.folder)
        except Exception as error:  # the hub, transformers and each processor have kinds of their own
            why = f"its processor cannot be loaded ({first_line(error).partition('. ')[0]})"
            return ClipVerdict(None, dict.fromkeys(CLIP_KINDS, why), isinstance(error, ImportError))
        return _Prober(request, checkpoint, reference.official, saved).verdict()


class _Prober:
    def __init__(self, request: Request, checkpoint: Checkpoint, official: Any, saved: ClipProcessor) -> None:
        self._official, self._saved, self._checkpoint = official, saved, checkpoint
        self._loadable = resolve(TokeniseSettings(tokenizer=request.model, trust_remote_code=request.trust))
        files = tuple(sorted(os.listdir(request.folder)))
        self._model = ClipModel(type(official).__name__, files, storage.tree_digest(Path(request.folder)))
        tokenizer, added = self._loadable.tokenizer, saved.tokenizer.get_added_vocab()
        self._markups = compile_template(
            tokenizer.chat_template, tokenizer.template_variables, added, CLIP_KINDS
        ).markups
        self._names = set[str]()  # of the official tensors

    def verdict(self) -> ClipVerdict:
        problems = {}
        for kind, part, describe in (
            ("audio", "feature_extractor", self._audio),
            ("video", "video_processor", self._video),
        ):
            try:
                if hasattr(self._official, part):
                    self._model = describe()
            except RecordError as error:
                problems[kind] = f"tokloom cannot follow its {self._model.name} ({error})"
        model, types = self._model, next((name for name in TOKEN_TYPES if name in self._names), None)
        if (model.video and model.video.rope) or self._model_type in smolvlm.FAMILY.models:
            model = replace(model, packing="known")
        # A model makes rotary positions from a grid, and masks from token types, for a row as a whole.
        elif (
            types or any("grid" in name for name in self._names) or (model.video and model.video.equal_frames)
        ):
            model = replace(model, packing="never")
        return ClipVerdict(replace(model, token_types=types), problems)

    @property
    def _model_type(self) -> str:
        return next(iter(self._loadable.profile.model_types), "")

    def _markup(self, kind: str, write: Callable[[Markup], list[Array]]) -> Markup:
        """With the plain text that all the ids from `write` start and end with."""
        text = self._markups[kind]
        markup = Markup(str(getattr(self._official, f"{kind}_token", "")) if text == SLOTS[kind] else text)
        starts, ends = zip(*(self._saved.plain_ends(written[:, 0]) for written in write(markup)), strict=True)
        shared = os.path.commonprefix(starts), os.path.commonprefix([end[::-1] for end in ends])[::-1]  # noqa: RUF071
        before, after = (self._saved.tokenizer.decode(list(ids)) for ids in shared)
        return Markup(markup.text, (before, after))

    def _audio(self) -> ClipModel:
        extractor = self._official.feature_extractor
        plain = AudioInput(Markup(""), extractor.sampling_rate, getattr(extractor, "n_samples", None))
        quick = replace(plain, hop=getattr(extractor, "hop_length", 0), window=getattr(extractor, "n_fft", 0))

        def write(markup: Markup) -> list[Array]:
            audio = replace(quick, markup=markup)
            return [run_audio(self._saved, audio, self._waveform(Noise(seconds)))[0] for seconds in (1, 11)]

        markup = self._markup("audio", write) if self._loadable.tokenizer.speech is None else plain.markup
        return self._matching(
            [replace(self._model, audio=replace(one, markup=markup)) for one in (quick, plain)], "audio"
        )

    def _video(self) -> ClipModel:
        def run(noise: Noise, markup: Markup) -> tuple[Array, Tensors]:
            plan = self._plan(noise)
            return run_video(self._saved, VideoInput(markup), plan, shape_only(plan.shape))

        markup = self._markup("video", lambda markup: [run(noise, markup)[0] for noise in (WIDE, LONG)])
        short, long = (run(noise, markup)[1] for noise in (WIDE, LONG))
        of_images = getattr(getattr(self._official, "image_processor", None), "model_input_names", ())
        plain = VideoInput(markup, shares_tensors=not short.keys().isdisjoint(of_images))
        if any(short[name].shape[1:] != long[name].shape[1:] for name in short):
            try:
                self._wanted((WIDE, LONG))
            except RecordError:
                plain = replace(plain, equal_frames=True)
        patching = qwen.patching_of(self._official.video_processor) if qwen.GRID in short else None
        if patching and self._model_type in qwen.MODEL_TYPES:
            vision = self._checkpoint.read("config.json").get("vision_config", {})
            per_second = vision.get("tokens_per_second", 4) if qwen.SECONDS in short else None
            plain = replace(plain, rope=Rope(patching.merge, per_second))
        model = self._matching(
            [replace(self._model, video=one) for one in (replace(plain, patching=patching), plain)], "video"
        )
        assert model.video
        with suppress(RecordError):
            if model.audio:
                return self._matching([replace(model, video=replace(model.video, takes_sound=True))], "sound")
        return model

    def _matching(self, candidates: list[ClipModel], probes: str) -> ClipModel:
        """The first that gives all that the official processor does. Otherwise it raises."""
        wanted = list(map(self._wanted, PROBES[probes]))
        self._names.update(name for tensors in wanted for name in tensors)
        inputs = {kind: one for kind in CLIP_KINDS if (one := getattr(candidates[0], kind))}
        tokenizer = replace(
            self._loadable.tokenizer, around_clips={kind: one.markup.around for kind, one in inputs.items()}
        )
        chat = None if tokenizer.speech else ChatTokenizer(self._loadable._replace(tokenizer=tokenizer))
        for model in candidates:
            made = (self._made(model, chat, parts) for parts in PROBES[probes])
            differing = (
                name
                for ours, theirs in zip(made, wanted, strict=True)
                for name in theirs
                if name not in ours or not np.array_equal(ours[name], theirs[name])
            )
            if (name := next(differing, None)) is None:
                return model
        raise RecordError(f"other {name} for {probes}")

    def _waveform(self, noise: Noise) -> Array:
        count = int(noise.seconds * self._official.feature_extractor.sampling_rate)
        return np.random.default_rng(count).normal(0, 0.1, count).astype(np.float32)

    def _plan(self, noise: Noise) -> Plan:
        """A list of frames gives every model as many."""
        clip = Clip("video", "", ("",) * noise.frames)
        probed = Probed(clip, noise.frames, 0, 0, *noise.size[::-1])
        return plan_frames(self._saved, ClipEncoding(fps=noise.frames / noise.seconds), "", probed)

    def _frames(self, noise: Noise) -> Array:
        return np.random.default_rng(noise.size).integers(0, 256, (noise.frames, *noise.size, 3), np.uint8)

    def _wanted(self, parts: tuple[str | Noise, ...]) -> Tensors:
        official, clips = self._official, [part for part in parts if isinstance(part, Noise)]
        given: dict[str, Any] = {}
        if heard := [self._waveform(clip) for clip in clips if clip.has_sound or not clip.frames]:
            given = {"audio": heard, "sampling_rate": official.feature_extractor.sampling_rate}
        if self._loadable.tokenizer.speech:
            return self._saved.call(official.feature_extractor, given.pop("audio"), **given)
        if clips[0].frames:
            given |= {
                "videos": list(map(self._frames, clips)),
                "videos_kwargs": timing_of(*map(self._plan, clips)),
            }
        given |= SOUND if clips[0].has_sound else {}
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.media}
            for part in _turn(parts).parts
        ]
        try:
            text = official.apply_chat_template([{"role": "user", "content": content}])
        except Exception as error:  # a template can fail in any way that Python can
            raise RecordError(f"its chat template fails: {first_line(error)}") from error
        # As `apply_chat_template` calls it.
        bos = official.tokenizer.bos_token
        given |= {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        tensors = self._saved.call(official, text=[text], **given)
        del tensors["attention_mask"]
        return tensors

    def _made(self, model: ClipModel, chat: ChatTokenizer | None, parts: tuple[str | Noise, ...]) -> Tensors:
        clips, runs = zip(
            *(self._encoded(model, part) for part in parts if isinstance(part, Noise)), strict=True
        )
        tensors = clip_tensors(model, lambda: self._saved, clips)
        if chat is None:
            return tensors
        ids, spans = spliced(chat, _turn(parts), [np.repeat(block[:, 0], block[:, 1]) for block in runs])
        types = np.zeros_like(ids)
        for (start, stop), block in zip(spans, runs, strict=True):
            types[start:stop] = np.repeat(block[:, 2], block[:, 1])
        return {"input_ids": ids[None], **dict.fromkeys(TOKEN_TYPES, types[None]), **tensors}

    def _encoded(self, model: ClipModel, noise: Noise) -> tuple[StoredClip, Array]:
        waveform = self._waveform(noise) if noise.has_sound or not noise.frames else None
        if not noise.frames:
            assert waveform is not None
            return StoredClip(Plan(samples=len(waveform)), waveform), audio_block(
                self._saved, model, waveform
            )
        plan, runs = video_block(self._saved, model, self._plan(noise), waveform)
        return StoredClip(plan, with_sound(resized(plan, self._frames(noise)), waveform)), runs


def _turn(parts: tuple[str | Noise, ...]) -> Turn:
    return Turn(
        "user", tuple(part if isinstance(part, str) else VIDEO if part.frames else AUDIO for part in parts)
    )


if __name__ == "__main__":
    answer_parent(prove, Request)
