"""Progress on long work: a bar on a terminal, and otherwise a line in the log."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from streamtok.errors import printable

_log = logging.getLogger("streamtok")
_terminal = threading.Lock()


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the work by an amount. It is safe from any thread."""
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    description = printable(description)
    _log.info("%s.", description)
    console = Console(stderr=True)
    # One bar at a time: a second would draw over the first.
    if not console.is_terminal or not _terminal.acquire(blocking=False):
        yield lambda amount: None
        return
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    try:
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
        ) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)
    finally:
        _terminal.release()
