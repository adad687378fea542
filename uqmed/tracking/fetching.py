"""Getting a logged model back from a store."""

import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from uqmed.errors import InputError
from uqmed.tracking.entities import MODEL_NAME
from uqmed.tracking.library import configure_mlflow, kind_of_failure
from uqmed.tracking.stores import choose_store, prepare

if TYPE_CHECKING:
    from mlflow import MlflowClient

_FORMS = f"runs:/RUN_ID/{MODEL_NAME}, models:/NAME/VERSION, models:/NAME@ALIAS or models:/MODEL_ID"


def is_model_uri(place: object) -> bool:
    return str(place).startswith(("runs:/", "models:/"))


class FetchedModel:
    """A copy of a logged model in ``folder``, which lasts as long as this object.

    Args:
        output_dir: The folder whose store is meant where neither ``tracking_uri`` nor the environment names one.

    Attributes:
        id: The model's in its store, unless it was registered from bare files.
    """

    def __init__(self, uri: str, tracking_uri: str | None = None, output_dir: Path | None = None) -> None:
        configure_mlflow()
        from mlflow import MlflowClient, MlflowException
        from mlflow.artifacts import download_artifacts

        store = choose_store(output_dir or Path(), tracking_uri)
        is_named = output_dir or tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not is_named or (store.database and not store.database.is_file()):
            lack = f"there is no {store.address}" if is_named else "none is named"
            raise InputError(
                f"{uri} lies in an MLflow store, and {lack}. "
                f"Name the store with {'--tracking_uri or ' * bool(output_dir)}MLFLOW_TRACKING_URI."
            )
        self._copy = TemporaryDirectory(prefix="uqmed-model-")
        try:
            if store.database and os.access(store.database, os.W_OK):
                prepare(store)  # which may have been moved
            client = MlflowClient(store.uri)
            self.id, location = _resolve(client, uri)
            location = client.get_logged_model(self.id).artifact_location if self.id else location
            self.folder = Path(download_artifacts(location, dst_path=self._copy.name, tracking_uri=store.uri))
        except InputError:
            raise
        except Exception as error:
            cause = kind_of_failure(error)
            if isinstance(error, MlflowException) and cause in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise InputError(f"{store.address} has no model {uri}. Give one as {_FORMS}.") from None
            raise InputError(f"MLflow at {store.address} failed ({cause}), so {uri} cannot be fetched.") from None
        if not (self.folder / "models").is_dir() or not (self.folder / "configs").is_dir():
            raise InputError(f"{uri} is not a model that uqmed logged, or its files are gone from {store.address}.")


def _resolve(client: "MlflowClient", uri: str) -> tuple[str | None, str]:
    """The model's id, or else its files' place. MLflow's own way asks the process's global store, and not ours."""
    from mlflow.store.artifact.utils.models import get_model_name_and_version

    if not (parts := re.fullmatch(rf"runs:/(\w+)(/{MODEL_NAME})?/?|models:/[^/@]+([/@][^/@]+)?/?", uri)):
        raise InputError(f"{uri} names no model. Give one as {_FORMS}.")
    if parts[1]:
        if not (outputs := client.get_run(parts[1]).outputs) or not outputs.model_outputs:
            raise InputError(f"The run {parts[1]} logged no model. Give a run that had the stage calibrate.")
        return outputs.model_outputs[0].model_id, ""
    name, *number = get_model_name_and_version(client, uri.rstrip("/"))
    if not number:
        return name, ""
    location = client.get_model_version_download_uri(name, str(number[0]))
    source = client.get_model_version(name, str(number[0])).source
    return _resolve(client, str(source)) if is_model_uri(source) else (None, location)
