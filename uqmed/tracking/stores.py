"""The places that runs are kept in: a SQLite file, or a server."""

import os
import re
import shlex
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from uqmed.errors import InputError
from uqmed.files import whole_file
from uqmed.tracking.deadline import within
from uqmed.tracking.privacy import without_credentials

T = TypeVar("T")

# A name of our own, by which relocation tells our runs from others in a shared database.
ARTIFACT_FOLDER = "uqmed_artifacts"
LOCK_FOLDER = ".mlflow_locks"
SLOWEST_UPLOAD_BYTES_PER_SECOND = 1e6


class LocalStore:
    """A SQLite file, with the runs' files in a folder beside it."""

    is_remote = False
    takes_files = True

    def __init__(self, database: Path) -> None:
        self.database = database.resolve()
        self.uri = _sqlite_uri(self.database)
        self.address = str(self.database)
        self.artifact_location = (self.database.parent / ARTIFACT_FOLDER).as_uri()
        # The UI has telemetry of its own.
        self.ui_command = shlex.join(
            ["env", "MLFLOW_DISABLE_TELEMETRY=true", "mlflow", "ui", "--backend-store-uri", self.uri]
        )

    def prepare(self) -> None:
        """Create the database if there is none, and point it at the files beside it."""
        with FileLock(self.database.parent / LOCK_FOLDER / f"{self.database.name}.lock"):
            if not self.database.exists():
                self._create()
            self._relocate_artifacts()

    def ask(self, request: Callable[[], T], *, upload_bytes: int = 0) -> T:
        return request()

    def _create(self) -> None:
        from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

        # MLflow cannot open a database whose creation was interrupted.
        with whole_file(self.database) as partial:
            SqlAlchemyStore(_sqlite_uri(partial), self.artifact_location).engine.dispose()

    def _relocate_artifacts(self) -> None:
        # MLflow stores absolute locations and has no call to change them, so a copy would write to its original.
        names = {"here": self.artifact_location, "ours": f"file:*/{ARTIFACT_FOLDER}*"}
        with closing(sqlite3.connect(self.database, timeout=20)) as connection, connection:
            connection.execute(
                "UPDATE experiments SET artifact_location = :here WHERE artifact_location GLOB :ours", names
            )
            connection.execute(
                "UPDATE runs SET artifact_uri = :here || '/' || run_uuid || '/artifacts' WHERE artifact_uri GLOB :ours",
                names,
            )


class RemoteStore:
    """Anything but a SQLite file. Every request to it has a deadline."""

    is_remote = True

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.address = self.ui_command = without_credentials(uri)
        # A bare database server keeps no files: MLflow would write them to the working directory and record its path.
        self.takes_files = not uri.startswith(("postgresql", "mysql", "mssql"))
        self.artifact_location = None if self.takes_files else "mlflow-artifacts:/"

    def prepare(self) -> None:
        """A server is its administrator's to prepare."""

    def ask(self, request: Callable[[], T], *, upload_bytes: int = 0) -> T:
        seconds = float(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"]) + upload_bytes / SLOWEST_UPLOAD_BYTES_PER_SECOND
        return within(seconds, request)


Store = LocalStore | RemoteStore


def default_store(output_dir: Path) -> LocalStore:
    return LocalStore(output_dir / "mlflow.db")


def choose_store(output_dir: Path, tracking_uri: str | None) -> Store:
    """Return the store at ``tracking_uri``, else at ``MLFLOW_TRACKING_URI``, else the one in ``output_dir``."""
    from sqlalchemy import make_url

    uri = (tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", "")).strip()
    if not uri:
        return default_store(output_dir)
    if re.match(r"sqlite(\+\w+)?:///", uri) and (database := make_url(uri).database) and database != ":memory:":
        return LocalStore(Path(database).expanduser())
    if re.match(r"(?!file:|sqlite)([\w+.-]+://|databricks$|arn:)", uri, re.IGNORECASE):
        return RemoteStore(uri)
    source = "--tracking_uri" if tracking_uri else "MLFLOW_TRACKING_URI"
    raise InputError(
        f"{source} is '{without_credentials(uri)}', which is neither a SQLite file nor a server, and MLflow refuses to "
        "keep runs in a plain folder. Give sqlite:///FOLDER/mlflow.db or http://HOST:PORT, "
        "or leave it unset to use mlflow.db in the output folder."
    )


def _sqlite_uri(database: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database)).render_as_string()
