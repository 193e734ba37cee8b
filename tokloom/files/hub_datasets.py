"""A data set on the Hugging Face hub: its commit, its list of files, and those files in the hub's cache."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from tokloom.core.errors import UserError, first_line, plural
from tokloom.core.terminal import log
from tokloom.files import storage
from tokloom.files.hub import is_offline

SCHEME = "hf://datasets/"
ROOT_PREFIX = "hf:"
DOWNLOADS = 8  # at a time
_NAME = r"\w[\w.-]*/\w[\w.-]*"
_REVISION = r"refs/(?:convert|pr)/\w+|[^/@]+"
_URL = re.compile(rf"{SCHEME}({_NAME})(?:@({_REVISION}))?(?:/(.*))?")
_ROOT = re.compile(rf"{ROOT_PREFIX}({_NAME})@([0-9a-f]{{40}})/")
_FILE = re.compile(r"(?i)\.(?:jsonl?|csv|tsv|txt|parquet|arrow|xlsx|zip|tar|gz|zst)$")


def is_hub(path: object) -> bool:
    return str(path).startswith(SCHEME)


def as_hub(name: str) -> str:
    """OWNER/NAME as a URL, unless it is meant as a path, even a mistyped one. Anything else as it is."""
    match = re.fullmatch(rf"({_NAME})(?:@(?:{_REVISION}))?", name)
    is_path = (
        not match or os.path.lexists(name.partition("/")[0]) or name.startswith("data/") or _FILE.search(name)
    )
    return name if is_path else SCHEME + name


class Repository(NamedTuple):
    name: str
    revision: str
    path: str = ""  # a file, a folder or a glob in it

    @classmethod
    def of(cls, url: str) -> "Repository":
        if not (match := _URL.fullmatch(url.rstrip("/"))) or ".." in url.split("/") or "--" in match[1]:
            raise UserError(
                f"{url}: cannot read this; write {SCHEME}OWNER/NAME, perhaps with @REVISION and /PATH"
            )
        return cls(match[1], unquote(match[2] or "main"), match[3] or "")

    @property
    def url(self) -> str:
        return f"{SCHEME}{self.name}@{self.revision}/{self.path}".rstrip("/")

    @property
    def root(self) -> str:
        """What stands before the path of each of its images."""
        return f"{ROOT_PREFIX}{self.name}@{self.revision}/"

    @property
    def snapshot(self) -> str:
        from huggingface_hub import constants

        return f"{constants.HF_HUB_CACHE}/datasets--{self.name.replace('/', '--')}/snapshots/{self.revision}"

    def pinned(self) -> "Repository":
        """With the commit that its revision has now or, if the hub cannot be reached, had at the last run."""
        if re.fullmatch("[0-9a-f]{40}", self.revision):
            return self
        from huggingface_hub import HfApi

        last = self._remembered(f"{quote(self.revision, '')}.commit")
        try:
            with self._explained():
                commit = str(HfApi().dataset_info(self.name, revision=self.revision, timeout=20).sha)
        except _Unreachable:
            if not last.is_file():
                raise
            commit = last.read_text()
            log.info(f"{self.name}: the hub was not reached, so this is the commit of the last run, {commit}")
        storage.write_bytes(last, commit.encode())
        return self._replace(revision=commit)

    def files(self) -> dict[str, int]:
        """Each file's size. A commit's list is asked for once."""
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        listed = self._remembered(f"{self.revision}.json")
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(listed.read_bytes(), type=dict[str, int])
        with self._explained():
            tree = HfApi().list_repo_tree(
                self.name, recursive=True, revision=self.revision, repo_type="dataset"
            )
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        storage.write_bytes(listed, msgspec.json.encode(sizes))
        return sizes

    def fetch(self, sizes: dict[str, int]) -> None:
        """Into the snapshot's folder, unless they are there."""
        from huggingface_hub import hf_hub_download

        missing = [name for name in sizes if not os.path.exists(f"{self.snapshot}/{name}")]
        total, done, shown = sum(sizes[name] for name in missing), 0, 0

        def download(name: str) -> str:
            hf_hub_download(self.name, name, repo_type="dataset", revision=self.revision)
            return name

        if not missing:
            return
        if missing != ["README.md"]:
            log.info(f"{self.name}: fetching {plural(len(missing), 'file')}, {total / 1e6:,.1f} MB")
        pool = ThreadPoolExecutor(DOWNLOADS)
        try:
            with self._explained():
                for name in pool.map(download, missing):
                    done += sizes[name]
                    if len(missing) > DOWNLOADS and done * 10 // max(total, 1) > shown:
                        shown = done * 10 // total
                        log.info(f"{self.name}: fetched {shown * 10}%")
        finally:
            pool.shutdown(cancel_futures=True)

    def _remembered(self, name: str) -> Path:
        """Beside the snapshots, so that it goes where they are copied, and when they are deleted."""
        return Path(self.snapshot.rpartition("/snapshots/")[0], ".tokloom", name)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        login = "log in with `hf auth login`, or set HF_TOKEN"
        if is_offline():
            fix = "unset it, or run this once with the network"
            raise _Unreachable(
                f"{self.name}: not in the cache, and HF_HUB_OFFLINE keeps tokloom offline; {fix}"
            )
        try:
            yield
        except errors.GatedRepoError:
            raise UserError(
                f"{self.name}: this data set is gated; accept its terms on its page, and {login}"
            ) from None
        except errors.RepositoryNotFoundError:
            problem = "no such file or folder here, and no such data set on the hub"
            raise UserError(f"{self.name}: {problem}; check the name or, if it is private, {login}") from None
        except errors.RevisionNotFoundError:
            raise UserError(
                f"{self.name}: has no revision {self.revision}; name a branch, a tag or a commit"
            ) from None
        except Exception as error:  # the hub's client and its HTTP library each have kinds of their own
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            if isinstance(error, OSError) and error.errno and error.filename:
                raise
            if getattr(getattr(cause or error, "response", None), "status_code", 0) in (401, 403):
                raise UserError(f"{self.name}: the hub refuses the token; {login}") from error
            problem = f"the hub cannot be reached ({first_line(cause or error)}), and the cache lacks it"
            raise _Unreachable(
                f"{self.name}: {problem}; if you are offline, run it again with the network"
            ) from error


class _Unreachable(UserError):
    pass


def on_this_machine(data: str, path: str) -> tuple[str, str]:
    """The folder that an image's path starts from, and the path in that."""
    if path.startswith(ROOT_PREFIX) and (match := _ROOT.match(path)):
        return Repository(match[1], match[2]).snapshot, path[match.end() :]
    return data, path
