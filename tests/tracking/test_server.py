import math
import re
import select
import socket
import socketserver
import threading
from contextlib import suppress

import pytest

from tests.cohorts import table, write_table
from tests.tracking.models import STORED, assert_same_rows, load, only_run, uri_of, write_patients
from uqmed.model.folder import ModelFolder
from uqmed.tracking import Tracker

pytestmark = pytest.mark.slow


class Relay(socketserver.ThreadingTCPServer):
    """Stands before the real server, to see every byte sent to it and to play its death."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), Connection)
        self.target_port = target_port
        self.address = f"http://127.0.0.1:{self.server_address[1]}"
        self.sent = b""
        self.state = "up"


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay = self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target_port)) as target:
            while True:
                source = select.select([self.request, target], [], [])[0][0]
                data = source.recv(65536)
                if not data or relay.state == "dead":
                    return
                if source is target:
                    self.request.sendall(data)
                elif relay.state == "up":
                    relay.sent += data
                    target.sendall(data)


@pytest.fixture
def server(server_port):
    with Relay(server_port) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        relay.state = "dead"
        relay.shutdown()


def log_a_job(tracker, folder):
    (folder / "reliability.png").write_text("a plot")
    (folder / "cases.csv").write_text("smith,0.3")
    tracker.log_settings({"seed": 3, "dataset_dir": "smith", "weights": {"/data/smith": 2}, "output": folder})
    tracker.log_metrics({"test/psnr": 28.0, "test/ratio": math.inf})
    tracker.log_file(folder / "reliability.png", private=False)
    tracker.log_file(folder / "cases.csv", private=True)


def test_a_server_gets_nothing_private(server, tmp_path, read_store):
    with Tracker(tmp_path, tracking_uri=server.address, experiment="discreet", run_name="job") as tracker:
        log_a_job(tracker, tmp_path)

    assert tracker.ui_command == server.address
    assert b"a plot" in server.sent
    assert b"smith" not in server.sent and tmp_path.name.encode() not in server.sent
    store = read_store(server.address, "discreet")
    run = store.runs["job"]
    assert (run.info.status, run.info.user_id, list(run.data.tags)) == ("FINISHED", "unknown", ["mlflow.runName"])
    assert [name for name in run.data.params if not name.startswith("version/")] == ["seed"]
    assert len(run.data.params) == 7
    assert run.data.metrics["test/psnr"] == 28
    assert store.files(run) == ["reliability.png"]
    assert not (tmp_path / "mlflow.db").exists()


def test_share_private_sends_paths_and_files_but_no_password(server, tmp_path, read_store, capfd):
    uri = server.address.replace("//", "//ann:hunter2@")
    with Tracker(tmp_path, tracking_uri=uri, experiment="open", run_name="job", share_private=True) as tracker:
        log_a_job(tracker, tmp_path)
        tracker.log_settings({"tracking_uri": uri})

    assert capfd.readouterr() == ("", "")
    assert tracker.ui_command == server.address
    store = read_store(server.address, "open")
    run = store.runs["job"]
    assert (run.data.params["dataset_dir"], run.data.params["tracking_uri"]) == ("smith", server.address)
    assert store.files(run) == ["cases.csv", "reliability.png"]


def test_a_server_that_is_down_costs_one_warning(output_dir, read_store, caplog):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        uri = f"http://ann:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        with Tracker(output_dir, tracking_uri=uri, run_name="job") as tracker:
            log_a_job(tracker, output_dir)

    assert [(record.name, record.levelname) for record in caplog.records] == [("uqmed", "WARNING")]
    assert "ConnectionRefusedError" in caplog.text and "hunter2" not in caplog.text
    assert read_store(output_dir).statuses == [("job", "FINISHED")]
    assert "mlflow ui" in tracker.ui_command


@pytest.mark.parametrize("fate", ["dead", "hanging"])
def test_a_server_lost_mid_run_leaves_the_whole_run_in_the_output_folder(
    server, output_dir, read_store, caplog, monkeypatch, fate
):
    with Tracker(output_dir, tracking_uri=server.address, experiment=fate, run_name="job") as tracker:
        log_a_job(tracker, output_dir)
        tracker.log_metrics({"loss": 3.0}, step=1)
        server.state = fate
        with monkeypatch.context() as impatient:
            impatient.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
            tracker.log_metrics({"loss": 2.0}, step=2)
        tracker.log_metrics({"loss": 1.0}, step=3)

    assert [record.name for record in caplog.records] == ["uqmed"]
    store = read_store(output_dir, fate)
    run = store.runs["job"]
    assert (run.info.status, run.data.params["dataset_dir"]) == ("FINISHED", "smith")
    assert store.curve(run, "loss") == [(1, 3), (2, 2), (3, 1)]
    assert store.files(run) == ["cases.csv", "reliability.png"]

    server.state = "up"
    with Tracker(output_dir, tracking_uri=server.address, experiment=fate, run_name="next"):
        pass
    assert read_store(server.address, fate).statuses == [("job", "FAILED"), ("next", "FINISHED")]


def test_a_dead_server_does_not_hide_the_jobs_own_error(server, output_dir, read_store):
    tracker = Tracker(output_dir, tracking_uri=server.address, experiment="crash", run_name="job")
    with pytest.raises(MemoryError), tracker:
        server.state = "dead"
        raise MemoryError

    assert read_store(output_dir, "crash").statuses == [("job", "FAILED")]


def test_a_bundle_sends_a_server_no_image_path_or_case_id(server_port, read_store, run, mri_run, mri_data, tmp_path):
    uri = f"http://127.0.0.1:{server_port}"
    run(
        "mri_t1_t2_bayescap",
        "evaluate",
        mri_data / "labelled",
        tmp_path,
        ckpt_dir=mri_run,
        tracking_uri=uri,
        experiment="job",
    )
    store = read_store(uri, "job")
    (found,) = store.runs.values()
    assert found.info.status == "FINISHED" and "psnr" in found.data.metrics and found.data.params["alpha"] == "0.1"
    assert "reliability.png" in store.files(found) and all(name.endswith(".png") for name in store.files(found))
    assert "Calibrated on" in found.data.tags["mlflow.note.content"]
    assert not re.search(f"{tmp_path.parent.name}|simulated|labelled", str(found.data))


def test_a_servers_model_holds_nothing_of_patients_and_is_the_same_model(server, run, tmp_path, monkeypatch):
    inputs = write_patients(tmp_path / "Xanthippe", 14)
    out = run(STORED, "all", tmp_path / "Xanthippe", tmp_path / "run", tracking_uri=server.address, experiment="model")
    marks = ModelFolder.read(out / "models").manifest.fitted_people
    assert b"calibration.json" in server.sent and len(marks) > 2
    for secret in ("Xanthippe", "Quorvath", "MRN77", tmp_path.name, *(f'"{mark}"' for mark in marks)):
        assert secret.encode() not in server.sent
    uri = uri_of(only_run(server.address, "model"))
    new = write_table(tmp_path / "new", inputs[:2])
    written = table(run(STORED, "infer", new, tmp_path / "out", ckpt_dir=uri, tracking_uri=server.address))
    assert_same_rows(load(uri, server.address, monkeypatch).predict(inputs[:2]), written)
    assert set(written["model"]) == set(table(out)["model"])
