import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import pytest

from uqmed.tracking import Tracker
from uqmed.tracking.stores import default_store, prepare


@pytest.fixture(autouse=True)
def no_inherited_store(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    # A busy test machine is not a dead server.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    Tracker(folder, run_name="unused")  # sets MLflow's switches
    prepare(default_store(folder))
    return folder / "mlflow.db"


@pytest.fixture
def output_dir(tmp_path, empty_database):
    """A folder whose database exists, since making one takes seconds."""
    (tmp_path / "run").mkdir()
    shutil.copy(empty_database, tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def read_store():
    """Read a store, given as an output folder or a URI, with MLflow's own client."""

    def read(place, experiment="uqmed"):
        from mlflow import MlflowClient

        client = MlflowClient(place if isinstance(place, str) else default_store(place).uri)
        found = client.get_experiment_by_name(experiment)
        runs = client.search_runs([found.experiment_id]) if found else []
        return SimpleNamespace(
            client=client,
            runs={run.info.run_name: run for run in runs},
            statuses=sorted((run.info.run_name, run.info.status) for run in runs),
            files=lambda run: sorted(file.path for file in client.list_artifacts(run.info.run_id)),
            curve=lambda run, name: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)),
        )

    return read


@pytest.fixture(scope="session")
def server_port(tmp_path_factory, empty_database):
    """The loopback port of a real MLflow server."""
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["mlflow", "server", "--backend-store-uri", "sqlite:///mlflow.db", "--workers", "1"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", *command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env={**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        give_up = time.monotonic() + 180
        while not _is_healthy(port):
            assert process.poll() is None and time.monotonic() < give_up, (folder / "server.log").read_text()
            time.sleep(0.2)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _is_healthy(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return True
    except OSError:
        return False
