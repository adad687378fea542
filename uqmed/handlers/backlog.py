"""Writing one case's files while the next is computed."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ignite.engine import Engine, Events

from uqmed.files import stops_the_run
from uqmed.model.assessment import Row

Job = Callable[[], object]


class Backlog:
    """Runs jobs in one background thread, in their order. Attach it before the handlers that give it jobs.

    A job that fails is passed to ``fail``, and cancels that case's later jobs. A ``WriteError`` stops the run.
    """

    def __init__(self, fail: Callable[[Row, str], None]) -> None:
        self._fail = fail
        self._thread: ThreadPoolExecutor | None = None
        self._last: tuple[Row, Future] | None = None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.wait())

    def add(self, row: Row, job: Job) -> None:
        """The files of at most one case wait in memory."""
        if self._last and self._last[0] is not row:
            self.wait()
        earlier = self._last[1] if self._last else None

        def run() -> None:
            if earlier is not None:
                earlier.result()  # raises its error
            job()

        self._thread = self._thread or ThreadPoolExecutor(1, "uqmed-writer")
        self._last = row, self._thread.submit(run)

    def wait(self) -> None:
        if self._last is None:
            return
        (row, done), self._last = self._last, None
        try:
            done.result()
        except Exception as error:
            if stops_the_run(error):
                raise
            cause = str(error).partition("\n")[0] or type(error).__name__
            self._fail(row, f"The maps could not be written: {cause}")

    def close(self) -> None:
        """Let the jobs end that are under way, so that a run which stops early leaves their case whole."""
        if self._thread is not None:
            self._thread.shutdown()
        self._thread = self._last = None


def deferred(engine: Engine | None, row: Row, job: Job) -> None:
    """Run a job for a case in the engine's backlog, or at once where there is none."""
    if (backlog := getattr(engine, "backlog", None)) is None:
        job()
    else:
        backlog.add(row, job)
