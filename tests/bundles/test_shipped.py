import shutil

import nibabel as nib
import numpy as np
import pytest

import uqmed
from tests.cohorts import metrics, table, write_table
from uqmed.bundle_folders import BUNDLES
from uqmed.data import assign_splits, find_cases
from uqmed.model.folder import ModelFolder

pytestmark = pytest.mark.usefixtures("without_mlflow")


@pytest.mark.parametrize("bundle", ["mri_t1_t2_bayescap", "lidc_nodule_vvl", "isic_lesion_vvl"])
def test_the_shipped_weights_are_calibrated_on_fifty_patients(bundle):
    model = ModelFolder.read(BUNDLES / bundle / "models")
    thresholds = model.calibration.thresholds
    assert thresholds.patients >= 50 and thresholds.bounds and thresholds.triage and not thresholds.warnings
    assert not set(model.manifest.fitted_on) & set(model.manifest.calibrated_on)


def test_the_shipped_mri_model_keeps_its_figures_and_notices_another_scanner(run, real_data, tmp_path):
    found = metrics(run("mri_t1_t2_bayescap", "evaluate", real_data / "ixi", tmp_path / "usual"))
    assert found["psnr"] > 27 and found["ssim"] > 0.9 and found["correlation"] > 0.48
    assert 0.85 < found["foreground_z2"] < 1.15 and found["foreground_psnr"] > found["foreground_linear_psnr"] + 3
    other = run("mri_t1_t2_bayescap", "evaluate", real_data / "ixi_other_scanner", tmp_path / "other")
    assert (table(other)["shift_p"] <= 0.05).mean() > 0.7
    assert metrics(other)["shift_batch_p"] < 0.01 < found["shift_batch_p"]


def of_test_split(folder):
    return assign_splits(find_cases(folder, labelled=True), purpose="train", seed=0, saved=None).select("test")


def test_the_shipped_mri_model_objects_to_a_wrong_header_and_not_to_another_order_of_axes(real_data):
    pipeline = uqmed.Pipeline(bundle="mri_t1_t2_bayescap", device="cpu")
    for case in of_test_split(real_data / "ixi")[::10]:
        image = nib.load(case.images[0])
        usual, reordered = pipeline(image), pipeline(image.as_reoriented([[2, -1], [0, -1], [1, 1]]))
        assert usual.caveat == reordered.caveat == "" and usual.decision == reordered.decision
        flipped = pipeline(nib.Nifti1Image(image.get_fdata(), np.diag([1, -1, 1, 1]) @ image.affine))
        assert flipped.decision == "review" and "flipped along its front-back axis" in flipped.caveat


def test_the_shipped_isic_model_works_on_some_test_images(run, real_data, tmp_path):
    rows = [{"image": case.images[0], "label": case.labels[0]} for case in of_test_split(real_data / "isic")[::10]]
    found = metrics(run("isic_lesion_vvl", "evaluate", write_table(tmp_path, rows), tmp_path / "out"))
    assert found["dice"] > 0.7 and found["failure_expected_quality_auroc"] > 0.65


def test_the_shipped_lidc_model_works_on_some_test_nodules(run, real_data, tmp_path):
    for patient in sorted({case.patient_id for case in of_test_split(real_data / "lidc")})[::12]:
        shutil.copytree(real_data / "lidc" / patient, tmp_path / "in" / patient)
    out = run("lidc_nodule_vvl", "evaluate", tmp_path / "in", tmp_path / "out", split="all")
    assert metrics(out)["dice"] > 0.5 and set(table(out)["volume_unit"]) == {"pixels"}
    assert len(table(out)) == len([*tmp_path.glob("in/*/nodule-*")])
