import gc
import logging
import os
from copy import deepcopy
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

from uqmed.cli.run import import_libraries

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # workers that each start a thread a core slow one another down
    import_libraries()
    gc.set_threshold(50_000)  # the tests leave many objects that live long

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _plots_stay_unrendered():
    """Plots are drawn, but turning them into pixels would take a fifth of all the tests' time."""
    import_libraries()
    with patch("uqmed.report.plots.png", lambda *_, **__: b"not rendered"):
        yield


@pytest.fixture(scope="session", autouse=True)
def _monai_reads_nothing_twice():
    """For each config it would search all its modules for classes, and parse the same files."""
    from monai.bundle import ComponentLocator, ConfigParser

    search, load = ComponentLocator._find_classes_or_functions, ConfigParser.load_config_file
    searched, loaded = cache(lambda names: search(None, names)), cache(lambda path, content: load(path))

    def load_once(filepath):
        return deepcopy(loaded(filepath, Path(filepath).read_bytes())) if filepath else {}

    with (
        patch.object(ComponentLocator, "_find_classes_or_functions", lambda _, names: searched(tuple(names))),
        patch.object(ConfigParser, "load_config_file", staticmethod(load_once)),
    ):
        yield


@pytest.fixture
def without_figures(monkeypatch):
    """They take much of a small run's time, and are drawn from tables."""
    monkeypatch.setattr("uqmed.report.page.plots", lambda findings: ())
    monkeypatch.setattr("uqmed.workflow.stages.write_figures", lambda folder, findings: ())


@pytest.fixture
def without_mlflow(monkeypatch):
    """For tests that never look at the store. The runs of shared fixtures are still recorded."""
    monkeypatch.setattr("uqmed.tracking.Tracker._start", lambda self: None)


@pytest.fixture
def rendered_plots(monkeypatch):
    from uqmed.report.encoding import png

    monkeypatch.setattr("uqmed.report.plots.png", png)


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds the public data sets, one subfolder each."""
    if not os.environ.get("UQMED_DATA"):
        pytest.skip("UQMED_DATA names no folder of real data")
    return Path(os.environ["UQMED_DATA"])


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs a bundle's stage in this process. All runs share one MLflow store, as making one takes seconds."""
    from uqmed.cli.run import run as run_stage

    store = f"sqlite:///{tmp_path_factory.mktemp('store') / 'mlflow.db'}"

    def run(bundle, stage, data, output, *overlays, **settings):
        places = {"dataset_dir": data, "output_dir": output, "tracking_uri": store, "device": "cpu", **settings}
        run_stage(str(bundle), stage, overlays, **{k: str(v) if isinstance(v, Path) else v for k, v in places.items()})
        return output

    run.store = store
    return run


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A bundle's logging.conf would otherwise outlast the test whose output it writes to."""
    root = logging.getLogger()
    handlers = root.handlers[:]
    yield
    root.handlers[:] = [handler for handler in root.handlers if handler in handlers]


@pytest.fixture(scope="session")
def mri_data(tmp_path_factory):
    from uqmed.demo import write_cohort

    folder = tmp_path_factory.mktemp("simulated")
    write_cohort(folder, patients=70)
    return folder


@pytest.fixture(scope="session")
def mri_run(run, mri_data, tmp_path_factory):
    """A finished run of the MRI bundle. Tests copy what they change."""
    settings = {"max_epochs": 2, "width": 4, "save_images": True}
    return run("mri_t1_t2_bayescap", "all", mri_data / "labelled", tmp_path_factory.mktemp("mri"), **settings)
