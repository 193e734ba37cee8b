"""One side of a diff: a result, and the settings that made it.

That of a Git revision or a DVC experiment is made of links into DVC's cache. Nothing is downloaded.
"""

import hashlib
import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokloom.api import load
from tokloom.core.config import read_mapping, stages_of
from tokloom.core.errors import A_RESULT, UserError, first_line
from tokloom.core.settings import ABOUT, Settings, SourceSettings
from tokloom.core.terminal import log
from tokloom.dataset.examples import Examples
from tokloom.export.job import CorpusMeta
from tokloom.files import storage
from tokloom.store.manifest import MANIFEST
from tokloom.store.publish import readable
from tokloom.store.store import Store

WORKSPACE = "workspace"
Values = dict[str, Any]  # by dotted key


class Side(NamedTuple):
    name: str  # as the user gave it
    commit: str | None
    folder: str
    dataset: Examples
    settings: Values  # those that are known


class Project:
    """The DVC project that a folder is in. Opening one imports DVC, which takes about a second."""

    def __init__(self, folder: Path) -> None:
        from dvc.exceptions import DvcException
        from dvc.repo import Repo

        self.folder = folder
        try:
            self._repo = Repo(str(folder))
        except DvcException as error:
            raise UserError(f"{folder}: {first_line(error)}; give two result folders instead") from error

    def commit(self, name: str) -> str | None:
        """The commit of a branch, a tag, an expression such as HEAD~2, or an experiment's name."""
        from dvc.scm import RevError, resolve_rev

        try:
            return str(resolve_rev(self._repo.scm, name))
        except (RevError, AttributeError):  # the latter in a project without Git
            return None

    def link_result(self, name: str, commit: str, target: Path) -> None:
        """Make `target` look like this project's folder at a commit, with what a diff reads of it."""
        target.mkdir()
        for file in (LOCK, PARAMS):
            shown = subprocess.run(
                ["git", "show", f"{commit}:./{file}"], cwd=self.folder, capture_output=True
            )
            if shown.returncode:
                raise UserError(
                    f"{name}: has no {file}; name a revision that was committed after `dvc repro`"
                )
            (target / file).write_bytes(shown.stdout)
        lock = read_mapping(target / LOCK)
        for stage in STORES:
            if (out := _output(lock, stage)) is None:
                raise UserError(
                    f"{name}: its {LOCK} has no {stage} stage; name a revision with a whole result"
                )
            try:
                for path, md5 in self._files(out):
                    link = target / RESULT / stage / path
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(self._cached(md5))
            except FileNotFoundError:
                raise UserError(
                    f"{name}: its {RESULT}/{stage} is not in DVC's cache; run `dvc pull --all-commits`, or "
                    "`dvc pull` with that revision checked out. For an experiment, run `dvc exp pull`"
                ) from None

    def warn_if_not_checked_out(self) -> None:
        """`git checkout` changes dvc.lock, and leaves the files of the earlier result in place."""
        try:
            out = _output(read_mapping(self.folder / LOCK), "pack")
            wanted = dict(self._files(out or {}))[MANIFEST]
            present = (self.folder / RESULT / "pack" / MANIFEST).read_bytes()
        except (UserError, KeyError, FileNotFoundError):
            return
        if hashlib.md5(present, usedforsecurity=False).hexdigest() != wanted:
            log.warning(
                f"{RESULT}/ is not the result that {LOCK} describes, so the settings shown for it may be "
                "wrong; run `dvc checkout`"
            )

    def _files(self, out: dict[str, Any]) -> Iterator[tuple[str, str]]:
        """The path and the MD5 of each file in a folder that a stage wrote."""
        listed = out.get("files") or json.loads(self._cached(out["md5"]).read_bytes())
        return ((file["relpath"], file["md5"]) for file in listed)

    def _cached(self, md5: str) -> Path:
        path = Path(self._repo.cache.local.oid_to_path(md5))
        path.stat()
        return path


class Opener:
    """Opens the sides of one diff. The links to a revision's files are made in `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._root = next(filter(is_project, (Path.cwd(), *Path.cwd().parents)), None)

    @cached_property
    def _project(self) -> Project | None:
        return Project(self._root) if self._root else None

    def open(self, name: str) -> Side:
        """A result folder comes first, then a project's folder, then a revision or an experiment."""
        if _is_result(folder := readable(name)):
            return _side(name, storage.absolute(folder))
        if is_project(Path(name)):
            return _side(name, storage.absolute(Path(name, RESULT)))
        if name == WORKSPACE:
            if not self._project:
                raise UserError("there is no DVC project here to compare with; give two result folders")
            self._project.warn_if_not_checked_out()
            return _side(name, str(self._project.folder / RESULT))
        if self._project and (commit := self._project.commit(name)):
            if not (target := self._scratch / commit).exists():
                self._project.link_result(name, commit, target)
            return _side(name, str(target / RESULT), commit)
        if storage.exists(name):
            raise UserError(f"{name}: not a result; give {A_RESULT}")
        if self._project:
            raise UserError(f"{name}: no such folder, Git revision or DVC experiment; see `dvc exp list -A`")
        raise UserError(f"{name}: no such folder; to name a Git revision, run this in the DVC project")


def _is_result(name: str) -> bool:
    if Path(name).name == RESULT and is_project(Path(name).absolute().parent):
        return True  # perhaps yet to be pulled, which `load` says
    return any(storage.exists(f"{name}/{path}") for path in (MANIFEST, f"pack/{MANIFEST}"))


def _side(name: str, folder: str, commit: str | None = None) -> Side:
    if not storage.exists(folder):
        raise UserError(f"{name}: there is no result yet; run `dvc pull` or `dvc repro`")
    dataset, path = load(folder, "all"), Path(folder)
    if dataset.is_one_pass:
        settings = _of_corpus(Store(folder, CorpusMeta).meta)
    elif (path / "config.json").is_file():
        settings = _with_defaults(read_mapping(path / "config.json"))
    elif path.name == RESULT and all(os.path.isfile(path.with_name(file)) for file in (LOCK, PARAMS)):
        settings = _of_project(name, path.parent)
    else:
        log.warning(
            f"{name}: has no config.json, and no {LOCK} beside it, so only some settings are compared"
        )
        settings = _of_manifests(dataset)
    return Side(name, commit, folder, dataset, settings)


def _flat(values: Mapping[str, Any]) -> Values:
    """tokloom's keys that can change a result. They are not validated, since the rules may be newer."""
    flat = {}
    for key, value in values.items():
        if key == "source":
            flat[key] = _short_source(value)
        elif isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif value is not None or not any(known.startswith(f"{key}.") for known in ABOUT):
            flat[key] = value
    return {key: value for key, value in flat.items() if key in ABOUT and not key.startswith("runtime")}


def _plain(value: Any) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))


def _with_defaults(values: Mapping[str, Any]) -> Values:
    return _flat(_plain(Settings())) | _flat(values)


def _short_source(source: Any) -> Any:
    """One spelling for each meaning: no list of one, no defaults, and a bare path where that is all."""
    if isinstance(source, list):
        entries = list(map(_short_source, source))
        return entries[0] if len(entries) == 1 else entries
    if not isinstance(source, Mapping):
        return source
    defaults = _plain(SourceSettings())
    given = {key: value for key, value in source.items() if value != defaults.get(key) and key != "fields"}
    if fields := {role: name for role, name in (source.get("fields") or {}).items() if name is not None}:
        given["fields"] = fields
    return given if given.keys() - {"path"} else given.get("path", defaults["path"])


def _of_project(name: str, folder: Path) -> Values:
    """dvc.lock has the values that each stage last ran with, which params.yaml may no longer have."""
    wanted, stages = _with_defaults(read_mapping(folder / PARAMS)), stages_of(read_mapping(folder / LOCK))
    used = dict(wanted)
    for stage in ("export", *reversed(STORES)):
        used |= _flat(stages.get(stage, {}).get("params", {}).get(PARAMS, {}))
    if stale := [key for key in used if used[key] != wanted[key]]:
        log.warning(f"{name}: {PARAMS} changed {', '.join(stale)} after the result was made; run `dvc repro`")
    return used


def _of_manifests(dataset: Examples) -> Values:
    tokenised, packed = dataset.stores.tokens.meta, dataset.pack.meta
    values = {
        "objective": tokenised.objective,
        "seed": packed.seed,
        "batch_size": packed.batch_size,
        "text_max_len": tokenised.text_max_len,
        "tokenise.train_on": tokenised.train_on,
        **_flat({"pack": _plain(packed.settings)}),
    }
    del values["pack.strategy"], values["pack.max_len"]  # which are stored as `auto` was resolved
    return values


def _of_corpus(meta: CorpusMeta) -> Values:
    values = {
        "seed": meta.seed,
        "sample.val_share": meta.val_share,
        "sample.test_share": meta.test_share,
        "tokenise.tokenizer": meta.name,
        "pack.append_eos": meta.appended_eos is not None or meta.tokenizer.adds_own_eos,
        "export.formats": [meta.format],
    }
    where_set = {
        "sample.own_splits": meta.own_splits,
        "pack.max_len": meta.max_seq_length,
        "export.compression": meta.compression,
    }
    return values | {key: value for key, value in where_set.items() if value is not None}


RESULT, LOCK, PARAMS = "intermediate", "dvc.lock", "params.yaml"
STORES = ("sample", "tokenise", "encode", "vbpe", "pack")  # the stages whose outputs a diff reads


def is_project(folder: Path) -> bool:
    return (folder / "dvc.yaml").is_file() and (folder / PARAMS).is_file()


def _output(lock: dict[str, Any], stage: str) -> dict[str, Any] | None:
    outs = stages_of(lock).get(stage, {}).get("outs", ())
    return next((out for out in outs if out["path"] == f"{RESULT}/{stage}"), None)
