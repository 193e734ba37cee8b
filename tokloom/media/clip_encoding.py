"""How clips were encoded: all that a reader of the media store needs, without the model or the hub.

A clip's entry holds its values, its `Plan`, and the ids that the model's processor writes for it.
"""

from typing import Any, Literal

from msgspec import Struct

FOLDER = "clip_processor"  # of its files, in the media store
PLANS = "plans.arrow"  # each clip's, as JSON
BLOCK = "block"  # a ragged array of runs, int32 (n, 3): an id, how often it is repeated, and its token type


class Patching(Struct, frozen=True):
    """Qwen's conversion of frames to rows of patches. A byte becomes `(byte - mean) / std`."""

    patch: int
    merge: int
    frames: int  # in each patch
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Rope(Struct, frozen=True):
    """Qwen's positions in time, height and width."""

    merge: int
    per_second: float | None  # steps in time; without, each patch of frames takes one


class Markup(Struct, frozen=True):
    """How a processor writes a clip into a text."""

    text: str  # what it replaces; empty for a model like Whisper, whose encoder takes no tokens
    around: tuple[str, str] = ("", "")  # the plain text before and after every clip, which `tokenise` adds


class VideoInput(Struct, frozen=True):
    markup: Markup
    patching: Patching | None = None  # set once it has matched the processor
    rope: Rope | None = None
    equal_frames: bool = False  # the videos of a batch must have as many frames each
    shares_tensors: bool = False  # with the images, in the order in which they all appear
    takes_sound: bool = False


class AudioInput(Struct, frozen=True):
    markup: Markup
    rate: int
    most_samples: int | None  # beyond which the model's own code would cut a clip
    hop: int = 0  # samples for each column of features, if those of silence can be filled in
    window: int = 0


class ClipModel(Struct, frozen=True):
    """What probing a model's own processor showed."""

    name: str  # of the processor's class
    files: tuple[str, ...]  # as `save_pretrained` wrote them
    digest: str  # of those
    video: VideoInput | None = None
    audio: AudioInput | None = None
    token_types: str | None = None  # the name of its tensor with a type for each token
    # Whether examples may share a row. `never` is for a model that makes positions for a row as a whole.
    packing: Literal["known", "untested", "never"] = "untested"


class Codec(Struct, frozen=True):
    """A frozen network that gives audio's codes."""

    model: str  # NAME@COMMIT, or its folder's digest
    dtype: str
    rate: int
    most_samples: int
    codebooks: int
    codebook_size: int


class ClipEncoding(Struct, frozen=True):
    model: ClipModel | None = None
    codec: Codec | None = None
    lazy: bool = False
    fps: float | None = None
    max_frames: int | None = None
    max_pixels: int | None = None
    max_seconds: float | None = None
    context: int | None = None  # a clip of more tokens fits no row, so its values are not stored

    @property
    def audio(self) -> AudioInput | Codec:
        audio = self.codec or (self.model and self.model.audio)
        assert audio
        return audio

    @property
    def most_samples(self) -> int | None:
        return round(self.max_seconds * self.audio.rate) if self.max_seconds else self.audio.most_samples


class Resize(Struct, frozen=True, array_like=True):
    height: int
    width: int
    resample: int
    antialias: bool


class Plan(Struct, frozen=True, omit_defaults=True):
    """What is taken of one clip."""

    numbers: tuple[int, ...] = ()  # of a video's frames
    # Each one's time, in frames of `metadata["fps"]`. It is its number, unless the rate varies.
    places: tuple[float, ...] = ()
    metadata: dict[str, Any] = {}  # as transformers' `VideoMetadata`
    fps: float = 0.0  # at which they were taken
    steps: tuple[Resize, ...] = ()
    shape: tuple[int, ...] = ()  # of the stored frames: (T, 3, H, W)
    samples: int = 0  # of audio, or of a video's sound
    extras: dict[str, tuple[str, Any]] = {}  # the dtype and values of a video's small tensors
