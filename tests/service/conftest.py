from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.service.makers import Driver, write_labelled
from uqmed.service.service import Service


@pytest.fixture(scope="session")
def masks_run(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("masks")
    (folder / "data").mkdir()
    return run("stored_predictions", "all", write_labelled(folder / "data"), folder / "run")


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


@pytest.fixture
def predictions(tmp_path):
    (tmp_path / "predictions").mkdir()
    return tmp_path / "predictions"


@pytest.fixture
def serving(run, masks_run, inbox, tmp_path, monkeypatch):
    """Runs a service within a ``with`` block, by default on stored masks."""
    clock = [1000.0]
    for module in ("inbox", "intake"):
        monkeypatch.setattr(f"uqmed.service.{module}.monotonic", lambda: clock[0])
    monkeypatch.setattr("uqmed.service.service._POLL", 0)
    monkeypatch.setattr("uqmed.service.worker.unseeded", lambda: np.random.default_rng(0))

    @contextmanager
    def serving(bundle="stored_predictions", **settings):
        places = {"dataset_dir": inbox, "output_dir": tmp_path / "out", "ckpt_dir": masks_run}
        given = places | {"tracking_uri": run.store, "device": "cpu", "audit_rate": 0} | settings
        given = {name: str(value) if isinstance(value, Path) else value for name, value in given.items()}
        with Service(bundle, **given).running() as service:
            yield Driver(service, clock)

    return serving


@pytest.fixture
def serve(serving):
    """Starts one that runs until the test ends."""
    with ExitStack() as services:
        yield lambda *bundle, **settings: services.enter_context(serving(*bundle, **settings))
