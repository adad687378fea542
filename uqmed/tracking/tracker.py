"""The record of one job in MLflow."""

import logging
import math
import platform
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Self

from uqmed.errors import InputError
from uqmed.tracking.entities import MODEL_NAME, DataSet, PackedModel
from uqmed.tracking.library import configure_mlflow, kind_of_failure
from uqmed.tracking.names import flatten, legal_name
from uqmed.tracking.privacy import looks_like_path, may_hold_path, setting_as_text
from uqmed.tracking.stores import choose_store, default_store

if TYPE_CHECKING:
    from pandas import DataFrame

    from uqmed.tracking.run import Run

logger = logging.getLogger("uqmed")
# The tracker warns once; urllib3 would add a warning for each retry.
logging.getLogger("urllib3.connectionpool").addFilter(lambda record: "/mlflow" not in record.getMessage())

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
        self._experiment, self._run_name, self._share_private = experiment, run_name, share_private
        self._is_open = False
        self._run: Run | None = None
        self._parent: Tracker | None = None
        self.model_uri: str | None = None  # of the model that the run has logged

    def nested(self, run_name: str) -> "Tracker":
        """A tracker for a run below this one, which has to be open."""
        child = copy(self)
        child._run_name, child._parent, child._run, child._is_open = run_name, self, None, False
        return child

    @property
    def ui_command(self) -> str:
        """The shell command that opens MLflow's UI, which has telemetry of its own, or else the server's address."""
        command = f"env MLFLOW_DISABLE_TELEMETRY=true mlflow ui --backend-store-uri {shlex.quote(self._store.uri)}"
        return command if self._store.database else self._store.address

    def __enter__(self) -> Self:
        # MLflow drops what it cannot send, so a server's requests are kept for the local store.
        self._history: list[Callable[[Run], None]] = []
        self._settings: dict[str, str] = {}
        self.model_uri = None
        self._start()
        self._is_open = True
        versions = {name: version(package) for name, package in PACKAGES.items()}
        self.log_settings({"version": {"python": platform.python_version(), **versions}})
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        succeeded = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
        self._record(lambda run: run.end("FINISHED" if succeeded else "FAILED"))
        self._is_open, self._run = False, None

    def rename(self, run_name: str) -> None:
        self._record(lambda run: run.rename(run_name))

    def describe(self, lines: Sequence[str]) -> None:
        """Set the text at the top of the run's page, which a server gets too."""
        self._record(lambda run: run.describe(lines))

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

    def log_metrics(
        self,
        metrics: Mapping[str, float | None],
        step: int | None = None,
        *,
        of_model: bool = False,
        data: DataSet | None = None,
    ) -> None:
        """Log metrics in one request, but for ``None``, NaN and infinity, which MLflow makes 1.8e308.

        Those ``of_model`` are shown with the model that the run has logged or used too, as measured on ``data``.
        """
        numbers = {legal_name(name): float(value) for name, value in metrics.items() if value is not None}
        numbers = {name: value for name, value in numbers.items() if math.isfinite(value)}
        now = int(time.time() * 1000)
        self._record(lambda run: run.log_metrics(numbers, now, int(step or 0), of_model, data))

    def log_file(self, path: Path, *, private: bool) -> None:
        """Copy a file into the run. It is ``private`` if it shows an image, a case id or a path."""
        path = Path(path).absolute()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path} to log.")

        def log(run: "Run") -> None:
            # The file may be gone by the time that the history is written again.
            if path.is_file() and (not private or self._gets_private(run)):
                run.log_file(path)

        self._record(log)

    def log_table(self, name: str, table: "DataFrame") -> None:
        """Log a table that names no case, in the form that MLflow's UI shows."""
        self._record(lambda run: run.log_table(name, table))

    def log_data(self, data: DataSet) -> None:
        self._record(lambda run: run.log_data(data))

    def log_model(self, model: PackedModel) -> None:
        """A server gets it too, so its files and settings must hold nothing private."""
        settings = {
            legal_name(name): setting_as_text(name, value)[:MAX_SETTING_LENGTH]
            for name, value in model.settings.items()
            if not may_hold_path(name, value)
        }

        def log(run: "Run") -> None:
            if run.store.takes_files:
                run.log_model(model, settings)
                self.model_uri = f"runs:/{run.id}/{MODEL_NAME}"

        self._record(log)

    def use_model(self, digest: str, model_id: str | None = None) -> None:
        """Link the run to the store's model with this digest, if any: of several, ``model_id`` or else the newest."""
        self._record(lambda run: run.use_model(digest, model_id))

    def _gets_private(self, run: "Run") -> bool:
        return self._share_private or not run.store.is_remote

    def _claim_name(self, name: str, text: str) -> str:
        # MLflow refuses to change a setting.
        candidate, count = legal_name(name), 1
        while self._settings.setdefault(candidate, text) != text:
            count += 1
            candidate = f"{legal_name(name)[:240]}.{count}"
        return candidate

    def _start(self) -> None:
        from uqmed.tracking.run import Run  # MLflow takes seconds to import

        try:
            parent = self._parent._run if self._parent else None
            self._run = Run(self._store, self._output_dir, self._experiment, self._run_name, parent)
            for entry in self._history:
                entry(self._run)
        except Exception as error:
            if isinstance(error, InputError) and not self._is_open:
                raise
            self._leave_store(error)

    def _record(self, entry: Callable[["Run"], None]) -> None:
        if not self._is_open:
            raise RuntimeError("A Tracker logs only inside its `with` block.")
        if self._store.database is None:
            self._history.append(entry)
        if self._run is not None:
            try:
                entry(self._run)
            except Exception as error:
                self._leave_store(error)

    def _leave_store(self, error: Exception) -> None:
        failed, cause, self.model_uri = self._store, kind_of_failure(error), None
        if self._run is not None:
            with suppress(Exception):
                self._run.abandon()
                if cause != "TimeoutError":  # a store that refused one request may well take this one
                    self._run.end("FAILED")
            self._run = None
        if failed.database:
            cause = str(error).partition("\n")[0]
            logger.warning("MLflow cannot use %s (%s). The job goes on without tracking.", failed.address, cause)
            return
        self._store = default_store(self._output_dir)
        message = "MLflow at %s failed (%s). The job goes on, and its run is kept in %s instead."
        logger.warning(message, failed.address, cause, self._store.address)
        self._start()


class SilentTracker(Tracker):
    """For every process of a job but the first."""

    def _start(self) -> None:
        pass
