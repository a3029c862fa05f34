"""Telling the user how far the work has come, on stderr.

Messages go through the logger `rayloom`. A terminal gets a live bar; anything else gets a log line now and then.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rayloom.base.shell import as_flags

log = logging.getLogger("rayloom")
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_REDRAW_SECONDS, _LOG_SECONDS = 0.2, 10.0
_MARKS = 20  # The time left follows the pace over so many redraws, which soon forgets a pause for compiling.


class Report(Protocol):
    def __call__(self, fraction: float, note: str = "") -> None: ...


@contextmanager
def progress_bar(title: str) -> Iterator[Report]:
    """Yield `report(fraction, note)`, which is cheap enough to call at every step."""
    live = (console.is_terminal or console.is_jupyter) and log.level <= logging.INFO
    columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn()
    status = TextColumn("{task.description}", markup=False)
    with Progress(*columns, status, console=console, auto_refresh=False, transient=True, disable=not live) as bar:
        task = bar.add_task("", total=1)
        shown, marks = time.monotonic(), deque[tuple[float, float]](maxlen=_MARKS)

        def report(fraction: float, note: str = "") -> None:
            nonlocal shown
            now = time.monotonic()
            if not marks or now - marks[-1][0] > _REDRAW_SECONDS:
                marks.append((now, fraction))
            if now - shown < (_REDRAW_SECONDS if live else _LOG_SECONDS):
                return
            shown, (then, before) = now, marks[0]
            if fraction > before:
                left = (now - then) * max(0, 1 - fraction) / (fraction - before)
                note = ", ".join(filter(None, [note, f"{duration(left)} left"]))
            if live:
                bar.update(task, completed=fraction, description=note, refresh=True)
            else:
                log.info("%s %d%%  %s", title, 100 * fraction, note)

        yield report


def counting(report: Report, total: int) -> Callable[[int], None]:
    """Any thread may tell it how many more of `total` items are done."""
    done, lock = 0, threading.Lock()

    def count(more: int) -> None:
        nonlocal done
        with lock:
            done += more
            report(done / total)

    return count


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        console.print("Warning: " * warning + as_flags(record.getMessage()), style="yellow" if warning else None)


_HANDLER = _ConsoleHandler()


def show_messages(*, quiet: bool = False) -> None:
    """Print notices and warnings above any live bar, as the command line does."""
    log.addHandler(_HANDLER)
    log.setLevel(logging.ERROR if quiet else logging.INFO)
