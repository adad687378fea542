"""The places that runs are kept in: a SQLite file, or a server."""

import os
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.tracking.privacy import without_credentials

# A name of our own, by which relocation tells our runs from others in a shared database.
ARTIFACT_FOLDER = "uqmed_artifacts"
LOCK_FOLDER = ".mlflow_locks"


@dataclass(frozen=True)
class Store:
    uri: str
    address: str  # for messages
    database: Path | None = None  # a SQLite file, with the runs' files beside it. Any other store is remote.
    takes_files: bool = True

    @property
    def is_remote(self) -> bool:
        return self.database is None


def choose_store(output_dir: Path, tracking_uri: str | None) -> Store:
    """Return the store at ``tracking_uri``, else at ``MLFLOW_TRACKING_URI``, else the one in ``output_dir``."""
    from sqlalchemy import make_url

    uri = (tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "")).strip()
    if not uri:
        return default_store(output_dir)
    if re.match(r"sqlite(\+\w+)?:///", uri) and (database := make_url(uri).database) and database != ":memory:":
        return _sqlite_store(Path(database).expanduser())
    if re.match(r"(?!file:|sqlite)([\w+.-]+://|databricks$|arn:)", uri, re.IGNORECASE):
        # A bare database server keeps no files: MLflow would write them to the working directory and record its path.
        return Store(uri, without_credentials(uri), takes_files=not uri.startswith(("postgresql", "mysql", "mssql")))
    source = "--tracking_uri" if tracking_uri else "MLFLOW_TRACKING_URI"
    raise InputError(
        f"{source} is '{without_credentials(uri)}', which is neither a SQLite file nor a server, and MLflow refuses to "
        "keep runs in a plain folder. Give sqlite:///FOLDER/mlflow.db or http://HOST:PORT, "
        "or leave it unset to use mlflow.db in the output folder."
    )


def default_store(output_dir: Path) -> Store:
    return _sqlite_store(output_dir / "mlflow.db")


def prepare(store: Store) -> str | None:
    """Create a SQLite file if there is none. Returns the artifact location for a new experiment."""
    if (database := store.database) is None:
        return None if store.takes_files else "mlflow-artifacts:/"
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    here = (database.parent / ARTIFACT_FOLDER).as_uri()
    with FileLock(database.parent / LOCK_FOLDER / f"{database.name}.lock"):
        if not database.exists():
            with whole_file(database) as partial:  # MLflow cannot open a database whose creation was interrupted
                SqlAlchemyStore(_sqlite_store(partial).uri, here).engine.dispose()
        # MLflow has no call to change its absolute locations, so a copied folder would write reports to its original.
        with closing(sqlite3.connect(database, timeout=20)) as connection, connection:
            for statement in (
                "UPDATE experiments SET artifact_location = ? WHERE artifact_location GLOB ?",
                "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' WHERE artifact_uri GLOB ?",
                "UPDATE logged_models SET artifact_location = ? || '/models/' || model_id || '/artifacts' "
                "WHERE artifact_location GLOB ?",
                # What follows the last "/models/" is as long as "m-", an id and "/artifacts".
                "UPDATE model_versions SET storage_location = ? || '/models/' || substr(storage_location, -44) "
                "WHERE storage_location GLOB ? || '/models/m-*/artifacts'",
            ):
                connection.execute(statement, (here, f"file:*/{ARTIFACT_FOLDER}*"))
    return here


def _sqlite_store(database: Path) -> Store:
    from sqlalchemy import URL

    database = database.resolve()
    return Store(URL.create("sqlite", database=str(database)).render_as_string(), str(database), database)
