"""Waiting for a server no longer than so many seconds."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

T = TypeVar("T")

THREAD_NAME = "uqmed-tracking"

# The tracker warns once; urllib3 would add a warning for each retry.
logging.getLogger("urllib3.connectionpool").addFilter(lambda record: record.threadName != THREAD_NAME)


def within(seconds: float, request: Callable[[], T]) -> T:
    """Return the result of ``request()``, or raise ``TimeoutError``.

    Socket timeouts are not enough: they cover neither name look-up, nor a trickling answer, nor database drivers.
    """
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            # Raising it again in the caller's thread may replace its context.
            error.__cause__ = error.__cause__ or error.__context__
            future.set_exception(error)

    # Unlike an executor's thread, a daemon that hangs lets the process end.
    Thread(target=work, name=THREAD_NAME, daemon=True).start()
    return future.result(timeout=seconds)
