import json
from collections import Counter

import pytest

from tests.data import folders
from uqmed.data import find_cases, load_case
from uqmed.errors import InputError


def touch(folder, *names):
    """Listing reads no voxels, so empty files will do."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def described(folder, **content):
    (folder / "dataset.json").write_text(json.dumps(content))
    return folder


def summary(folder, labelled=True):
    return [
        (case.case_id, *(" ".join(path.name for path in paths) for paths in (case.images, case.labels)), case.split)
        for case in find_cases(folder, labelled=labelled).cases
    ]


def entry(name):
    return {"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"}


def test_decathlon_test_images_serve_inference_only(tmp_path):
    touch(tmp_path, "imagesTr/a.nii.gz", "labelsTr/a.nii.gz", "imagesTs/b.nii.gz", "imagesTr/._a.nii.gz")
    described(tmp_path, labels={"0": "none", "2": "tumour"}, training=[entry("a")], test=["./imagesTs/b.nii.gz"])
    assert summary(tmp_path) == [("a", "a.nii.gz", "a.nii.gz", None)]
    assert [row[0] for row in summary(tmp_path, labelled=False)] == ["a", "b"]
    assert find_cases(tmp_path, labelled=True).cases[0].naming.values == [2]


@pytest.mark.parametrize(
    "content",
    [
        {"modality": {"0": "T1", "1": "T2"}, "labels": {"0": "background", "1": "a"}, "training": [entry("a")]},
        {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "a": [1]}, "file_ending": ".nii.gz"},
    ],
)
def test_nnunet_channels_are_modalities(tmp_path, content):
    touch(tmp_path, "imagesTr/a_0000.nii.gz", "imagesTr/a_0001.nii.gz", "labelsTr/a.nii.gz")
    assert summary(described(tmp_path, **content)) == [("a", "a_0000.nii.gz a_0001.nii.gz", "a.nii.gz", None)]
    (tmp_path / "imagesTr/a_0001.nii.gz").unlink()
    (case,) = find_cases(tmp_path, labelled=True).cases
    assert "a_0001.nii.gz does not exist" in case.problem
    assert case.naming.names == ["a"]


def test_labelled_nnunet_test_images_are_the_test_split(tmp_path):
    touch(tmp_path, "imagesTr/a_0000.png", "labelsTr/a.png", "imagesTs/b_0000.png", "labelsTs/b.png")
    described(tmp_path, channel_names={"0": "grey"}, file_ending=".png")
    assert summary(tmp_path) == [("a", "a_0000.png", "a.png", "train"), ("b", "b_0000.png", "b.png", "test")]


def test_both_sides_of_a_hippocampus_scan_are_one_patient(tmp_path):
    described(tmp_path, training=[entry(f"hippocampus_{number:03d}") for number in (2, 3, 4)])
    patients = [case.patient_id for case in find_cases(tmp_path, labelled=True).cases]
    assert patients == ["subject_001", "subject_002", "subject_002"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"training": [', "not valid JSON"),
        ('{"training": [], "training": []}', "stands twice"),
        ("[]", "one JSON object"),
        ('{"training": [{"label": "a"}]}', "unusable entry 'training.0'"),
        ('{"training": [{"image": ""}]}', "empty or unprintable"),
        ('{"training": [], "labels": {"a": "b"}}', "needs a whole number"),
    ],
)
def test_a_faulty_description_is_refused(tmp_path, text, cause):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        find_cases(tmp_path, labelled=True)


def test_ixi_pairs_contrasts_and_names_subjects_that_lack_one(tmp_path):
    touch(tmp_path, *(f"IXI-{c}/IXI002-Guys-0828-{c}.nii.gz" for c in ("T1", "T2", "PD")))
    touch(tmp_path, "IXI-T1/IXI012-HH-1211-T1.nii.gz")
    cohort = find_cases(tmp_path, labelled=True)
    (case,) = cohort.cases
    assert (case.patient_id, case.site, case.labels[0].name) == ("IXI002", "Guys", "IXI002-Guys-0828-T2.nii.gz")
    assert "IXI012" in cohort.notes[0]
    assert len(summary(tmp_path, labelled=False)) == 2


@pytest.mark.parametrize(
    ("images", "masks", "split"),
    [
        ("ISIC-2017_Training_Data", "ISIC-2017_Training_Part1_GroundTruth", "train"),
        ("ISIC-2017_Test_v2_Data", "ISIC-2017_Test_v2_Part1_GroundTruth", "calibration"),
        ("ISIC2018_Task1-2_Validation_Input", "ISIC2018_Task1_Validation_GroundTruth", "calibration"),
    ],
)
def test_isic_pairs_images_with_masks_and_skips_the_rest(tmp_path, images, masks, split):
    touch(tmp_path / images, "ISIC_01.jpg", "ISIC_01_superpixels.png", "LICENSE.txt", "ISIC_02.jpg")
    touch(tmp_path / masks, "ISIC_01_segmentation.png")
    assert summary(tmp_path)[0] == ("ISIC_01", "ISIC_01.jpg", "ISIC_01_segmentation.png", split)
    cohort = find_cases(tmp_path, labelled=True)
    assert "no ISIC_02_segmentation.png" in cohort.cases[1].problem
    assert {path.name for path in cohort.skipped} == {"ISIC_01_superpixels.png", "LICENSE.txt"}


def test_lidc_patches_are_grouped_by_nodule_in_slice_order(tmp_path):
    nodule = tmp_path / "LIDC-IDRI-0001" / "nodule-0"
    for name in ("slice-10.png", "slice-9.png"):
        touch(nodule, f"images/{name}", *(f"mask-{rater}/{name}" for rater in range(4)))
    (nodule / "mask-2/slice-10.png").unlink()
    first, second = find_cases(tmp_path, labelled=True).cases
    assert (first.case_id, first.patient_id) == ("LIDC-IDRI-0001_nodule-0_slice-9", "LIDC-IDRI-0001")
    assert first.group == second.group and len(first.labels) == 4
    assert first.problem is None and "mask-2" in second.problem


def test_files_of_one_name_are_separate_cases(tmp_path):
    touch(tmp_path, "a/t1.nii.gz", "b/t1.nii.gz", "b/t2.nii", "b/t2.nrrd", "c.png")
    assert [row[0] for row in summary(tmp_path, labelled=False)] == ["a_t1", "b_t1", "t2_nii", "t2_nrrd", "c"]


def test_two_series_in_a_folder_are_two_cases_and_strays_none(tmp_path):
    folders.series(tmp_path, name="a{}.dcm")
    folders.series(tmp_path, name="b{}", modality="CT")
    strays = ["notes.xml", ".DS_Store", "._t1.nii.gz"]
    touch(tmp_path, *strays)
    cohort = find_cases(tmp_path, labelled=False)
    assert [(case.case_id, case.problem) for case in cohort.cases] == [("series-0001", None), ("series-0002", None)]
    assert {path.name for path in cohort.skipped} == set(strays)


def test_a_damaged_slice_is_the_problem_of_its_series(tmp_path):
    folders.series(tmp_path / "Secret_Sabine")[-1].write_bytes(b"")
    (case,) = find_cases(tmp_path, labelled=False).cases
    assert "damaged" in case.problem and "Secret" not in case.problem


def test_the_output_folder_is_not_searched(tmp_path):
    touch(tmp_path, "a.nii", "out/cases/a/prediction.nii.gz")
    assert [case.case_id for case in find_cases(tmp_path, labelled=False, exclude=tmp_path / "out").cases] == ["a"]
    with pytest.raises(InputError, match="is the output folder too"):
        find_cases(tmp_path, labelled=False, exclude=tmp_path)


def test_one_file_is_one_case(tmp_path):
    assert summary(folders.volume(tmp_path / "a.nii"), labelled=False) == [("a", "a.nii", "", None)]


@pytest.mark.parametrize(
    ("name", "labelled", "cause"),
    [("gone", False, "does not exist"), ("", False, "holds no cases"), ("", True, "no labelled data set")],
)
def test_a_folder_without_cases_is_refused(tmp_path, name, labelled, cause):
    with pytest.raises(InputError, match=cause):
        find_cases(tmp_path / name, labelled=labelled)


@pytest.mark.parametrize(
    ("name", "labels", "splits"),
    [
        ("ixi", "image", {"train": 275, "val": 35, "calibration": 50, "test": 55}),
        ("isic", "mask", {"train": 1700, "val": 450, "calibration": 158, "test": 140}),
        ("lidc", "mask", {None: 7916}),
        ("hippocampus", "mask", {None: 199}),
    ],
)
def test_real_data_sets(real_data, name, labels, splits):
    cases = find_cases(real_data / name, labelled=True).cases
    assert Counter(case.split for case in cases) == splits
    assert not any(case.problem for case in cases)
    loaded = load_case(cases[0], labels=labels if labels == "image" else cases[0].naming or folders.ONE)
    label = loaded.label if labels == "image" else folders.by_rater(loaded)
    assert label.shape[1:] == loaded.image.shape and label.any()
