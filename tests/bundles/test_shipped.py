import pytest

from tests.cohorts import metrics, table, write_table
from uqmed.bundle_folders import BUNDLES
from uqmed.data import assign_splits, find_cases
from uqmed.model.folder import ModelFolder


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


@pytest.mark.parametrize(
    ("bundle", "name", "step", "floor"), [("lidc_nodule_vvl", "lidc", 20, 0.5), ("isic_lesion_vvl", "isic", 10, 0.7)]
)
def test_the_shipped_segmentation_models_work_on_some_test_cases(run, real_data, tmp_path, bundle, name, step, floor):
    cases = assign_splits(find_cases(real_data / name, labelled=True), purpose="train", seed=0, saved=None).select(
        "test"
    )
    rows = [
        {"case_id": case.case_id, "patient_id": case.patient_id, "image": case.images[0], "group": case.group}
        | {f"label_{rater}": path for rater, path in enumerate(case.labels, start=1)}
        for case in cases[::step]
    ]
    found = metrics(run(bundle, "evaluate", write_table(tmp_path, rows), tmp_path / "out"))
    assert found["dice"] > floor and found["failure_expected_quality_auroc"] > 0.65
    assert ("group_failure_expected_quality_auroc" in found) == (name == "lidc")
