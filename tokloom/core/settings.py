"""Every parameter with its type and default, and the presets."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Gigabytes = Annotated[float, Meta(gt=0, le=1e9)]
Name = Annotated[str, Meta(min_length=1)]

Documents = Literal["auto", "file", "line", "paragraph", "separator"]
Strategy = Literal["pad", "fixed", "greedy", "binpack", "balanced", "best", "concat"]
OwnSplits = Literal["replace", "keep"]
Overflow = Literal["drop", "split"]
ExportFormat = Literal["parquet", "arrow", "bin", "llmc", "megatron", "being_vl"]
Compression = Literal["none", "gzip", "snappy", "zstd"]

DEMO = "data/demo"
# The keys that decide the ids and the images, before any packing.
SHAPING = (
    "sample_size",
    "seed",
    "text_max_len",
    "image_max_len",
    "batch_size",
    "sample",
    "tokenise",
    "encode",
)


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Fields(Section, frozen=True):
    """A source's field or column names, where they are not the usual ones."""

    text: Name | None = None
    image: Name | None = None
    split: Name | None = None
    conversation: Name | None = None
    prompt: Name | None = None
    answer: Name | None = None
    system: Name | None = None
    tools: Name | None = None


class SourceSettings(Section, frozen=True):
    path: Name = "auto"
    name: Name | None = None
    format: Name | None = None
    images: bool | Name = True  # true finds their folder, a string names it, false takes the text alone
    fields: Fields = field(default_factory=Fields)
    documents: Documents = "auto"
    encoding: Name | None = None


class SampleSettings(Section, frozen=True):
    val_share: Share = 0.0
    test_share: Share = 0.0
    dedup: bool = False
    max_rejected: Share = 0.05
    own_splits: OwnSplits = "replace"


class TokeniseSettings(Section, frozen=True):
    tokenizer: Name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    prefix: str = ""
    eos_token: Name | None = None
    chat_template: Name | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    trust_remote_code: bool = False


class EncodeSettings(Section, frozen=True):
    encoder: Literal["patches", "pixels", "features", "codes"] = "patches"
    model: Name | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    lazy: bool = False
    codebook: Name | None = None
    codebook_size: Annotated[int, Meta(ge=2, le=65536)] = 8192


class VbpeSettings(Section, frozen=True):
    num_merges: Natural = 0
    method: Literal["spatial", "being"] = "spatial"
    merges: Name | None = None


class PackSettings(Section, frozen=True):
    strategy: Strategy = "best"
    max_len: Positive = 2048
    max_images: Positive | None = None
    overflow: Overflow = "drop"
    append_eos: bool = True
    mix: tuple[Annotated[float, Meta(ge=0, le=1e9)], ...] = ()
    image_start: Name | None = None
    image_end: Name | None = None
    separator: Name | None = None
    vocab_pad: Natural | None = None
    vocab_end: Natural | None = None


class ExportSettings(Section, frozen=True):
    formats: tuple[ExportFormat, ...] = ()
    compression: Compression = "none"
    chunk_size: Positive = 10_000
    mode: Literal["pt", "sft"] = "sft"
    name: Annotated[str, Meta(pattern=r"^\w[\w.-]*$")] = "dataset"
    max_dense_gb: Gigabytes = 4.0


class RuntimeSettings(Section, frozen=True):
    workers: Positive | Literal["auto"] = "auto"
    max_memory_gb: Gigabytes = 4.0
    scheduler: Name | None = None
    work_dir: Name | None = None
    work_max_gb: Gigabytes = 50.0


class Settings(Section, frozen=True):
    data: Name = DEMO
    source: Name | SourceSettings | tuple[Name | SourceSettings, ...] = "captions.jsonl"
    sample_size: Positive | Literal["all"] = 50
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 42
    text_max_len: Positive | None = 128
    image_max_len: Positive | None = 256
    batch_size: Positive = 2
    save_tensors: bool = True
    sample: SampleSettings = field(default_factory=SampleSettings)
    tokenise: TokeniseSettings = field(default_factory=TokeniseSettings)
    encode: EncodeSettings = field(default_factory=EncodeSettings)
    vbpe: VbpeSettings = field(default_factory=VbpeSettings)
    pack: PackSettings = field(default_factory=PackSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    runtime: RuntimeSettings = field(default_factory=RuntimeSettings)

    @property
    def sources(self) -> list[SourceSettings]:
        given = self.source if isinstance(self.source, tuple) else (self.source,)
        return [SourceSettings(path=item) if isinstance(item, str) else item for item in given]


_WHOLE = {"sample_size": "all", "text_max_len": None, "save_tensors": False}

PRESETS: dict[str, dict[str, Any]] = {
    "captions": {"source": "captions.jsonl"},
    "corpus": {
        **_WHOLE,
        "source": "corpus.jsonl",
        "sample": {"val_share": 0.01, "own_splits": "keep"},
        "tokenise": {"tokenizer": "openai-community/gpt2"},
        "pack": {"strategy": "concat", "overflow": "split"},
        "export": {"formats": ["bin"]},
    },
    "chat": {
        **_WHOLE,
        "source": "conversations.json",
        "image_max_len": None,
        "encode": {"encoder": "pixels", "model": "HuggingFaceTB/SmolVLM-256M-Instruct", "lazy": True},
        "pack": {"max_len": 8192},
    },
    "vbpe": {
        **_WHOLE,
        "source": "conversations.json",
        "image_max_len": 1024,
        "sample": {"val_share": 0.1, "own_splits": "keep"},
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
