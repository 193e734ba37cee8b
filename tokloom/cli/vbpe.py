"""`tokloom vbpe images|train|dataset`: the visual BPE steps without a pipeline, with Being-VL's flags."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokloom.cli.arguments import Commands, natural, positive, share
from tokloom.core.errors import UserError, printable
from tokloom.core.terminal import log

# The parameter that each flag sets.
KEYS = {
    "model_path": "encode.model",
    "codebook": "encode.codebook",
    "codebook_size": "encode.codebook_size",
    "torch_dtype": "encode.dtype",
    "device": "encode.device",
    "image_max_len": "image_max_len",
    "batch_size": "batch_size",
    "seed": "seed",
    "max_rejected": "sample.max_rejected",
    "unsupported": "sample.unsupported",
    "num_workers": "runtime.workers",
    "vbpe_path": "vbpe.merges",
    "vocab_pad": "pack.vocab_pad",
    "vocab_end": "pack.vocab_end",
    "mode": "export.mode",
    "dataset_name": "export.name",
}


def add_commands(subparsers: Commands) -> None:
    parser = subparsers.add_parser("vbpe", help="run the visual BPE steps on files, without a pipeline")
    steps = parser.add_subparsers(title="steps", metavar="STEP", required=True)

    def step(name: str, summary: str) -> ArgumentParser:
        added: ArgumentParser = steps.add_parser(name, help=summary, description=f"{summary}.")
        return added

    images = step("images", "turn a folder of images into grids of codes")
    images.add_argument("images", type=Path, metavar="IMAGES", help="the folder, searched at any depth")
    images.add_argument("output", type=Path, metavar="OUT.npy", help="takes the codes, as (N, 32, 32)")
    _flag(images, "model_path", "a Chameleon VQ-GAN; without it or --codebook, a codebook is fitted")
    _flag(images, "codebook_size", "of the codebook that is fitted", type=positive, default=8192)
    _flag(images, "seed", "for fitting the codebook", type=natural, default=42)
    _encoder_flags(images)
    images.set_defaults(run=_images)

    train = step("train", "learn merges from grids of codes")
    _flag(train, "data_path", "a .npy file of shape (N, rows, cols)", type=Path, required=True)
    _flag(train, "output_path", "a .json file, or a .pkl file for Being-VL", type=Path, required=True)
    _flag(train, "num_merges", "how many to learn", type=natural, default=8192)
    _flag(train, "init_size", "the codebook's size", type=positive, default=8192)
    _flag(train, "method", "by default spatial, or being for a .pkl file", choices=("spatial", "being"))
    _flag(train, "vocab_pad", "the first code's id; the data may hold codes or such ids", type=natural)
    _flag(train, "vocab_end", "the first merge's id", type=natural)
    _flag(train, "seed", "draws the grids to learn from, if there are too many", type=natural, default=42)
    _flag(train, "validate_data", "print the checks, which are always made", action="store_true")
    _flag(train, "save_intermediate", "save each merge's statistics beside the output", action="store_true")
    train.set_defaults(run=_train)

    dataset = step("dataset", "turn LLaVA records into Being-VL's training files")
    _flag(dataset, "mode", "pt takes the first exchange, and sft all", choices=("pt", "sft"), required=True)
    _flag(dataset, "json_path", "the records", type=Path, required=True)
    _flag(dataset, "image_path", "the folder of their images", type=Path, required=True)
    _flag(dataset, "output_dir", "takes NAME_base.jsonl and NAME_vbpe.jsonl", type=Path, required=True)
    _flag(dataset, "model_path", "holds the tokenizer, and the VQ-GAN or a codebook.npy", required=True)
    _flag(dataset, "vbpe_path", "the merges; without them only the base file is written")
    _flag(dataset, "dataset_name", "NAME; by default the mode and the JSON file's name")
    _flag(dataset, "vocab_pad", "the first code's id; by default it follows from the tokenizer", type=natural)
    _flag(dataset, "vocab_end", "the first merge's id; by default the one after the codes", type=natural)
    meaning = "set a parameter that has no flag, such as source.ignore=[label]"
    dataset.add_argument("-S", "--set-param", action="append", default=[], metavar="KEY=VALUE", help=meaning)
    _encoder_flags(dataset)
    dataset.set_defaults(run=_dataset)


def _flag(parser: ArgumentParser, name: str, text: str, **options: Any) -> None:
    spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
    default = " (default: %(default)s)" if "default" in options else ""
    if not options.keys() & {"action", "choices"}:
        numeric = options.get("type") in (natural, positive)
        options["metavar"] = "N" if numeric else name.rpartition("_")[2].upper()
    parser.add_argument(*spellings, help=text + default, **options)


def _encoder_flags(parser: ArgumentParser) -> None:
    _flag(parser, "codebook", "a saved codebook, in place of a VQ-GAN")
    _flag(parser, "image_max_len", "codes for each image", type=positive, default=1024)
    _flag(parser, "batch_size", "images that the VQ-GAN takes at once", type=positive, default=8)
    _flag(parser, "num_workers", "processes; by default one for each core", type=natural)
    dtypes = ("float32", "float16", "bfloat16")
    _flag(parser, "torch_dtype", "the VQ-GAN's", choices=dtypes, default="float32")
    _flag(parser, "device", "the VQ-GAN's", choices=("auto", "cpu", "cuda", "mps"), default="auto")
    _flag(parser, "max_rejected", "the share of bad records above which it fails", type=share, default=0.05)
    _flag(
        parser,
        "unsupported",
        "for a sound record that cannot be read",
        choices=("stop", "drop"),
        default="stop",
    )


def _images(args: Namespace) -> None:
    from tokloom.pipeline.vbpe_files import encode_images

    if args.model_path and args.codebook:
        raise UserError("--codebook stands in for the VQ-GAN of --model_path; give only one of them")
    _print(encode_images(args.images, args.output, _parameters(vars(args))), args)


def _train(args: Namespace) -> None:
    from tokloom.core.settings import EncodeSettings, PackSettings, Settings, VbpeSettings
    from tokloom.pipeline.vbpe_files import train_merges
    from tokloom.vbpe.model import Method, is_being_file

    method: Method = args.method or ("being" if is_being_file(args.output_path) else "spatial")
    # Not `build_settings`: with no encoder or tokenizer to suit, these flags take larger numbers.
    settings = Settings(
        seed=args.seed % 2**64,
        encode=EncodeSettings("codes", codebook_size=args.init_size),
        vbpe=VbpeSettings(args.num_merges, method),
        pack=PackSettings(vocab_pad=args.vocab_pad, vocab_end=args.vocab_end),
    )
    paths = args.data_path, args.output_path
    _print(train_merges(*paths, settings, args.validate_data, args.save_intermediate), args)


def _dataset(args: Namespace) -> None:
    from tokloom.core.config import parse_change
    from tokloom.pipeline.vbpe_files import tokenise_dataset

    beside = sorted(Path(args.model_path).glob("*codebook.npy"))
    if len(beside) > 1 and not args.codebook:
        raise UserError(f"--model_path: {args.model_path} holds several codebooks; name one with --codebook")
    codebook = args.codebook or next(map(os.fspath, beside), None)
    name = args.dataset_name or re.sub(r"[^\w.-]", "_", f"{args.mode}_{args.json_path.stem}")
    given = {"codebook": codebook, "model_path": None if codebook else args.model_path, "dataset_name": name}
    keys = _parameters(vars(args) | given) | {"tokenise": {"tokenizer": args.model_path}}
    changes = map(parse_change, args.set_param)
    _print(tokenise_dataset(args.json_path, args.image_path, args.output_dir, keys, *changes), args)


def _parameters(flags: dict[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    # Being-VL's command lines always give a dtype, so with a codebook it is only reported.
    if not flags["model_path"] and flags["torch_dtype"] != "float32":
        log.warning("--torch_dtype is for a VQ-GAN; a codebook works in whole numbers")
        flags = flags | {"torch_dtype": None}
    # As for PyTorch's loaders, no workers means this process alone.
    for flag, value in (flags | ({"num_workers": 1} if flags["num_workers"] == 0 else {})).items():
        if flag in KEYS and value is not None:
            section, _, name = KEYS[flag].rpartition(".")
            (keys.setdefault(section, {}) if section else keys)[name] = value
    return keys


def _print(lines: Iterable[str], args: Namespace) -> None:
    """The stages' messages name parameters, where this user knows only flags."""
    flags = {key: f"--{flag}" for flag, key in KEYS.items() if flag in args and "." in key}
    flags |= {"tokenise.tokenizer": "--model_path", "source.images": "--image_path"}
    try:
        for line in lines:
            print(printable(line), flush=True)
    except UserError as error:
        raise UserError(re.sub(r"\w+\.\w+", lambda key: flags.get(key[0], key[0]), str(error))) from error
