"""A run: the settings, the folders and the runner that every stage is given."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokloom.core.config import build_settings, read_config, read_text
from tokloom.core.errors import UserError
from tokloom.core.settings import Settings
from tokloom.core.terminal import program
from tokloom.files import storage
from tokloom.runner.fingerprints import PIN, installed_pin
from tokloom.runner.runner import Runner
from tokloom.runner.workers import copy_files
from tokloom.store.store import Store, StoreWriter

if TYPE_CHECKING:
    from tokloom.sources.source import Source


@dataclass(frozen=True)
class Run:
    settings: Settings
    data: Path  # absolute
    out: Path  # absolute; `intermediate/`, or a folder with its layout
    runner: Runner
    sources: "list[Source] | None" = None  # if they are open already

    @classmethod
    @contextmanager
    def open(cls, settings: Settings, out: Path, data: Path | None = None) -> Iterator["Run"]:
        """`data` stands in for the settings' data folder."""
        with Runner(settings.runtime) as runner:
            data = Path(storage.absolute(data or settings.data))
            yield cls(settings, data, Path(os.path.abspath(out)), runner)

    @classmethod
    @contextmanager
    def from_params(cls, params: str) -> Iterator["Run"]:
        """The run of a stage script: it writes to `intermediate/`, and a failure ends the process."""
        out = Path("intermediate")
        with program():
            _check_pin(Path(params).with_name(PIN))
            settings = build_settings(layers=[read_config(Path(params))])
            with storage.sole_writer(out), cls.open(settings, out) as run:
                yield run

    def store(self, name: str) -> Store[Any]:
        """An earlier stage's store."""
        return Store(self.out / name)

    def writer(self, name: str) -> AbstractContextManager[StoreWriter]:
        return StoreWriter.replace(self.out / name, name, partial(copy_files, self.runner))


def _check_pin(pin: Path) -> None:
    if not pin.exists():
        return
    pinned = read_text(pin).strip()
    if pinned != installed_pin():
        raise UserError(
            f"{pin}: this project is pinned to tokloom {pinned}, but {installed_pin()} is installed; "
            "install the tokloom that made it, or move the pin with `tokloom init --upgrade`"
        )
