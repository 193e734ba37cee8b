"""The result of a Git revision or a DVC experiment, as links into DVC's cache. Nothing is downloaded."""

import hashlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokloom.core.config import read_mapping
from tokloom.core.dvc_file import stages_of
from tokloom.core.errors import UserError
from tokloom.core.terminal import log
from tokloom.core.wording import first_line
from tokloom.store.manifest import MANIFEST

RESULT, LOCK, PARAMS = "intermediate", "dvc.lock", "params.yaml"
STORES = ("sample", "tokenise", "encode", "vbpe", "pack")  # the stages whose outputs a diff reads


def is_project(folder: Path) -> bool:
    return (folder / "dvc.yaml").is_file() and (folder / PARAMS).is_file()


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


def _output(lock: dict[str, Any], stage: str) -> dict[str, Any] | None:
    outs = stages_of(lock).get(stage, {}).get("outs", ())
    return next((out for out in outs if out["path"] == f"{RESULT}/{stage}"), None)
