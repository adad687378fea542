"""What users stored with a release opens, whole, in every later one. ``freeze.py`` wrote each folder ``v…``."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import uqmed
from tests.cohorts import metrics, table
from tests.promises.models import network_for, network_of_two_modalities, outputs
from tests.service.makers import eventually, write_mask
from tests.wrapping.bundles import FORMS, write_bundle
from uqmed.cli import main
from uqmed.data import Pseudonyms
from uqmed.io import DicomSeries
from uqmed.model.folder import ModelFolder
from uqmed.service.service import Service

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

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


@folders("v*/orientation")
def test_a_saved_model_still_knows_how_its_images_lie(stored):
    model, images = uqmed.load(stored, network_for("segmentation")), torch.from_numpy(np.load(stored / "images.npy"))
    reasons = model.predict(torch.cat([images, images.flip(3)])).reason
    assert ["orientation" in reason for reason in reasons] == [False] * 4 + [True] * 4
    assert model.calibration.structure_model.atlas.alignment[0, 0] > 0.5


@folders("v*/modalities")
def test_a_saved_model_still_knows_how_its_modalities_agree(stored):
    model, images = uqmed.load(stored, network_of_two_modalities()), torch.from_numpy(np.load(stored / "images.npy"))
    mixed = torch.cat([images[:, :1], images[:, 1:].roll(1, 0)], dim=1)
    reasons = model.predict(torch.cat([images, mixed])).reason
    assert ["of one patient" in reason for reason in reasons] == [False] * 4 + [True] * 4


@folders("v*/bundles/*")
def test_a_stored_run_keeps_its_results(stored, command):
    shutil.copytree(stored, "run")
    bundle, is_first = stored.name, stored.parents[1].name == "v1"
    if not is_first:  # a table without its records would count as the user's own
        Path("run/cases.csv").unlink()
    if bundle == "wrapped":  # which has to be made again
        assert main(["wrap", str(write_bundle(Path("theirs").absolute(), FORMS["pictures"])), bundle]) == 0
    assert command(stored, "run", bundle, "evaluate", "--output_dir", "run", *options(stored)[:2]) == 0

    then, now = table(stored), table(Path("run"))
    if is_first:
        assert set(now["decision"]) == {"review"} and now["reason"].str.contains("Recalibrate").all()
    else:
        assert (now["decision"] == then["decision"]).mean() > 0.8  # one may lie at a threshold
    # A stored p-value hung on the last bit where a case had set it, and there ties now count.
    assert (now["shift_p"] - then["shift_p"]).between(-1e-6 if is_first else -0.101, 0.101).all()
    kept = then.columns.difference(["message", "reason", "format_version", "decision", "failed"])
    kept = kept[~kept.str.startswith("shift_p")]
    pd.testing.assert_frame_equal(now[kept], then[kept], rtol=0.02, atol=0.02, check_dtype=False)
    lost = metrics(stored).keys() - metrics(Path("run")).keys()
    assert all(name.startswith("triage_") or name.endswith("_autoencoder") for name in lost)


@folders("v1/bundles/isic_lesion_vvl")
def test_a_stored_split_is_kept_whatever_the_seed(stored, command):
    shutil.copytree(stored, "run")
    chosen = ["--split", "test", "--seed", "5"]
    assert command(stored, "run", stored.name, "infer", "--output_dir", "run", *options(stored)[:2], *chosen) == 0
    assert list(table(Path("run"))["case_id"]) == list(table(stored)["case_id"])


@folders("v1/bundles/isic_lesion_vvl")
def test_an_old_copy_of_a_bundle_says_how_to_make_it_again(stored, command):
    with pytest.raises(SystemExit, match="`uqmed new` or `uqmed wrap`.*opens unchanged"):
        command(stored, "run", f"inputs/{stored.name}", "infer", *options(stored)[:2])


@folders("v1/bundles/isic_lesion_vvl")
def test_recalibrating_as_the_changelog_says_keeps_the_settings_and_gives_triage(stored, command):
    places = ["--ckpt_dir", str(stored / "models"), "--output_dir", "new", *options(stored)[:2]]
    assert command(stored, "run", stored.name, "calibrate", *places) == 0
    thresholds = ModelFolder.read(Path("new/models")).calibration.thresholds
    assert thresholds.guarantee.alpha == 0.2 and thresholds.triage.rule.failure_threshold == 0.7


@pytest.mark.parametrize("archive", sorted(HERE.glob("v*/results.zip")), ids=lambda path: path.parent.name)
def test_stored_output_folders_go_on_with_their_rows_and_their_audit(archive, run, tmp_path):
    then, now = tmp_path / "then", tmp_path / "now"
    for folder in (then, now):
        shutil.unpack_archive(archive, folder)
    listed = now / "data/dataset.csv"  # the user's own table, which names the files where they were then
    listed.write_text(re.sub(r"[^,]*/results/data/", "", listed.read_text()))
    run("stored_predictions", "evaluate", now / "data", now / "run")
    for name in ("structures.csv", "lesions.csv"):
        before, after = (pd.read_csv(folder / "run" / name) for folder in (then, now))
        numbers = before.select_dtypes("number").columns.difference(["format_version"])
        pd.testing.assert_frame_equal(after[numbers], before[numbers], rtol=1e-3, atol=1e-4)
    assert main(["cohort", str(now / "out"), "--labelled", str(now / "run")]) == 0
    assert np.allclose(*(pd.read_csv(folder / "out/cohort.csv")["mean"] for folder in (then, now)), rtol=1e-3)

    write_mask(now / "inbox/later.nii", 99)
    places = {"dataset_dir": str(now / "inbox"), "output_dir": str(now / "out"), "ckpt_dir": str(now / "run")}
    with Service("stored_predictions", **places, settle=0.1, tracking_uri=run.store).running() as service:
        eventually(lambda: not service.step() and "later" in set(table(now / "out")["case_id"]))
    assert (now / "out/cases.csv").read_text().startswith((then / "out/cases.csv").read_text())
    assert len(table(now / "out")) == len(table(then / "out")) + 1
    assert main(["monitor", str(now / "out"), "--tracking_uri", run.store]) == 0
    before, after = (json.loads((folder / "out/monitor.json").read_text()) for folder in (then, now))
    assert after["audit"]["corrected"] == before["audit"]["corrected"] > 0


def test_stored_pseudonyms_keep_their_names(tmp_path):
    names = Pseudonyms(shutil.copy(HERE / "v1/pseudonyms.json", tmp_path / "pseudonyms.json"))
    known, new = (DicomSeries((Path("a"),), uid, patient, "MR") for uid, patient in (("1.2.4", "B"), ("1.2.5", "C")))
    found = [name(series) for series in (new, known) for name in (names.patient, names.series)]
    assert found == ["patient-0003", "series-0003", "patient-0002", "series-0002"]


@folders("v*/python/segmentation-last_layer")
def test_a_stored_onnx_file_gives_what_its_model_folder_gives(stored):
    session = pytest.importorskip("onnxruntime").InferenceSession(stored.parents[1] / "model.onnx")
    image = np.load(stored.parent / "expected.npz")["images"][:1]
    result = uqmed.load(stored, network_for("segmentation")).predict(image)
    names = ["prediction", "uncertainty", "lower", "upper"]
    for name, maps in zip(names, session.run(names, {"image": image}), strict=True):
        assert np.isclose(maps, getattr(result, name), atol=1e-4).mean() > 0.995, name


@folders("v2/bundles/isic_lesion_vvl")
def test_a_comparison_keeps_its_columns(stored, command):
    then = {name for path in HERE.glob("v*/bundles/comparison.csv") for name in pd.read_csv(path)}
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
