"""The record of one job in MLflow."""

import logging
import math
import platform
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Self

from uqmed.errors import InputError
from uqmed.tracking.environment import configure_mlflow
from uqmed.tracking.names import flatten, legal_name
from uqmed.tracking.privacy import looks_like_path, may_hold_path, setting_as_text
from uqmed.tracking.run import Run
from uqmed.tracking.stores import choose_store, default_store

logger = logging.getLogger("uqmed")

MAX_SETTING_LENGTH, MAX_EXPERIMENT_LENGTH = 6000, 500
PACKAGES = {"uqmed": "uqmed", "torch": "torch", "monai": "monai", "ignite": "pytorch-ignite", "mlflow": "mlflow"}


class Tracker:
    """Record one job as one new MLflow run, which ends FINISHED or FAILED with the ``with`` block.

    A store that fails never stops the job. When a server fails, the whole run so far is written again to
    ``output_dir/mlflow.db`` and goes on there. When a local store fails, tracking stops. Either gives one warning.

    Args:
        output_dir: The job's folder.
        tracking_uri: The store. The default is ``MLFLOW_TRACKING_URI``, or else ``output_dir/mlflow.db``.
        experiment: The MLflow experiment, which is created if need be.
        run_name: The name shown for the run.
        share_private: Whether a remote store also gets paths and private files.

    Example:
        >>> with Tracker(Path("run"), run_name="evaluate") as tracker:
        ...     tracker.log_metrics({"test/psnr": 28.1})
    """

    def __init__(
        self,
        output_dir: Path,
        *,
        tracking_uri: str | None = None,
        experiment: str = "uqmed",
        run_name: str,
        share_private: bool = False,
    ) -> None:
        if not 0 < len(experiment or "") <= MAX_EXPERIMENT_LENGTH:  # MLflow's refusal would pass for a failed store
            raise InputError(f"--experiment needs a name of 1 to {MAX_EXPERIMENT_LENGTH} characters.")
        configure_mlflow()
        self._output_dir = Path(output_dir).resolve()
        self._store = choose_store(self._output_dir, tracking_uri)
        self._experiment = experiment
        self._run_name = run_name
        self._share_private = share_private
        self._is_open = False
        self._run: Run | None = None
        self._history: list[Callable[[Run], None]] = []
        self._settings: dict[str, str] = {}
        self._parent: Tracker | None = None

    def nested(self, run_name: str) -> "Tracker":
        """A tracker for a run below this one, which has to be open."""
        child = copy(self)
        child._run_name, child._parent, child._run, child._is_open = run_name, self, None, False
        return child

    @property
    def is_remote(self) -> bool:
        """Whether the run goes to anything but a SQLite file. It turns false when the server fails."""
        return self._store.is_remote

    @property
    def ui_command(self) -> str:
        """The shell command that opens MLflow's UI on this run's store, or the server's address."""
        return self._store.ui_command

    def __enter__(self) -> Self:
        self._history, self._settings = [], {}
        self._start()
        self._is_open = True
        versions = {name: version(package) for name, package in PACKAGES.items()}
        self.log_settings({"version": {"python": platform.python_version(), **versions}})
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        succeeded = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        self._record(lambda run: run.end("FINISHED" if succeeded else "FAILED"))
        self._is_open, self._run = False, None

    def log_settings(self, settings: Mapping[str, object]) -> None:
        """Log settings, nested ones as ``outer/inner``. A new value for a name is logged as ``name.2``, and so on."""
        everything, public = {}, {}
        for group, content in settings.items():
            # The keys of a nested mapping may be paths too, and they become part of the names.
            names_a_path = isinstance(content, Mapping) and any(map(looks_like_path, content))
            for name, value in flatten({group: content}).items():
                text = setting_as_text(name, value)[:MAX_SETTING_LENGTH]
                free_name = self._claim_name(name, text)
                everything[free_name] = text
                if not (names_a_path or may_hold_path(name, value)):
                    public[free_name] = text
        self._record(lambda run: run.log_settings(everything if self._gets_private(run) else public))

    def log_metrics(self, metrics: Mapping[str, float | None], step: int | None = None) -> None:
        """Log metrics in one request, but for ``None``, NaN and infinity, which MLflow makes 1.8e308."""
        numbers = {legal_name(name): float(value) for name, value in metrics.items() if value is not None}
        numbers = {name: value for name, value in numbers.items() if math.isfinite(value)}
        now = time.time()
        self._record(lambda run: run.log_metrics(numbers, step=int(step or 0), seconds_since_1970=now))

    def log_file(self, path: Path, *, private: bool) -> None:
        """Copy a file into the run. It is ``private`` if it shows an image, a case id or a path."""
        path = Path(path).absolute()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path} to log.")

        def log(run: Run) -> None:
            # The file may be gone by the time that the history is written again.
            if path.is_file() and (not private or self._gets_private(run)):
                run.log_file(path)

        self._record(log)

    def _gets_private(self, run: Run) -> bool:
        return self._share_private or not run.store.is_remote

    def _claim_name(self, name: str, text: str) -> str:
        # MLflow refuses to change a setting.
        candidate, count = legal_name(name), 1
        while self._settings.setdefault(candidate, text) != text:
            count += 1
            candidate = f"{legal_name(name)[:240]}.{count}"
        return candidate

    def _start(self) -> None:
        try:
            parent = self._parent._run if self._parent else None
            self._run = Run(
                self._store, self._output_dir, experiment=self._experiment, name=self._run_name, parent=parent
            )
            for entry in self._history:
                entry(self._run)
        except Exception as error:
            if isinstance(error, InputError) and not self._is_open:
                raise
            self._leave_store(error)

    def _record(self, entry: Callable[[Run], None]) -> None:
        if not self._is_open:
            raise RuntimeError("A Tracker logs only inside its `with` block.")
        if self.is_remote:
            self._history.append(entry)
        if self._run is not None:
            try:
                entry(self._run)
            except Exception as error:
                self._leave_store(error)

    def _leave_store(self, error: Exception) -> None:
        if self._run is not None:
            with suppress(OSError):
                self._run.abandon()
            if not isinstance(error, TimeoutError):  # A store that refused one request may well take this one.
                with suppress(Exception):
                    self._run.end("FAILED")
            self._run = None
        failed = self._store
        if failed.is_remote:
            self._store = default_store(self._output_dir)
            logger.warning(
                "MLflow at %s failed (%s). The job goes on, and its run is kept in %s instead.",
                failed.address,
                _kind_of_failure(error),
                self._store.address,
            )
            self._start()
        else:
            cause = str(error).partition("\n")[0]
            logger.warning("MLflow cannot use %s (%s). The job goes on without tracking.", failed.address, cause)


class SilentTracker(Tracker):
    """For every process of a job but the first."""

    def _start(self) -> None:
        pass


def _kind_of_failure(error: BaseException) -> str:
    """Name the first cause without quoting it, because MLflow's messages hold the URI with its password."""
    while not isinstance(error, TimeoutError) and (cause := error.__cause__ or error.__context__):
        error = cause
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return getattr(error, "error_code", type(error).__name__)
