"""A corpus run's status as text: a live bar on a terminal, else plain lines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from tokloom.core.terminal import log
from tokloom.core.wording import plural
from tokloom.shortcuts.status import Status

REDRAW_SECONDS = 0.1


def totals(status: Status) -> str:
    return (
        f"{plural(status.tokens, 'token')} in {plural(status.documents, 'document')}, "
        f"{status.seconds:,.1f} s, {status.tokens / status.seconds:,.0f} tokens/s"
    )


def line(status: Status) -> str:
    return f"{status.share:4.0%}  {plural(status.documents, 'document')}  {_rates(status)}"


def _rates(status: Status) -> str:
    left = "?" if status.seconds_left is None else timedelta(seconds=round(status.seconds_left))
    return (
        f"{status.documents / status.seconds:,.0f} documents/s  "
        f"{status.tokens / status.seconds:,.0f} tokens/s  "
        f"{status.memory / 1e6:,.0f} MB  {left} left"
    )


@contextmanager
def progress(live: bool, interval: int) -> Iterator[Callable[[Status], None]]:
    """A function to call after each shard. Plain lines come whenever `interval` more documents are done."""
    last = 0.0

    def plain(status: Status) -> None:
        nonlocal last
        if status.documents // interval != last:
            last = status.documents // interval
            log.info(line(status))

    if not live:
        yield plain
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    text = TextColumn("{task.percentage:3.0f}%  {task.description}", markup=False)
    columns, console = (BarColumn(bar_width=None), text), Console(stderr=True)
    # Without a thread of its own for redrawing, which would make it unsafe to fork the workers.
    with Progress(*columns, console=console, auto_refresh=False, transient=True, expand=True) as bar:
        task = bar.add_task("starting", total=1.0)

        def redraw(status: Status) -> None:
            nonlocal last
            if status.updated - last > REDRAW_SECONDS:
                last = status.updated
                bar.update(task, completed=status.share, description=_rates(status), refresh=True)

        yield redraw
