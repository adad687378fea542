"""Other programs' folders are read as they are."""

import json

import numpy as np
import pytest

from tests.data import folders
from tests.data.test_layouts import described, touch
from tests.io.makers import write_nifti
from uqmed.data import find_cases
from uqmed.data.structures import find_structures, label_kind
from uqmed.errors import InputError
from uqmed.io import Limits

TRAINER = "results/nnUNetTrainer__nnUNetPlans__2d"


@pytest.fixture
def raw(tmp_path):
    for part, names in (("Tr", "ab"), ("Ts", "cd")):
        touch(tmp_path / "raw", *(f"images{part}/{name}_000{n}.nii" for name in names for n in (0, 1)))
        touch(tmp_path / "raw", *(f"labels{part}/{name}.nii" for name in names))
    return described(tmp_path / "raw", channel_names={"0": "T1", "1": "T2"}, labels={"background": 0, "liver": 1})


def paired(data, outputs, labelled=True):
    cases = find_cases(data, labelled=labelled, prediction_dir=outputs).cases
    return {case.case_id: " ".join(str(path.relative_to(outputs)) for path in case.predictions) for case in cases}


def test_outputs_pair_by_name_and_probabilities_come_first(raw, tmp_path):
    touch(tmp_path / "out", "c.nii", "c.npz", "c.pkl", "d.nii", "plans.json")
    assert paired(raw, tmp_path / "out") == {"c": "c.npz", "d": "d.nii"}
    cohort = find_cases(raw, labelled=True, prediction_dir=tmp_path / "out")
    assert [case.split for case in cohort.cases] == [None, None] and "prediction: 2 cases (a, b)" in cohort.notes[-1]


@pytest.mark.parametrize("named", ["", "imagesTs", "labelsTs"])
def test_nnunets_folders_need_no_description(raw, tmp_path, named):
    (raw / "dataset.json").unlink()
    touch(tmp_path / "out", "c.nii", "d.nii")
    first, _ = find_cases(raw / named, labelled=True, prediction_dir=tmp_path / "out").cases
    assert [path.name for path in first.sources] == ["c_0000.nii", "c_0001.nii", "c.nii", "c.nii"]


def test_modalities_in_a_plain_folder_are_one_case_where_the_outputs_name_says_so(tmp_path):
    touch(tmp_path / "new", "a_0000.nii", "a_0001.nii", "scan_0000.nii", "scan_0001.nii")
    touch(tmp_path / "out", "a.nii", "scan_0000.nii", "scan_0001.nii")
    cohort = find_cases(tmp_path / "new", labelled=False, prediction_dir=tmp_path / "out")
    images = [[path.stem for path in case.images] for case in cohort.cases]
    assert images == [["a_0000", "a_0001"], ["scan_0000"], ["scan_0001"]] and not cohort.notes


def test_masks_alone_need_no_table(tmp_path):
    touch(tmp_path, "raw/labelsTs/c.nii", "out/c.nii")
    for data, labelled in ((tmp_path / "raw", True), (tmp_path / "out", False)):
        (case,) = find_cases(data, labelled=labelled, prediction_dir=tmp_path / "out").cases
        assert not case.has_image and case.images == (tmp_path / "out/c.nii",) and bool(case.labels) == labelled


def test_a_results_folder_gives_each_folds_validation(raw, tmp_path):
    touch(tmp_path / TRAINER, "fold_0/validation/a.nii", "fold_1/validation/b.nii", "fold_all/validation/a.nii")
    touch(tmp_path / TRAINER, "fold_0/progress.png", "crossval_results_folds_0_1/a.nii")
    cohort = find_cases(raw, labelled=True, prediction_dir=tmp_path / "results")
    assert [case.prediction.parts[-3] for case in cohort.cases] == ["fold_0", "fold_1"] and cohort.is_cross_validation


def test_folds_lie_below_the_deployed_outputs(raw, tmp_path):
    touch(tmp_path / "out", "c.nii", "d.nii", "fold_0/c.nii", "fold_0/d.nii", "fold_1/c.nii")
    assert paired(raw, tmp_path / "out")["c"] == "c.nii fold_0/c.nii fold_1/c.nii"
    whole, lacking = find_cases(raw, labelled=True, prediction_dir=tmp_path / "out").cases
    assert whole.problem is None and "A fold has no output" in lacking.problem


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "is no folder"),
        (["x.nii"], r"No output in .* \(x\) is named after a case \(a, b"),
        (["c.nii", "c.nrrd"], "several outputs named 'c'"),
        (["fold_0/c.nii"], "only each fold's outputs"),
        (["fold_0/validation/a.nii", "fold_1/validation/a.nii"], "validation of several folds"),
        (["a__b/fold_0/x", "a__c/fold_0/x"], "several models"),
    ],
)
def test_outputs_that_cannot_be_paired_are_refused(raw, tmp_path, files, cause):
    touch(tmp_path / "out", *files)
    with pytest.raises(InputError, match=cause):
        paired(raw, tmp_path / "out")


def test_the_references_are_not_taken_for_predictions(raw):
    with pytest.raises(InputError, match="references themselves"):
        paired(raw, raw / "labelsTs")


def test_the_cases_that_nnunet_was_trained_on_are_left_out(raw, tmp_path):
    out = tmp_path / "out"
    touch(out, "a.nii", "b.nii", "predict_from_raw_data_args.json")
    (out / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1}, "numTraining": 900}))
    assert set(paired(raw, out)) == {"a", "b"}  # a model of other data

    (out / "dataset.json").write_text((raw / "dataset.json").read_text())
    with pytest.raises(InputError, match="its own training cases"):
        paired(raw, out)
    touch(out, "c.nii", "d.nii")
    cohort = find_cases(raw, labelled=True, prediction_dir=out)
    assert [(case.case_id, case.split) for case in cohort.cases] == [("c", None), ("d", None)]
    assert "trained on them: 2 cases" in cohort.notes[-1] and len(paired(raw, out, labelled=False)) == 4


def test_totalsegmentators_folders_are_labels_and_outputs(tmp_path):
    touch(tmp_path, "data/s1/ct.nii.gz", "data/s1/segmentations/liver.nii.gz", "out/s1/liver.nii.gz")
    assert paired(tmp_path / "data", tmp_path / "out") == {"s1": "s1"}
    (case,) = find_cases(tmp_path / "data", labelled=False, prediction_dir=tmp_path / "data").cases
    assert (case.images[0].name, case.prediction.name) == ("ct.nii.gz", "segmentations")


def test_a_bids_subject_is_a_patient_and_the_contrast_is_chosen(tmp_path):
    for scan in ("sub-a/ses-1/anat/sub-a_ses-1", "sub-a/ses-2/anat/sub-a_ses-2", "sub-b/anat/sub-b"):
        touch(tmp_path, f"{scan}_T1w.nii", f"{scan}_FLAIR.nii", f"derivatives/x/{scan}_T1w.nii")
    cases = find_cases(tmp_path, labelled=False, contrasts=["FLAIR"]).cases
    assert [case.patient_id for case in cases] == ["sub-a", "sub-a", "sub-b"]
    assert cases[2].images == (tmp_path / "sub-b/anat/sub-b_FLAIR.nii",)
    with pytest.raises(InputError, match=r"FLAIR, T1w\. Choose with --contrast"):
        find_cases(tmp_path, labelled=False)


def test_names_are_found_in_any_case_of_letters(raw):
    (raw / "dataset.json").rename(raw / "Dataset.JSON")
    assert find_cases(raw, labelled=True).cases[0].naming.names == ["liver"]
    (raw / "LABELS.json").write_text(json.dumps({"1": ["hepar", "liver"]}))
    assert find_cases(raw, labelled=True).cases[0].naming[0].names == ("hepar", "liver")


def test_many_values_with_gaps_are_structures_of_all_splits(tmp_path):
    blocks = np.kron(3 * np.arange(150, dtype=np.uint16).reshape(5, 5, 6), np.ones((3, 3, 3), np.uint16))
    for name, labels in (("a", blocks), ("b", np.where(blocks, blocks, np.uint16(65535)))):
        write_nifti(tmp_path / f"{name}.nii", labels, folders.AFFINE)
    folders.table(tmp_path, "image,label,split\na.nii,a.nii,train\nb.nii,b.nii,test\n")
    cases = find_cases(tmp_path, labelled=True).cases
    assert label_kind(cases, Limits()) == "mask"
    assert find_structures(cases, Limits()).values == [*range(3, 450, 3), 65535]


def test_outputs_for_training_cases_are_doubted_and_those_of_fold_all_refused(raw, tmp_path):
    touch(tmp_path, "copied/a.nii", "fold_0/validation/a.nii", "fold_all/validation/a.nii")
    for folder, is_doubted in (("copied", True), ("fold_0/validation", False)):
        notes = find_cases(raw, labelled=True, prediction_dir=tmp_path / folder).notes
        assert ("labelsTr gives 1 case" in notes[-1]) == is_doubted
    with pytest.raises(InputError, match="fold_all has learnt"):
        find_cases(raw, labelled=True, prediction_dir=tmp_path / "fold_all/validation")
