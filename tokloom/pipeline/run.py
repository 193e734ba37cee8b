"""A run: the settings, the folders and the runner that every stage is given."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from tokloom.core.config import read_config, read_mapping, read_text, stages_of
from tokloom.core.errors import UserError
from tokloom.core.settings import Settings
from tokloom.core.terminal import program
from tokloom.files import storage
from tokloom.files.hub_datasets import is_hub
from tokloom.files.storage import Location
from tokloom.pipeline.settings import build_settings
from tokloom.runner.cache import Result
from tokloom.runner.fingerprints import PIN, installed_pin
from tokloom.runner.progress import STATUS, Progress, sole_run
from tokloom.runner.runner import Runner
from tokloom.runner.user_code import STEPS
from tokloom.store.store import Store
from tokloom.store.writer import StoreWriter

if TYPE_CHECKING:
    from tokloom.sources.source import Source


@dataclass(frozen=True)
class Run:
    settings: Settings
    data: str  # absolute, or a URL
    out: str  # absolute or a URL; `intermediate/`, or a folder with its layout
    runner: Runner
    sources: "list[Source] | None" = None  # if they are open already
    encoded: dict[str, Result] = field(default_factory=dict)  # by key: the shards that `sample` has encoded

    @classmethod
    @contextmanager
    def open(cls, settings: Settings, out: Location, data: Location | None = None) -> Iterator["Run"]:
        """`data` stands in for the settings' data folder."""
        with Runner(settings.runtime) as runner:
            yield cls(settings, storage.absolute(data or settings.data), storage.absolute(out), runner)

    @classmethod
    @contextmanager
    def from_params(cls, params: str) -> Iterator["Run"]:
        """The run of a stage script: it writes to `intermediate/`, and a failure ends the process."""
        out = Path("intermediate")
        with program():
            _check_pin(Path(params).with_name(PIN))
            values = read_config(Path(params))
            if is_hub(values.get("data")):
                raise UserError(
                    f"{params}: data is the folder that DVC tracks; give {values['data']} as the source"
                )
            settings = build_settings(layers=[values])
            with cls.open(settings, out) as run, run.writing():
                yield run

    def store(self, name: str) -> Store[Any]:
        """An earlier stage's store."""
        return Store(f"{self.out}/{name}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the result's folder, and keep the status that `tokloom monitor` reads in it."""
        self.runner.folders.append(self.out)
        with sole_run(self.out):
            status = f"{self.out}/{STATUS}"
            earlier = storage.read_bytes(status) if storage.size(status) else None
            try:
                with Progress([self.out]) as self.runner.progress:
                    yield
            except UserError:  # a run that is refused leaves the folder as it was
                storage.remove(status)
                if earlier:
                    storage.write_bytes(status, earlier)
                storage.remove_if_empty(os.path.dirname(status))
                raise

    @contextmanager
    def writer(self, name: str, size: int = 0) -> Iterator[StoreWriter]:
        """`size` is that of the stage's input, in the unit of its progress."""
        store = StoreWriter.replace(f"{self.out}/{name}", name, self.runner.map)
        with self.runner.progress.stage(name, size), store as writer:
            yield writer


def _check_pin(pin: Path) -> None:
    if not pin.exists():
        return
    pinned = read_text(pin).strip()
    if pinned != installed_pin():
        raise UserError(
            f"{pin}: this project is pinned to tokloom {pinned}, but {installed_pin()} is installed; "
            "install the tokloom that made it, or move the pin with `tokloom init --upgrade`"
        )


PIPELINE = Path("dvc.yaml")


def linked_folders(project: Path, folder: str) -> Iterator[str]:
    """The links at any depth that lead out of a folder, as dvc.yaml would name them."""
    root = project / os.path.expanduser(folder)
    covered = [root.resolve()]
    for above, inner, _ in os.walk(root, followlinks=True):
        for name in sorted(inner):
            path = Path(above, name)
            if name.startswith(".") or (
                path.is_symlink() and any(map(path.resolve().is_relative_to, covered))
            ):
                inner.remove(name)
            elif path.is_symlink():
                covered.append(path.resolve())
                yield f"{folder}/{path.relative_to(root)}"


def refuse_untracked_links(stage: str, folder: str) -> None:
    """Under DVC, in the project's folder."""
    if "DVC_ROOT" not in os.environ or not PIPELINE.is_file():
        return
    deps = stages_of(read_mapping(PIPELINE)).get(stage, {}).get("deps") or ()
    listed = {os.path.abspath(str(dep).replace("${data}", folder)) for dep in deps}
    for link in linked_folders(Path(), folder):
        if os.path.abspath(link) not in listed:
            raise UserError(
                f"{link} is a linked folder, and DVC would not see a change behind it; add it to the deps of "
                f"the stage {stage} in {PIPELINE}, as `tokloom init --upgrade` does"
            )


USED = "stages/used"
_LINK = ".delete-if-broken"  # DVC stops at a broken link, and says no more than its name


def link_used_files(run: Run, others: list[Path]) -> None:
    """Under DVC, `sample` depends on links to the files that the user's code read, and to `others`.

    DVC hashes a stage's dependencies after it has run, and so sees the next change to any of them.
    """
    if "DVC_ROOT" not in os.environ or not (folder := Path(USED)).is_dir():
        return
    tracked = [Path(run.data), Path(STEPS).absolute(), Path(run.runner.cache.folder)]
    files = [
        file for file in (*run.runner.users_files(), *others) if not any(map(file.is_relative_to, tracked))
    ]
    # A link inside the project is relative, so that it holds in a copy too.
    targets = {
        os.path.relpath(file, USED) if file.is_relative_to(Path.cwd()) else str(file) for file in files
    }
    links = {
        f"{Path(target).name[:40]}.{xxh3_64_hexdigest(os.fsencode(target))}{_LINK}": target
        for target in targets
    }
    for old in folder.glob(f"*{_LINK}"):
        old.unlink()
    for name, target in links.items():
        (folder / name).symlink_to(target)


def remove_broken_links() -> None:
    """Those to the files that the user's code has read, and that are gone."""
    for link in Path(USED).glob(f"*{_LINK}"):
        if not link.exists():
            link.unlink()
