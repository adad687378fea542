"""The guides' commands, run as they stand on small simulated folders of the names that they use."""

import json
import shlex
import shutil
import subprocess
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from mlflow import MlflowClient

from tests.cohorts import blob, save, table, write_table
from tests.io.makers import make_affine, make_volume, write_dicom_series
from tests.service.makers import free_port
from tests.service.test_node import DCMTK, archive
from tests.test_docs import blocks
from uqmed.cli import main
from uqmed.service.service import Service

pytestmark = pytest.mark.usefixtures("without_figures")

SHAPE = (12, 12, 8)


@pytest.fixture
def follow(run, tmp_path, monkeypatch):
    """The demo has a test of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.store)

    def follow(page, which=slice(None), training=""):
        lines = "".join(blocks(page, "bash")[which]).splitlines()
        commands = [shlex.split(line)[1:] for line in lines if line.startswith("uqmed ") and line != "uqmed demo"]
        assert commands
        for command in commands:
            assert main([*command, *training.split() * ("all" in command)]) == 0, command

    return follow


def patients(count):
    rng = np.random.default_rng(count)
    for number in range(count):
        image, label = blob(SHAPE, rng, classes=3)
        yield f"p{number}", image, label.astype(np.uint8), np.roll(label, 1, 0).astype(np.uint8)


def listed(folder, count, columns, names=None):
    rows = []
    for name, *volumes in patients(count):
        files = dict(zip(("image", "label", "prediction"), volumes, strict=True))
        rows.append(
            {"case_id": name} | {one: save(Path(folder, one, f"{name}.nii").absolute(), files[one]) for one in columns}
        )
    write_table(Path(folder), rows)
    if names:
        Path(folder, "labels.json").write_text(json.dumps(dict(enumerate(names, start=1))))


def structures(folder):
    return pd.read_csv(Path(folder, "structures.csv"))


def test_a_first_run_and_a_second_with_other_settings(follow):
    listed("head_neck", 8, ("image", "label", "prediction"), ["brainstem", "mandible"])
    listed("new", 2, ("image", "prediction"))
    follow("first_run.md")
    assert list(structures("results")["structure"]) == ["brainstem", "mandible"] * 2
    assert Path("results/report.html").exists() and Path("results/cases/p0/uncertainty.nii.gz").exists()
    follow("choosing.md")
    rows = structures("lenient")
    assert (rows["failed"] == (rows["dice"] < 0.6)).all()


def test_nnunet_totalsegmentator_and_lesions(follow):
    for name, image, label, prediction in patients(8):
        save(Path(f"Dataset001_Organs/imagesTs/{name}_0000.nii.gz"), image)
        save(Path(f"Dataset001_Organs/labelsTs/{name}.nii.gz"), label)
        save(Path(f"predictions/{name}.nii.gz"), prediction)
        for value, structure in enumerate(("liver", "kidney_left", "spleen"), start=1):
            save(Path(f"masks/{name}/{structure}.nii.gz"), (prediction == value).astype(np.uint8))
    for name, image, _, prediction in patients(2):
        save(Path(f"new_images/{name}_0000.nii.gz"), image)
        save(Path(f"new_predictions/{name}.nii.gz"), prediction)
    labels = {"background": 0, "kidney": 1, "cyst": 2}
    Path("Dataset001_Organs/dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": labels}))
    listed("ours", 8, ("image", "label"), ["liver", "kidney_left"])
    listed("lungs", 8, ("label", "prediction"), ["lung", "nodule"])
    follow("nnunet.md")
    assert len(table(Path("results"))) == 2 and set(structures("results")["structure"]) == {"kidney", "cyst"}
    assert set(structures("total")["structure"]) == {"liver", "kidney_left"} and structures("total")["dice"].min() > 0
    assert set(pd.read_csv("nodules/lesions.csv")["structure"]) == {"nodule"}


def test_mlflow_and_a_cohort(follow, run):
    listed("openkbp", 6, ("image", "label", "prediction"), ["brainstem", "mandible"])
    follow("mlflow.md", slice(1))
    client = MlflowClient(run.store)
    (newest,) = client.search_logged_models([client.get_experiment_by_name("uqmed").experiment_id], max_results=1)
    client.create_registered_model("head_neck")
    version = client.create_model_version("head_neck", newest.artifact_location).version
    client.set_registered_model_alias("head_neck", "champion", version)
    listed("NEW", 2, ("image", "prediction"))
    follow("mlflow.md", slice(1, None))
    assert set(table(Path("OUT"))["model"]) == set(table(Path("loose"))["model"])
    client.delete_registered_model("head_neck")

    shutil.rmtree("OUT")
    shutil.copytree("strict/models", "MODEL")
    listed("COHORT", 14, ("image", "label", "prediction"), ["brainstem", "mandible"])
    cohort = pd.read_csv("COHORT/dataset.csv").assign(phase=["ED", "ES"] * 7)
    write_table(Path("COHORT"), cohort)
    write_table(Path("LABELLED"), cohort[:10])
    follow("cohort.md")
    assert pd.read_csv("OUT/cohort.csv")["mean"].notna().sum() == 8


def test_classification(follow):
    rng = np.random.default_rng(0)
    arrays = {}
    for split, count in {"train": 16, "val": 12, "test": 4}.items():
        labels = np.arange(count)[:, None] % 2
        images = rng.integers(0, 100, (count, 28, 28, 3)) + 100 * labels[..., None, None]
        arrays |= {f"{split}_images": images.astype(np.uint8), f"{split}_labels": labels}
    np.savez("dermamnist.npz", **arrays)
    save(Path("PICTURES/mole.png").absolute(), arrays["test_images"][0])
    follow("classification.md", training="--max_epochs 1 --width 2")
    assert table(Path("OUT"))["predicted_class"].notna().tolist() == [True]


def test_restoration(follow):
    rng = np.random.default_rng(0)
    for folder, count in {"CLEAN": 10, "BLURRED": 1}.items():
        for number in range(count):
            save(Path(folder, f"{number}.nii").absolute(), blob((26, 24, 2), rng)[0])
    follow("restoration.md", slice(1), training="--max_epochs 1 --steps_per_epoch 1 --width 4 --patch_size 24")
    assert table(Path("OUT"))["status"].tolist() == ["ok"]


@pytest.fixture
def serve_until(monkeypatch):
    """Ends ``uqmed serve`` once a condition holds while it is idle."""
    step = Service.step
    for unwanted in ("signal.signal", "uqmed.cli.serve.log_to_terminal", "gc.freeze"):
        monkeypatch.setattr(unwanted, lambda *_: None)

    def serve_until(is_done):
        deadline = time.monotonic() + 300

        def step_or_stop(service):
            assert time.monotonic() < deadline
            if not step(service) and is_done():
                service.stop.set()

        monkeypatch.setattr(Service, "step", step_or_stop)

    return serve_until


def rows_served():
    return len(table(Path("out"))) if Path("out/cases.csv").exists() else 0


def test_the_service_its_monitor_and_a_new_calibration(follow, serve_until, mri_data):
    """To the shipped model, simulated scans are another scanner's."""
    scans = sorted(path.name for path in (mri_data / "labelled/t1").iterdir())[:13]
    for folder, source in (("inbox", "t1"), ("labels", "t2")):
        Path(folder).mkdir()
        for name in scans[1:]:
            shutil.copy(mri_data / "labelled" / source / name, folder)
    serve_until(lambda: rows_served() == 12)
    follow("service.md", slice(1))
    assert set(table(Path("out"))["status"]) == {"ok"}
    follow("monitoring.md", slice(1))
    found = json.loads(Path("out/monitor.json").read_text())
    assert found["patients"] == 12 and found["drift_alarm"]

    old_model = table(Path("out"))["model"][0]
    shutil.copy(mri_data / "labelled/t1" / scans[0], "inbox")
    serve_until(lambda: rows_served() == 1)
    follow("monitoring.md", slice(1, 2))
    (row,) = table(Path("out")).itertuples()
    assert row.status == "ok" and row.model != old_model and "drifted" not in row.reason


@pytest.mark.skipif(not shutil.which("storescu", path=DCMTK), reason="DCMTK is not installed")
def test_a_series_goes_to_the_node_and_its_results_to_the_archive(follow, serve_until):
    node, destination = free_port(), free_port()
    block = blocks("service.md", "bash")[1].replace("11112", str(node)).replace("4242", str(destination))
    serve, store = block.splitlines()
    write_dicom_series(Path("series"), make_volume((12, 12, 4)), make_affine(), ImagesInAcquisition=4)
    Path("inbox").mkdir()
    send_once = cache(lambda: subprocess.run(store, shell=True, check=True, env={"PATH": DCMTK}))
    with archive(destination) as got:
        serve_until(lambda: send_once() and len(got) == 5)
        assert main(shlex.split(serve)[1:]) == 0
    written = {pydicom.dcmread(path).SOPInstanceUID for path in Path("out/cases").rglob("*.dcm")}
    assert {one.SOPInstanceUID for one in got} == written
