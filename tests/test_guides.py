"""The guides' commands, run as they stand on small simulated folders of the names that they use."""

import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cohorts import blob, save, table, write_table
from tests.test_docs import blocks
from uqmed.cli import main

SHAPE = (12, 12, 8)


@pytest.fixture
def follow(run, tmp_path, monkeypatch):
    """The demo has a test of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", run.store)

    def follow(page):
        lines = "".join(blocks(page, "bash")).splitlines()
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
