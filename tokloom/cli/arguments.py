"""Flags and value types that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from tokloom.core.settings import PRESETS, Settings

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
    parser.add_argument(
        "--preset", default="captions", choices=list(PRESETS), help="a whole set of parameters"
    )
    if config:
        parser.add_argument(
            "--config", type=Path, metavar="FILE", help="YAML or JSON with the keys of params.yaml"
        )
    parser.add_argument(
        "-S",
        "--set-param",
        action="append",
        default=[],
        dest="changes",
        metavar="KEY=VALUE",
        help="set one parameter",
    )


def settings_from(arguments: argparse.Namespace, *changes: str) -> Settings:
    """The preset, then the config file, then -S, then `changes` from other flags."""
    from tokloom.core.config import build_settings, parse_change, read_config

    config = [read_config(arguments.config)] if getattr(arguments, "config", None) else []
    return build_settings(arguments.preset, [*config, *map(parse_change, [*arguments.changes, *changes])])


def data_and_source(path: Path) -> tuple[Path, str]:
    """A file or folder as `data` and `source`."""
    if path.is_dir():
        return path, "auto"
    # COCO keeps its photos beside the folder of annotations, not in it.
    if path.parent.name.lower() == "annotations":
        return path.parent.parent, f"{path.parent.name}/{path.name}"
    return path.parent, path.name
