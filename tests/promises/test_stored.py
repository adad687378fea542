"""What users stored with a release opens, whole, in every later one. ``freeze.py`` wrote each folder ``v…``."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqmed
from tests.cohorts import metrics, table
from tests.promises.models import network_for, outputs
from uqmed.cli import main

HERE = Path(__file__).parent


def folders(pattern):
    found = sorted(path for path in HERE.glob(pattern) if path.is_dir())
    return pytest.mark.parametrize("stored", found, ids=lambda path: f"{path.parents[1].name}-{path.name}")


@pytest.fixture
def command(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(stored, *words):
        if not Path("inputs").exists():
            shutil.unpack_archive(stored.parent / "inputs.zip")
        return main([*words, "--tracking_uri", run.store, "--device", "cpu"])

    return command


def options(stored):
    return json.loads((stored.parent / "options.json").read_text())[stored.name]


@folders("v*/python/*")
def test_a_saved_model_gives_what_it_gave(stored):
    expected = np.load(stored.parent / "expected.npz")
    model = uqmed.load(stored, network_for(stored.name.split("-")[0]))
    found = outputs(result := model.predict(torch.from_numpy(expected["images"])))
    names = [name.split("/")[1] for name in expected if name.startswith(f"{stored.name}/")]
    assert {"prediction", "uncertainty", "lower", "upper"} <= set(names)
    if stored.parents[1].name == "v1":  # whose triage had no guarantee
        assert not found["accept"].any() and all("Recalibrate" in reason for reason in result.reason)
        names.remove("accept")
    for name in names:
        close = np.isclose(found[name], expected[f"{stored.name}/{name}"], rtol=1e-3, atol=1e-4)
        assert close.mean() > 0.995, name  # another processor may round a pixel over a threshold


@folders("v*/bundles/*")
def test_a_stored_run_keeps_its_results(stored, command):
    shutil.copytree(stored, "run")
    bundle = "inputs/wrapped" if stored.name == "wrapped" else stored.name
    assert command(stored, "run", bundle, "evaluate", "--output_dir", "run", *options(stored)[:2]) == 0

    then, now = table(stored), table(Path("run"))
    assert set(now["decision"]) == {"review"} and now["reason"].str.contains("Recalibrate").all()
    # A stored p-value hung on the last bit where a case had set it, and there ties now count.
    assert (now["shift_p"] - then["shift_p"]).between(-1e-6, 0.051).all()
    kept = then.columns.difference(["message", "reason", "format_version", "decision", "failed"])
    kept = kept[~kept.str.startswith("shift_p")]
    pd.testing.assert_frame_equal(now[kept], then[kept], rtol=0.02, atol=0.02, check_dtype=False)
    lost = metrics(stored).keys() - metrics(Path("run")).keys()
    assert all(name.startswith("triage_") or name.endswith("_autoencoder") for name in lost)


@folders("v*/bundles/isic_lesion_vvl")
def test_a_stored_split_is_kept_whatever_the_seed(stored, command):
    shutil.copytree(stored, "run")
    chosen = ["--split", "test", "--seed", "5"]
    assert command(stored, "run", stored.name, "infer", "--output_dir", "run", *options(stored)[:2], *chosen) == 0
    assert list(table(Path("run"))["case_id"]) == list(table(stored)["case_id"])


@folders("v*/bundles/*")
def test_a_copy_of_a_bundles_configs_still_trains_and_infers(stored, command):
    bundle, output = f"inputs/{stored.name}", ["--output_dir", "run"]
    assert command(stored, "run", bundle, "all", *output, *options(stored), "--max_epochs", "1") == 0
    assert len(table(Path("run"))) == len(table(stored))
    assert command(stored, "run", bundle, "infer", *output, *options(stored)[:2], "--split", "val") == 0
    assert set(table(Path("run"))["status"]) == {"ok"}


@folders("v*/bundles/isic_lesion_vvl")
def test_a_comparison_keeps_its_columns(stored, command):
    then = pd.read_csv(stored.parent / "comparison.csv")
    shutil.copy(stored.parent / "comparison.csv", ".")
    plan = ["--methods", "plain", "--seeds", "1", "--corruptions", "none", "--output_dir", "."]
    assert command(stored, "compare", stored.name, *plan, *options(stored)) == 0
    assert set(then) <= set(pd.read_csv("comparison.csv"))


@pytest.mark.parametrize("name", ["models/uqmed.json", "models/calibration.json", "splits.json"])
def test_a_newer_format_is_refused_by_name(name, command):
    stored = HERE / "v1/bundles/isic_lesion_vvl"
    path = Path(shutil.copytree(stored, "run"), name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(SystemExit, match=f"{path.name} has format version 99.*Upgrade uqmed"):
        command(stored, "run", stored.name, "calibrate", "--output_dir", "run", *options(stored)[:2])
