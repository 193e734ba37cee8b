"""Flags and value types that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from tokloom.core.settings import PRESETS
from tokloom.files.storage import data_and_source as data_and_source

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def _number(kind: Callable[[str], Any], valid: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text}")

    return parse


positive = _number(int, lambda value: 0 < value < 2**31, "a whole number from 1 up")
natural = _number(int, lambda value: value >= 0, "a whole number from 0 up")
share = _number(float, lambda value: 0 <= value <= 1, "a share from 0 to 1")
amount = _number(float, lambda value: 0 < value < math.inf, "a number above 0")


def add_settings(parser: argparse.ArgumentParser, *, config: bool = True) -> None:
    add = parser.add_argument
    add(
        "--preset", choices=list(PRESETS), help="a fixed job; without it, the job follows from data and model"
    )
    add("--model", metavar="NAME", help="a hub name or folder; sets tokenizer, chat template and processor")
    if config:
        add("--config", type=Path, metavar="FILE", help="YAML or JSON with the keys of params.yaml")
    add("-S", "--set-param", action="append", dest="changes", metavar="KEY=VALUE", help="set a parameter")
    parser.set_defaults(changes=[])


def layers_from(arguments: argparse.Namespace, *changes: str) -> list[dict[str, Any]]:
    """The config file, then -S, then `changes` from other flags."""
    from tokloom.core.config import parse_change, read_config

    config = [read_config(arguments.config)] if getattr(arguments, "config", None) else []
    model = [{"model": arguments.model}] if arguments.model else []
    return [*config, *map(parse_change, [*arguments.changes, *changes]), *model]
