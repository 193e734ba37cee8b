"""Every parameter, declared once, and the presets.

A field gives a parameter's type, limits and default. Its `About` gives its comment in params.yaml and the
stages that read it, from which dvc.yaml's `params` follow. Add a field at the end of its struct, and a row
to docs/parameters.md.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, get_args

from msgspec import Meta, Struct, structs

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Gigabytes = Annotated[float, Meta(gt=0, le=1e9)]
Weight = Annotated[float, Meta(ge=0, le=1e9)]
Aspect = Annotated[float, Meta(ge=1, le=1e9)]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]
Passes = Annotated[float, Meta(ge=0, le=1000)]
Tokens = Annotated[int, Meta(ge=1, le=2**62)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(min_length=1)]
Names = Name | Annotated[tuple[Name, ...], Meta(min_length=1)]
Assignment = Annotated[str, Meta(pattern=r"^\s*[A-Za-z_]\w*\s*=")]
FileName = Annotated[str, Meta(pattern=r"^\w[\w.-]*$")]

Documents = Literal["auto", "file", "line", "paragraph", "separator"]
Strategy = Literal["pad", "fixed", "greedy", "binpack", "balanced", "best", "concat"]
OwnSplits = Literal["replace", "keep"]
Overflow = Literal["stop", "drop", "split"]
TrainOn = Literal["assistant", "last", "all"]
Unsupported = Literal["stop", "drop"]
Compression = Literal["none", "gzip", "snappy", "zstd"]

IMAGE_PROMPT = "Describe the image."  # Jina Embeddings v4's
VIDEO_PROMPT = "Describe the video."
SHORT_ROW, LONG_ROW = 2048, 8192  # the range of `pack.max_len: auto`
DEMO = "data/demo"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class About(NamedTuple):
    comment: str = ""
    stages: str = ""  # separated by spaces; the stages that read a section read all of its keys


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Fields(Section, frozen=True):
    """A source's field or column names, where they are not the usual ones.

    A name may be a path, such as `answers.text.0`. A list of names is joined by line breaks.
    """

    text: Names | None = None
    image: Names | None = None
    split: Name | None = None
    conversation: Names | None = None
    prompt: Names | None = None
    answer: Names | None = None
    system: Names | None = None
    tools: Names | None = None
    reasoning: Names | None = None
    chosen: Names | None = None
    rejected: Names | None = None
    label: Name | None = None
    anchor: Names | None = None
    positive: Names | None = None
    negative: Names | None = None
    group: Names | None = None  # records with the same value share a split
    input: Names | None = None
    target: Names | None = None
    text_pair: Names | None = None
    video: Names | None = None
    audio: Names | None = None


class FilterSettings(Section, frozen=True):
    min_chars: Annotated[Natural | None, About("characters in a record's text")] = None
    max_chars: Natural | None = None
    min_image_side: Annotated[Positive | None, About("pixels on an image's shorter side")] = None
    max_image_aspect: Annotated[Aspect | None, About("its longer side over its shorter")] = None
    languages: Annotated[tuple[Name, ...], About("ISO 639-1 codes, such as en")] = ()
    where: Annotated[tuple[Name, ...], About('conditions on columns, such as "score >= 0.3"')] = ()
    steps: Annotated[
        tuple[Name, ...], About("steps.NAME:function(a=1), or datatrove:GopherQualityFilter")
    ] = ()
    decontaminate: Annotated[tuple[Name, ...], About("benchmark files in the data folder")] = ()
    exclude: Annotated[
        tuple[Name, ...], About("earlier results, files of seen records, or lists of origins")
    ] = ()
    repeated_lines: Annotated[
        Annotated[int, Meta(ge=2, le=2**31 - 1)] | None, About("remove a line that so many documents have")
    ] = None
    min_seconds: Annotated[Seconds | None, About("of each video and each audio clip")] = None
    max_seconds: Seconds | None = None

    def with_own(self, own: "FilterSettings") -> "FilterSettings":
        """A source's own conditions, steps and files come after these. Its other keys replace these."""
        given = {key: value for key, value in structs.asdict(own).items() if value not in (None, ())}
        added = {
            key: getattr(self, key) + getattr(own, key)
            for key in ("where", "steps", "decontaminate", "exclude")
        }
        return structs.replace(self, **given | added)


class SourceSettings(Section, frozen=True):
    path: Name = "auto"
    name: Name | None = None
    format: Name | None = None
    images: bool | Name = True  # and clips: true finds their folder, a string names it, false drops them
    fields: Fields = Fields()
    documents: Documents = "auto"
    encoding: Name | None = None
    keep: tuple[Name, ...] = ()  # columns for `example.fields` and the table exports
    ignore: tuple[Name, ...] = ()  # columns and turn keys that are left out on purpose
    formatted: bool | None = None  # true: the text is in the model's format. false: special tokens are text
    config: Name | None = None  # of a data set on the hub
    split: Names | None = None  # its splits to read
    sheet: Names | None = None  # of a workbook
    map: Name | None = None  # module:function(key=VALUE), from a row to any number of rows
    # Templates over a row's columns, such as "Summarise: {document}".
    system: Name | None = None  # for records that have none
    prompt: Name | None = None
    answer: Name | None = None
    weight: Weight | None = None  # its share of the training tokens
    train_on: TrainOn | None = None
    filter: FilterSettings = FilterSettings()


class SampleSettings(Section, frozen=True):
    val_share: Annotated[Share, About("both 0: the source's own splits, else all train")] = 0.0
    test_share: Share = 0.0
    dedup: Annotated[bool | Literal["near"], About("false, true for exact duplicates, or near")] = False
    max_rejected: Annotated[Share, About("share of damaged records that stops a run", "pack")] = 0.05
    own_splits: Annotated[OwnSplits, About("with a share set, the source's val and test")] = "keep"
    unsupported: Annotated[Unsupported, About("for a sound record that cannot be read", "pack")] = "stop"
    split_seed: Annotated[Seed, About("the only seed that splits depend on")] = 42
    allow_leaks: Annotated[bool, About("keep training records that repeat held-out ones")] = False
    max_leaked: Annotated[Share, About("share of train that may be left out for that")] = 0.1


class TokeniseSettings(Section, frozen=True):
    tokenizer: Annotated[Name, About("a hub name, NAME@REVISION, or a folder in models/")] = SMOLVLM
    prefix: Annotated[str, About("put before each caption or document; empty is the model's")] = ""
    eos_token: Annotated[Name | None, About("null is the tokenizer's own")] = None
    chat_template: Annotated[Name | None, About("a file in models/; null is the model's own")] = None
    train_on: Annotated[TrainOn, About("the loss mask")] = "assistant"
    trust_remote_code: Annotated[bool, About("run a tokenizer's code, or your module:function")] = False
    template_kwargs: Annotated[tuple[Assignment, ...], About("such as enable_thinking=false")] = ()
    special_tokens: Annotated[tuple[Name, ...], About("added if missing, and matched in your text")] = ()
    passage_prefix: Annotated[str | None, About("before positives and negatives; null is the model's")] = None
    allow_dropped: Annotated[bool, About("go on if the chat template drops some of the text")] = False


class EncodeSettings(Section, frozen=True):
    encoder: Name = "patches"
    model: Annotated[Name | None, About("a hub name, NAME@REVISION, or a folder in models/")] = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Annotated[Literal["float32", "float16", "bfloat16"], About("for a frozen model")] = "float32"
    lazy: Annotated[bool, About("store only sizes, and read each image while loading")] = False
    codebook: Annotated[Name | None, About("a saved one in models/; null fits one")] = None
    codebook_size: Annotated[int, Meta(ge=2, le=65536)] = 8192


class VideoSettings(Section, frozen=True):
    fps: Annotated[
        Annotated[float, Meta(ge=1e-4, le=1000)] | None, About("null is the model's own, or else 2", "encode")
    ] = None
    max_frames: Annotated[
        Positive | None, About("spread over a longer video; null is the model's own", "encode")
    ] = None
    max_pixels: Annotated[
        Positive | None, About("shrink larger frames, if the model's size can vary", "encode")
    ] = None
    sound: Annotated[bool, About("give the model each video's sound too", "sample")] = False
    prompt: Annotated[str, About("the user's words after a caption's video", "tokenise")] = VIDEO_PROMPT


class AudioSettings(Section, frozen=True):
    max_seconds: Annotated[
        Seconds | None, About("cut longer clips; null stops at one above the model's limit", "encode")
    ] = None
    language: Annotated[Name | None, About("for Whisper; null is each record's own", "tokenise")] = None
    task: Annotated[Literal["transcribe", "translate"], About("for Whisper", "tokenise")] = "transcribe"
    prompt: Annotated[str | None, About("the user's words after a transcript's audio", "tokenise")] = None
    codebooks: Annotated[Positive | None, About("of a codec; null is all", "encode")] = None


class VbpeSettings(Section, frozen=True):
    num_merges: Natural = 0
    method: Literal["spatial", "being"] = "spatial"
    merges: Annotated[Name | None, About("saved ones in models/; null learns them")] = None


class PackSettings(Section, frozen=True):
    strategy: Annotated[Literal["auto"] | Strategy, About("auto avoids leaks")] = "auto"
    max_len: Annotated[Positive | Literal["auto"], About("tokens in a row, or auto")] = "auto"
    max_images: Annotated[Positive | None, About("images and clips in a row")] = None
    overflow: Annotated[Overflow, About("for an example longer than a row")] = "stop"
    append_eos: Annotated[bool, About("add EOS after each whole document or caption")] = True
    mix: Annotated[tuple[Weight, ...], About("each source's share of the training tokens")] = ()
    image_start: Annotated[Name | None, About("markers around codes; null finds or appends them")] = None
    image_end: Name | None = None
    separator: Name | None = None
    vocab_pad: Annotated[Natural | None, About("the first code's id; null follows the tokenizer")] = None
    vocab_end: Annotated[Natural | None, About("the first merge's id; null follows the codes")] = None
    image_prompt: Annotated[str, About("the user's words after a caption's image", "tokenise")] = IMAGE_PROMPT
    repeat: Annotated[tuple[Passes, ...], About("passes over each source, in place of mix")] = ()
    max_tokens: Annotated[Tokens | None, About("a budget for the training split")] = None

    @property
    def has_recipe(self) -> bool:
        """Whether the training split is anything but each example once."""
        return bool(self.mix or self.repeat or self.max_tokens)


class RowSettings(PackSettings, frozen=True):
    """Those that rows were planned with, in which nothing is left to `auto`."""

    strategy: Strategy = "best"
    max_len: Positive = SHORT_ROW


class ExportSettings(Section, frozen=True):
    formats: tuple[Name, ...] = ()
    compression: Annotated[Compression, About("for parquet (arrow has only zstd)")] = "none"
    chunk_size: Annotated[Positive, About("rows in a parquet or arrow file")] = 10_000
    mode: Annotated[Literal["pt", "sft"], About("being_vl: the first exchange, or all")] = "sft"
    name: Annotated[FileName, About("being_vl: the NAME of NAME_base.jsonl")] = "dataset"
    max_dense_gb: Annotated[Gigabytes, About("save_tensors refuses larger arrays")] = 4.0
    shuffle: Annotated[bool, About("the documents of bin, llmc and megatron, by seed")] = False
    part_tokens: Annotated[
        Annotated[int, Meta(ge=100, le=2**62)] | None, About("start a new file after about this many tokens")
    ] = None


class RuntimeSettings(Section, frozen=True):
    workers: Positive | Literal["auto"] = "auto"
    max_memory_gb: Gigabytes = 4.0
    scheduler: Annotated[Name | None, About("a Dask scheduler's address, or local")] = None
    work_dir: Annotated[Name | None, About("the work cache, a folder or a URL; null is .work")] = None
    work_max_gb: Gigabytes = 50.0


class Settings(Section, frozen=True):
    data: Annotated[Name, About("the folder that DVC tracks; every input is in it")] = DEMO
    source: Annotated[
        Name | SourceSettings | tuple[Name | SourceSettings, ...],
        About("a file, folder or glob in it, hf://datasets/OWNER/NAME, or auto; or a list", "sample pack"),
    ] = "auto"
    sample_size: Annotated[Positive | Literal["all"], About("records, or all", "sample")] = "all"
    seed: Annotated[Seed, About("for every random choice but the splits", "sample encode vbpe pack")] = 42
    text_max_len: Annotated[
        Positive | None, About("truncate each record's text to so many tokens; null keeps all", "tokenise")
    ] = None
    image_max_len: Annotated[
        Positive | None,
        About("positions for each image, resized to fit; null is the model's size", "encode"),
    ] = None
    batch_size: Annotated[Positive, About("rows in an encoder's or decoder's batch", "encode pack")] = 2
    save_tensors: Annotated[bool, About("also write ids and images as dense .npy files", "export")] = False
    sample: Annotated[SampleSettings, About(stages="sample")] = SampleSettings()
    tokenise: Annotated[TokeniseSettings, About(stages="tokenise")] = TokeniseSettings()
    encode: Annotated[EncodeSettings, About(stages="encode")] = EncodeSettings()
    vbpe: Annotated[VbpeSettings, About(stages="vbpe")] = VbpeSettings()
    pack: Annotated[PackSettings, About(stages="pack")] = PackSettings()
    export: Annotated[ExportSettings, About(stages="export")] = ExportSettings()
    runtime: Annotated[RuntimeSettings, About("these never change a result")] = RuntimeSettings()
    model: Annotated[
        Name | None,
        About("a hub name or folder; wins over tokenise.tokenizer and encode.model", "tokenise encode"),
    ] = None
    objective: Annotated[Name, About("what the data trains", "sample")] = "auto"
    filter: Annotated[FilterSettings, About(stages="sample")] = FilterSettings()
    video: VideoSettings = VideoSettings()
    audio: AudioSettings = AudioSettings()

    @property
    def sources(self) -> list[SourceSettings]:
        given = self.source if isinstance(self.source, tuple) else (self.source,)
        return [SourceSettings(path=item) if isinstance(item, str) else item for item in given]

    @property
    def filters(self) -> list[FilterSettings]:
        """All that applies to each source."""
        return [self.filter.with_own(source.filter) for source in self.sources]

    @property
    def has_filters(self) -> bool:
        return any(one != FilterSettings() for one in self.filters)

    @property
    def weights(self) -> tuple[float, ...]:
        return tuple(source.weight for source in self.sources if source.weight is not None)


def _declared(section: type[Section], prefix: str = "") -> Iterator[tuple[str, About]]:
    for field in structs.fields(section):
        abouts = [note for note in get_args(field.type) if isinstance(note, About)]
        yield prefix + field.name, abouts[0] if abouts else About()
        if isinstance(field.default, Section):
            yield from _declared(type(field.default), f"{field.name}.")


ABOUT = dict(_declared(Settings))  # by dotted key, in the order of params.yaml


def read_by(*stages: str) -> list[str]:
    """The keys that any of these stages reads. A section stands for all of its keys."""
    keys = [key for key, about in ABOUT.items() if set(stages) & set(about.stages.split())]
    return [key for key in keys if key.rpartition(".")[0] not in keys]


# The keys that decide a source's ids and images, before any packing.
SHAPING = tuple(key for key in read_by("sample", "tokenise", "encode") if key != "source" and "." not in key)


PRESETS: dict[str, dict[str, Any]] = {
    "captions": {
        "source": "captions.jsonl",
        "objective": "next_token",
        "sample_size": 50,
        "text_max_len": 128,
        "image_max_len": 256,
        "save_tensors": True,
    },
    "corpus": {
        "source": "corpus.jsonl",
        "objective": "next_token",
        "sample": {"val_share": 0.01},
        "tokenise": {"tokenizer": "openai-community/gpt2"},
        "pack": {"strategy": "concat", "overflow": "split"},
        "export": {"formats": ["bin"]},
    },
    "chat": {
        "source": "conversations.json",
        "objective": "next_token",
        "encode": {"encoder": "pixels", "model": SMOLVLM, "lazy": True},
        "pack": {"max_len": LONG_ROW},
    },
    "vbpe": {
        "source": "conversations.json",
        "objective": "next_token",
        "image_max_len": 1024,
        "sample": {"val_share": 0.1},
        "encode": {"encoder": "codes"},
        "vbpe": {"num_merges": 8192},
        "export": {"formats": ["being_vl"]},
    },
}
# What a preset changes on the demo, whose few photos cannot fill a large codebook.
DEMO_PRESETS: dict[str, dict[str, Any]] = {
    "vbpe": {"encode": {"codebook_size": 256}, "vbpe": {"num_merges": 512}},
}


def usual_values(section: str, key: str) -> set[Any]:
    """A parameter's default and its values in the presets: those that need not be the user's choice."""
    presets = (*PRESETS.values(), *DEMO_PRESETS.values())
    default = getattr(getattr(Settings(), section), key)
    return {preset.get(section, {}).get(key, default) for preset in presets} | {default}
