"""One MLflow run in one store, from its creation to its end, however that comes."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from uqmed.errors import InputError
from uqmed.tracking.stores import LOCK_FOLDER, Store, default_store


class Run:
    """A new run. Failures of the store are raised.

    While the job lives it holds a lock on a file named after the run. The system frees that lock when the job is
    killed, so a file that can be locked belongs to a run that nobody will end.
    """

    def __init__(
        self, store: Store, output_dir: Path, *, experiment: str, name: str, parent: "Run | None" = None
    ) -> None:
        # MLflow takes seconds to import. Its client, unlike `start_run`, sends no user, host, source or git tag.
        from mlflow import MlflowClient

        self.store = store
        store.prepare()
        self._client = store.ask(lambda: MlflowClient(store.uri))
        self._markers = output_dir / LOCK_FOLDER / _store_key(store, output_dir)
        # Under this lock, no job sees another's file between its creation and its locking.
        with FileLock(self._markers.with_suffix(".lock")):
            experiment_id = self._experiment_id(experiment)
            self._fail_abandoned_runs()
            tags = {"mlflow.parentRunId": parent.id} if parent and parent.store.uri == store.uri else {}
            self.id: str = store.ask(
                lambda: self._client.create_run(experiment_id, tags=tags, run_name=name)
            ).info.run_id
            self._alive = FileLock(self._markers / self.id, thread_local=False)
            self._alive.acquire()

    def log_settings(self, settings: Mapping[str, str]) -> None:
        from mlflow.entities import Param

        params = [Param(name, text) for name, text in settings.items()]
        self.store.ask(lambda: self._client.log_batch(self.id, params=params, synchronous=True))

    def log_metrics(self, metrics: Mapping[str, float], *, step: int, seconds_since_1970: float) -> None:
        from mlflow.entities import Metric

        batch = [Metric(name, value, int(seconds_since_1970 * 1000), step) for name, value in metrics.items()]
        self.store.ask(lambda: self._client.log_batch(self.id, metrics=batch, synchronous=True))

    def log_file(self, path: Path) -> None:
        if self.store.takes_files:
            self.store.ask(lambda: self._client.log_artifact(self.id, str(path)), upload_bytes=path.stat().st_size)

    def end(self, status: str) -> None:
        self.store.ask(lambda: self._client.set_terminated(self.id, status))
        self._alive.release()
        (self._markers / self.id).unlink(missing_ok=True)

    def abandon(self) -> None:
        """Leave it to the next job to mark this run as failed."""
        self._alive.release()
        (self._markers / self.id).touch()

    def _experiment_id(self, name: str) -> str:
        from mlflow import MlflowException

        experiment = self.store.ask(lambda: self._client.get_experiment_by_name(name))
        if experiment is None:
            try:
                return self.store.ask(lambda: self._client.create_experiment(name, self.store.artifact_location))
            except MlflowException as error:
                if error.error_code == "RESOURCE_ALREADY_EXISTS":  # A job with another output folder was quicker.
                    experiment = self.store.ask(lambda: self._client.get_experiment_by_name(name))
                if experiment is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise InputError(
                f"The experiment '{name}' has been deleted from {self.store.address}. "
                "Restore it with `mlflow experiments restore`, or choose another --experiment."
            )
        return experiment.experiment_id

    def _fail_abandoned_runs(self) -> None:
        for marker in self._markers.glob("[0-9a-f]" * 32):
            try:
                with FileLock(marker, timeout=0):
                    self._fail_if_running(marker.name)
            except Timeout:
                continue
            marker.unlink(missing_ok=True)

    def _fail_if_running(self, run_id: str) -> None:
        from mlflow import MlflowException

        try:
            info = self.store.ask(lambda: self._client.get_run(run_id)).info
            if info.status == "RUNNING" and info.lifecycle_stage == "active":
                self.store.ask(lambda: self._client.set_terminated(run_id, "FAILED"))
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
                raise


def _store_key(store: Store, output_dir: Path) -> str:
    """Name the runs that this folder answers for. A copy of it has its own database, but not its own server."""
    if store.uri == default_store(output_dir).uri:
        return "default"
    return hashlib.sha256(f"{store.address}\n{output_dir}".encode()).hexdigest()[:16]
