"""Which files of a data set on the hub a source means, by the card's configurations.

Without those, the files' names decide, as they do for `datasets`. No loading script is run.
"""

import fnmatch
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec import Struct

from tokloom.core.errors import UserError, first_line, nearest, some
from tokloom.core.settings import SourceSettings
from tokloom.files.hub_datasets import Repository
from tokloom.media.modalities import kind_of_file
from tokloom.sources.formats.table import DATA_SUFFIXES
from tokloom.sources.listing import Given, Sizes, listing, matches
from tokloom.sources.options import is_about, is_hidden, stem_and_suffix
from tokloom.sources.splits import SplitNames, mentioned_split, split_of_value
from tokloom.store.record import TRAIN

CARD = "README.md"
_SHARDED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_CONVERTED = re.compile(r"([^/]+)/([^/]+?)(?:-part\d+)?/\d+\.parquet")  # in the hub's own Parquet copy

Splits = dict[str, list[str]]  # each one's files


class _SplitFiles(Struct):
    split: str
    path: str | list[str]


class _Configuration(Struct):
    config_name: str
    data_files: str | list[str | _SplitFiles] | None = None
    data_dir: str = ""
    default: bool = False


class HubFiles(NamedTuple):
    """The files of one source, of which the tables have been fetched."""

    repository: Repository  # at a commit
    given: Given
    sizes: Sizes
    splits: dict[str, int]  # by the path in the repository
    media: Sizes  # the images and archives that its rows may name, which are yet to be fetched
    notes: dict[str, str]

    def split_of(self, file: str) -> int:
        """In an archive, the names may still hold a file out."""
        archive, _, member = file.partition(".zip/")
        return (
            max(self.splits[f"{archive}.zip"], SplitNames(None).split_of(member))
            if member
            else self.splits[file]
        )


def hub_name(source: SourceSettings) -> str:
    """A source's name, which stays the same from commit to commit."""
    repository, splits = Repository.of(source.path), _listed(source.split)
    name = "/".join(filter(None, [repository.name, source.config, repository.path]))
    return f"{name}[{'+'.join(splits)}]" if splits else name


def hub_files(source: SourceSettings) -> HubFiles:
    repository = Repository.of(source.path).pinned()
    sizes = {name: size for name, size in sorted(repository.files().items()) if not is_hidden(name)}
    files = [name for name in sizes if not is_about(name)]
    config, by_split = _configuration(repository, source.config, files, sizes)
    by_split = {split: found for split, found in by_split.items() if found}
    if not by_split:
        where = f"at {repository.path}" if repository.path else f"in the configuration {config or 'default'}"
        raise UserError(f"{repository.name}: has no data file {where}; its files are {some(sizes, 10)}")
    wanted = _listed(source.split) or list(by_split)
    splits = dict[str, int]()
    for name in wanted:
        name = _named_split(repository, name, by_split)
        split = split_of_value(name)
        if split < 0 and not source.split and any(split_of_value(other) == TRAIN for other in by_split):
            fix = (
                f"list those to read in source.split, among {', '.join(by_split)}; {name} would be trained on"
            )
            raise UserError(f"{repository.name}: its split {name} is not train, validation or test; {fix}")
        splits |= {file: max(split, TRAIN, splits.get(file, TRAIN)) for file in by_split[name]}

    tables = {name: sizes[name] for name in sorted(splits) if stem_and_suffix(name)[1] in DATA_SUFFIXES}
    stems = {posixpath.splitext(name)[0] for name in splits if kind_of_file(name)}
    if all(posixpath.splitext(name)[0] in stems for name in tables):
        tables = {}  # they are the images' own JSON files
    elsewhere = {file for split in by_split.values() for file in split} - splits.keys()
    media = [
        name for name in files if name not in elsewhere and (kind_of_file(name) or name.endswith(".zip"))
    ]
    own = [name for name in media if name in splits]
    repository.fetch(chosen := tables or {name: sizes[name] for name in sorted(splits)})
    opened = Sizes()
    for name, size in chosen.items():
        opened |= listing(repository.snapshot, name)[1] if name.endswith(".zip") else {name: size}
    notes = {
        "commit": repository.revision,
        **({"config": config} if config else {}),
        "splits": ", ".join(wanted),
    }
    waiting = {name: sizes[name] for name in own or media}
    return HubFiles(repository, "glob" if tables else "folder", opened, splits, waiting, notes)


def _listed(names: str | tuple[str, ...] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _named_split(repository: Repository, name: str, by_split: Splits) -> str:
    """`val` is `validation` too."""
    alike = [other for other in by_split if {name, other} <= {"val", "valid", "validation", "dev"}]
    if name not in by_split and len(alike) != 1:
        fix = "for a part of one, set sample_size" if "[" in name else nearest(name, by_split)
        raise UserError(f"source.split: {repository.name} has no split {name}; {fix}")
    return name if name in by_split else alike[0]


def _configuration(
    repository: Repository, wanted: str | None, files: list[str], sizes: Sizes
) -> tuple[str, Splits]:
    """Its name, if there are any, and its files. A path in the repository needs none."""
    cards = _card(repository, sizes)
    by_name = {card.config_name: card for card in cards}
    converted = [match for match in map(_CONVERTED.fullmatch, files) if match]
    names = list(by_name or dict.fromkeys(match[1] for match in converted if len(converted) == len(files)))

    def splits_of(name: str) -> Splits:
        if by_name:
            return _card_splits(by_name[name], files)
        own = [match for match in converted if match[1] == name]
        return {
            split: [one[0] for one in own if one[2] == split]
            for split in dict.fromkeys(one[2] for one in own)
        }

    if wanted and wanted not in names:
        fix = nearest(wanted, names) if names else "its card names none, so take it out"
        raise UserError(f"source.config: {repository.name} has no configuration {wanted}; {fix}")
    if repository.path:
        files = [name for name in files if matches(name.split("/"), repository.path.split("/"))]
        converted = list(filter(None, map(_CONVERTED.fullmatch, files)))
        if not wanted:
            return "", _merged([*map(splits_of, names)], files)
    if not names:
        if f"{repository.name.partition('/')[2]}.py" in sizes:
            copy = repository._replace(revision="refs/convert/parquet").url
            fix = f"name its files, as a path after its name, or the hub's own copy, {copy}"
            raise UserError(f"{repository.name}: has a loading script, which tokloom does not run; {fix}")
        return "", _by_names(files, strict=True)
    usual = [name for name in names if name == "default" or (by_name and by_name[name].default)]
    if not (wanted or usual or len(names) == 1):
        raise UserError(
            f"{repository.name}: has the configurations {some(names, 30)}; set source.config to one"
        )
    name = wanted or [*usual, *names][0]
    return name, splits_of(name)


def _merged(configurations: list[Splits], files: list[str]) -> Splits:
    """These files, each in the split that the card or else its name gives it."""
    known = {file: split for one in configurations for split in one for file in one[split]}
    splits = _by_names([file for file in files if file not in known], strict=False)
    for file in filter(known.__contains__, files):
        splits.setdefault(known[file], []).append(file)
    return splits


def _card(repository: Repository, sizes: Sizes) -> list[_Configuration]:
    if CARD not in sizes:
        return []
    repository.fetch({CARD: sizes[CARD]})
    text = Path(repository.snapshot, CARD).read_text("utf-8-sig", errors="replace")
    front = re.match(r"\s*---\s*\n(.*?)\n---\s*(?:\n|$)", text, re.DOTALL)
    try:
        # All values are names, even one such as 2020 or no.
        card: Any = yaml.load(front[1], yaml.BaseLoader) if front else None
        configs = card.get("configs") if isinstance(card, dict) else None
        is_old = not isinstance(configs, list) or all(isinstance(one, str) for one in configs)
        return [] if is_old else msgspec.convert(configs, list[_Configuration], strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        if repository.path:
            return []
        fix = "name its files, as a path after its name"
        raise UserError(f"{repository.name}: its card cannot be read ({first_line(error)}); {fix}") from None


def _card_splits(card: _Configuration, files: list[str]) -> Splits:
    folder = posixpath.normpath(card.data_dir or ".").strip("/")
    if card.data_files is None:
        return _by_names(files, strict=True, folder="" if folder == "." else f"{folder}/")
    splits: Splits = {}
    for entry in [card.data_files] if isinstance(card.data_files, str) else card.data_files:
        split, paths = ("train", entry) if isinstance(entry, str) else (entry.split, entry.path)
        for path in [paths] if isinstance(paths, str) else paths:
            pattern = posixpath.normpath(f"{folder}/{path}").split("/")
            splits.setdefault(split, []).extend(name for name in files if _is_match(name.split("/"), pattern))
    return splits


def _is_match(parts: list[str], pattern: list[str]) -> bool:
    """Unlike in a source's path, a folder does not stand for all that is in it."""
    return matches(parts, pattern) and (
        fnmatch.fnmatchcase(parts[-1], pattern[-1]) if "**" in pattern else len(parts) == len(pattern)
    )


def _by_names(files: list[str], *, strict: bool, folder: str = "") -> Splits:
    """With `strict`, files that name no split are no data if others name one."""
    readable = (*DATA_SUFFIXES, ".txt", ".zip")
    files = [name for name in files if name.startswith(folder)]
    files = [
        name for name in files if not strict or kind_of_file(name) or stem_and_suffix(name)[1] in readable
    ]
    inner = {name: name.removeprefix(folder) for name in files}
    named = {name: match[1] for name in files if (match := _SHARDED.fullmatch(inner[name]))}
    if not named:
        paths = {
            name: posixpath.dirname(path) if kind_of_file(path) else path for name, path in inner.items()
        }
        found = {name: mentioned_split(path) for name, path in paths.items()}
        named = {name: ("train", "validation", "test")[split] for name, split in found.items() if split >= 0}
    splits: Splits = {}
    for name in named if strict and named else files:
        splits.setdefault(named.get(name, "train"), []).append(name)
    return splits
