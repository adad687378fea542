"""A progress bar for an engine."""

from ignite.engine import Engine, Events

from uqmed.progress import Bar


class Progress:
    """Shows the share done and the time left of all epochs, with the last metrics of a ``validator``."""

    def __init__(self, title: str, validator: Engine | None = None) -> None:
        self.title = title
        self.validator = validator
        self._bar: Bar | None = None

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._open)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._advance)
        engine.add_event_handler(Events.COMPLETED, self._close)
        engine.add_event_handler(Events.EXCEPTION_RAISED, self._close)

    def _open(self, engine: Engine) -> None:
        state = engine.state
        if self._bar is None:
            epochs = (state.max_epochs or 1) - state.epoch + 1
            self._bar = Bar(self.title, state.epoch_length and state.epoch_length * epochs)
        if self.validator is not None:
            self._bar.status = " ".join(
                f"val {name} {value:.4g}" for name, value in self.validator.state.metrics.items()
            )

    def _advance(self) -> None:
        if self._bar is not None:
            self._bar.advance()

    def _close(self, engine: Engine, error: BaseException | None = None) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        if error is not None:
            raise error  # ignite takes an exception that has a handler as handled
