"""What the page knows of a result, and its addresses. Each view is its address alone."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urlencode

import numpy as np

from tokloom.api import load
from tokloom.core.errors import UserError, nearest
from tokloom.dataset.examples import Examples
from tokloom.dataset.rows import Rows
from tokloom.inspection.diff.changes import Changes, find_changes
from tokloom.inspection.diff.sides import Opener
from tokloom.inspection.diff.summary import Summary, summarise
from tokloom.inspection.find import Searcher
from tokloom.inspection.records import Records
from tokloom.inspection.source_records import SourceTexts
from tokloom.inspection.trace import open_history
from tokloom.report.gallery import Gallery, Room
from tokloom.store.record import Origin

PAGE = 50  # records
ROOM = Room(words=4000, pictures=32, sides=16, pixels=2048, shown=400)


class Options(NamedTuple):
    state: Path | None = None
    diff: str | None = None
    data: str | None = None
    trust: bool = False


class Comparison(NamedTuple):
    earlier: Gallery
    changes: Changes
    summary: Summary


class Site:
    def __init__(self, folder: str, options: Options, stack: ExitStack) -> None:
        self.name, self.dataset = folder, load(folder, "all", options.data)
        for store in self.dataset.stores.records, self.dataset.stores.tokens:
            store.expect_single_reads()
        self.records, self.searcher = Records(self.dataset), Searcher(self.dataset)
        self.texts = SourceTexts(self.records, options.data, options.trust)
        self.gallery = Gallery(self.dataset, ROOM)
        self.history = open_history(self.dataset, options.state) if options.state else None
        self.comparison = None
        self.search: tuple[object, Any] = None, None  # the latest, with what it found
        if options.diff:
            opener = Opener(Path(stack.enter_context(TemporaryDirectory())))
            a, b = opener.open(options.diff), opener.open(folder)
            changes = find_changes(a, b)
            self.comparison = Comparison(Gallery(a.dataset, ROOM), changes, summarise(a, b, changes, 0))

    def rows(self, split: str) -> Rows:
        return Rows(Examples(self.dataset.stores, self.dataset.pack, split))

    def rows_with(self, record: int) -> list[int]:
        """In its own split."""
        pieces = self.dataset.pack.ragged(int(self.dataset.splits[record]), "pieces")
        own = np.flatnonzero(pieces.values[:, 0] == record)
        return sorted(set((pieces.offsets.searchsorted(own, "right") - 1).tolist()))

    def unmap(self) -> None:
        self.dataset.unmap()


class Query:
    """The parameters of one request."""

    def __init__(self, path: str, given: Mapping[str, str]) -> None:
        self.path, self._token = path, given["token"]
        self.given = {key: value for key, value in given.items() if value and key != "token"}

    def text(self, key: str) -> str:
        return self.given.get(key, "")

    def choice(self, key: str, choices: Any, default: str = "") -> str:
        if (value := self.given.get(key, default)) and value not in choices:
            raise UserError(f"{key}: there is no {value!r}; {nearest(value, choices)}")
        return value

    def number(self, key: str, default: int = 0, below: int = 2**62) -> int:
        value = self.given.get(key, str(default))
        if not (value.isascii() and value.isdecimal() and len(value) < 20 and int(value) < below):
            raise UserError(
                f"{key}: give a whole number from 0{f' to {below - 1:,}' if below < 2**62 else ''}"
            )
        return int(value)

    def url(self, path: str, **parameters: object) -> str:
        given = {key: value for key, value in parameters.items() if value not in (None, "")}
        return f"{path}?{urlencode(given | {'token': self._token})}"

    def changed(self, **parameters: object) -> str:
        """This view's address with other parameters, and from its first page on."""
        return self.url(self.path, **self.given | {"page": None} | parameters)

    def record(self, origin: Origin, **parameters: object) -> str:
        return self.url("/record", source=origin.source, file=origin.file, index=origin.index, **parameters)


class Paging(NamedTuple):
    number: int  # from 1
    last: int

    @classmethod
    def of(cls, query: Query, items: int) -> "Paging":
        count = max(-(-items // PAGE), 1)
        return cls(min(max(query.number("page", 1), 1), count), count)

    @property
    def span(self) -> slice:
        return slice((self.number - 1) * PAGE, self.number * PAGE)
