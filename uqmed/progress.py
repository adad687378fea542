"""Progress with the time left: a bar on a terminal, and an occasional line in a log."""

import logging
from collections.abc import Callable, Generator, Iterator
from datetime import timedelta
from time import monotonic
from typing import Protocol, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

logger = logging.getLogger(__name__)

T_co = TypeVar("T_co", covariant=True)
_SECONDS_A_LINE = 30


class Counted(Protocol[T_co]):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T_co]: ...


def tracked(items: Counted[T_co], title: str, status: Callable[[], str] = str) -> Generator[T_co, None, None]:
    if (console := Console(stderr=True)).is_terminal:
        before, after = (TextColumn(text, markup=False) for text in ("{task.description}", "left  {task.fields[text]}"))
        columns = before, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), after
        with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(title, total=len(items), text="")
            for item in items:
                yield item
                bar.update(task, advance=1, text=status())
        return
    started = logged = monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if (now := monotonic()) - logged > _SECONDS_A_LINE:
            logged, left = now, timedelta(seconds=round((now - started) * (len(items) / done - 1)))
            logger.info("%s: %d%%, %s left  %s", title, 100 * done / len(items), left, status())
