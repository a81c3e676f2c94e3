"""Progress on stderr, for work that takes long enough to notice."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_QUIET_SECONDS = 2.0  # Where stderr is no terminal, shorter work passes without a word.


@contextlib.contextmanager
def _line_if_slow(description: str) -> Iterator[None]:
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(f"{description} ...", file=sys.stderr, flush=True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def activity(description: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        with _line_if_slow(description):
            yield
        return
    from rich.console import Console

    with Console(stderr=True).status(description):
        yield


@contextlib.contextmanager
def reading(name: str, total_bytes: int, verb: str = "Loading") -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes read."""
    if not sys.stderr.isatty():
        with _line_if_slow(f"{verb} {name}"):
            yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn

    columns = TextColumn(verb + " {task.description}", markup=False), BarColumn(), DownloadColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(name, total=total_bytes)
        yield lambda count: progress.advance(task, count)


@contextlib.contextmanager
def stage(name: str) -> Iterator[Callable[[float, str], None]]:
    """For work of minutes or hours. Gives a function to call with the share that is done, and a status."""
    if not sys.stderr.isatty():
        shown = -1

        def print_tenths(done: float, status: str) -> None:
            nonlocal shown
            if int(10 * done) > shown:
                shown = int(10 * done)
                print(f"{name}: {min(done, 1):.0%}, {status}", file=sys.stderr, flush=True)

        yield print_tenths
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn(name), BarColumn(20), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
        task = progress.add_task("", total=1)
        yield lambda done, status: progress.update(task, completed=done, description=status)
