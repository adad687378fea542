"""A progress bar for an engine."""

from collections.abc import Generator

from ignite.engine import Engine, Events

from uqmed.progress import tracked


class Progress:
    """Shows the share done and the time left of all epochs, with the last metrics of a ``validator``.

    Example:
        >>> Progress("Training", validator).attach(trainer)
    """

    def __init__(self, title: str, validator: Engine | None = None) -> None:
        self.title, self.validator = title, validator
        self._steps: Generator[int, None, None] | None = None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._open)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._steps and next(self._steps, None))
        engine.add_event_handler(Events.COMPLETED | Events.EXCEPTION_RAISED, self._close)

    def _open(self, engine: Engine) -> None:
        if self._steps is None and (state := engine.state).epoch_length:
            steps = state.epoch_length * ((state.max_epochs or 1) - state.epoch + 1)
            self._steps = tracked(range(steps), self.title, self._status)
            next(self._steps, None)

    def _status(self) -> str:
        metrics = self.validator.state.metrics if self.validator else {}
        return " ".join(f"val {name} {value:.4g}" for name, value in metrics.items())

    def _close(self, engine: Engine, error: BaseException | None = None) -> None:
        if self._steps is not None:
            self._steps.close()
            self._steps = None
        if error is not None:
            raise error  # ignite takes an exception that has a handler as handled
