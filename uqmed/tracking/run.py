"""One MLflow run in one store, from its creation to its end, however that comes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput, LoggedModelOutput, Metric, Param

from uqmed.errors import InputError
from uqmed.tracking.entities import DIGEST, MODEL_NAME, DataSet, PackedModel
from uqmed.tracking.names import plain_markdown
from uqmed.tracking.stores import LOCK_FOLDER, Store, default_store, prepare

if TYPE_CHECKING:
    from pandas import DataFrame

_DESCRIPTION = "mlflow.note.content"


class Run:
    """A new run. Failures of the store are raised.

    While the job lives it holds a lock on a file named after the run. The system frees that lock when the job is
    killed, so a file that can be locked belongs to a run that nobody will end.
    """

    def __init__(self, store: Store, output_dir: Path, experiment: str, name: str, parent: "Run | None") -> None:
        self.store, artifact_location = store, prepare(store)
        self._client = MlflowClient(store.uri)  # unlike `start_run`, it sends no user, host, source or git tag
        self._output_dir = output_dir
        self._model: tuple[str, str] | None = None  # the id and the digest of the one that was logged or used
        # A copy of an output folder has its own database, but not its own server.
        key = hashlib.sha256(f"{store.address}\n{output_dir}".encode()).hexdigest()[:16]
        markers = output_dir / LOCK_FOLDER / ("default" if store == default_store(output_dir) else key)
        # Under this lock, no job sees another's file between its creation and its locking.
        with FileLock(markers.with_suffix(".lock")):
            self._experiment = self._experiment_id(experiment, artifact_location)
            for marker in markers.glob("[0-9a-f]" * 32):
                self._fail_if_abandoned(marker)
            tags = {"mlflow.parentRunId": parent.id} if parent and parent.store == store else {}
            self.id: str = self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id
            self._marker = markers / self.id
            self._alive = FileLock(self._marker, thread_local=False)
            self._alive.acquire()

    def rename(self, name: str) -> None:
        self._client.update_run(self.id, name=name)

    def describe(self, lines: Sequence[str]) -> None:
        self._client.set_tag(self.id, _DESCRIPTION, plain_markdown(lines))

    def log_settings(self, settings: Mapping[str, str]) -> None:
        self._client.log_batch(self.id, params=[Param(*setting) for setting in settings.items()], synchronous=True)

    def log_metrics(
        self, metrics: Mapping[str, float], milliseconds: int, step: int, of_model: bool, data: DataSet | None
    ) -> None:
        links = {"dataset_name": data.name, "dataset_digest": data.digest} if data else {}
        links |= {"model_id": self._model[0]} if of_model and self._model else {}
        batch = [Metric(name, value, milliseconds, step, **links) for name, value in metrics.items()]
        self._client.log_batch(self.id, metrics=batch, synchronous=True)

    def log_file(self, path: Path) -> None:
        if self.store.takes_files:
            self._client.log_artifact(self.id, str(path))

    def log_table(self, name: str, table: "DataFrame") -> None:
        if self.store.takes_files:
            self._client.log_table(self.id, table, f"{name}.json")

    def log_data(self, data: DataSet) -> None:
        """Its source would be a path, so it has none."""
        described = Dataset(data.name, data.digest, "code", '{"tags": {}}', profile=json.dumps(data.counts))
        self._client.log_inputs(self.id, [DatasetInput(described, [InputTag("mlflow.data.context", data.use)])])

    def log_model(self, model: PackedModel, settings: Mapping[str, str]) -> None:
        """``mlflow.pyfunc.log_model`` would use the process's global store, and send the tags of ``start_run``."""
        from uqmed.tracking.saving import save_model

        params, tags = {**settings, DIGEST: model.digest}, {_DESCRIPTION: plain_markdown(model.description)}
        model_id = self._client.create_logged_model(self._experiment, MODEL_NAME, self.id, tags, params).model_id
        with TemporaryDirectory(prefix=".model-", dir=self._output_dir) as folder:
            save_model(model, Path(folder), self.id, model_id)
            self._client.log_model_artifacts(model_id, folder)
        self._client.finalize_logged_model(model_id, "READY")
        self._client.log_outputs(self.id, [LoggedModelOutput(model_id, 0)])
        self._model = model_id, model.digest

    def use_model(self, digest: str, model_id: str | None) -> None:
        if self._model and self._model[1] == digest:
            return
        experiments = [experiment.experiment_id for experiment in self._client.search_experiments()]
        wanted = f"params.{DIGEST} = '{digest}' AND status = 'READY'"
        if found := [model.model_id for model in self._client.search_logged_models(experiments, wanted)]:
            self._model = model_id if model_id and model_id in found else found[0], digest
            self._client.log_inputs(self.id, models=[LoggedModelInput(self._model[0])])

    def end(self, status: str) -> None:
        self._client.set_terminated(self.id, status)
        self._alive.release()
        self._marker.unlink(missing_ok=True)

    def abandon(self) -> None:
        """Leave it to the next job to mark this run as failed."""
        self._alive.release()
        self._marker.touch()

    def _experiment_id(self, name: str, artifact_location: str | None) -> str:
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                return self._client.create_experiment(name, artifact_location)
            except MlflowException:  # a job with another output folder may have been quicker
                if (experiment := self._client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise InputError(
                f"The experiment '{name}' has been deleted from {self.store.address}. "
                "Restore it with `mlflow experiments restore`, or choose another --experiment."
            )
        return experiment.experiment_id

    def _fail_if_abandoned(self, marker: Path) -> None:
        with suppress(Timeout):
            try:
                with FileLock(marker, timeout=0):
                    info = self._client.get_run(marker.name).info
                    if info.status == "RUNNING" and info.lifecycle_stage == "active":
                        self._client.set_terminated(marker.name, "FAILED")
            except MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
                    raise
            marker.unlink(missing_ok=True)
