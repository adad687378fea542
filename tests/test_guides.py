"""The guides' commands, run as they stand on small simulated folders of the names that they use."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

from tests.cohorts import blob, save, table, write_table
from tests.test_docs import blocks
from uqmed.cli import main
from uqmed.service.service import Service

SHAPE = (12, 12, 8)


@pytest.fixture
def follow(run, tmp_path, monkeypatch):
    """The demo has a test of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.store)

    def follow(page, which=slice(None)):
        lines = "".join(blocks(page, "bash")[which]).splitlines()
        commands = [shlex.split(line)[1:] for line in lines if line.startswith("uqmed ") and line != "uqmed demo"]
        assert commands
        for command in commands:
            assert main(command) == 0, command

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


def test_the_service_and_its_monitor(follow, mri_data, monkeypatch):
    step, scans = Service.step, shutil.copytree(mri_data / "new", "inbox")

    def until_all_have_rows(service):
        if not step(service) and Path("out/cases.csv").exists() and len(table(Path("out"))) == 6:
            service.stop.set()

    monkeypatch.setattr(Service, "step", until_all_have_rows)
    for unwanted in ("signal.signal", "uqmed.cli.serve.log_to_terminal", "gc.freeze"):
        monkeypatch.setattr(unwanted, lambda *_: None)
    follow("service.md", slice(1))
    assert set(table(Path("out"))["status"]) == {"ok"}
    shutil.copytree(scans, "labels")
    follow("monitoring.md", slice(1))
    assert json.loads(Path("out/monitor.json").read_text())["patients"] == 6
