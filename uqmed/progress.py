"""Progress with the time left: a bar on a terminal, and an occasional line in a log."""

import logging
from collections.abc import Iterable, Iterator, Sized
from datetime import timedelta
from time import monotonic
from typing import TypeVar

from rich import progress
from rich.console import Console

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_A_LINE = 30


class Bar:
    def __init__(self, title: str, total: int | None) -> None:
        self.title, self.total = title, total
        self.status = ""
        self._done = 0
        self._started = self._logged = monotonic()
        console = Console(stderr=True)
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left  {task.fields[status]}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=4,
        )
        self._task = self._display.add_task(title, total=total, status="")
        if not self._display.disable:
            self._display.start()

    def advance(self) -> None:
        self._done += 1
        self._display.update(self._task, completed=self._done, status=self.status)
        now = monotonic()
        if self._display.disable and self.total and now - self._logged > _SECONDS_A_LINE:
            self._logged = now
            left = timedelta(seconds=round((now - self._started) * (self.total / self._done - 1)))
            logger.info("%s: %d%%, %s left  %s", self.title, 100 * self._done / self.total, left, self.status)

    def close(self) -> None:
        if not self._display.disable:
            self._display.stop()


def tracked(items: Iterable[T], title: str) -> Iterator[T]:
    bar = Bar(title, len(items) if isinstance(items, Sized) else None)
    try:
        for item in items:
            yield item
            bar.advance()
    finally:
        bar.close()
