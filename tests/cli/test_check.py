import json
import subprocess
import sys

import numpy as np
import pytest

from tests.data import folders
from tests.data.folders import AFFINE, box, table
from tests.io.makers import PATIENT, make_volume, write_nifti
from uqmed.cli.check import check
from uqmed.io import Limits


@pytest.fixture
def run(capsys):
    def status_and_text(*arguments):
        status = check(*arguments)
        printed = capsys.readouterr()
        return status, " ".join((printed.out + printed.err).split())

    return status_and_text


def test_a_sound_folder_is_described(tmp_path, run):
    for name in "abc":
        folders.volume(tmp_path / f"{name}.nii")
    folders.mask(tmp_path / "m.nii", 2)
    rows = "a.nii,m.nii,p,train\nb.nii,m.nii,p,train\nc.nii,m.nii,q,test\n"
    status, text = run(table(tmp_path, "image,label,patient_id,split\n" + rows))
    assert status == 0
    for fact in (
        "Cases 3 (a, b, c) Patients 2 (p, q)",
        "train: 2 cases of 1 patient test: 1 case of 1 patient",
        "Sizes 7×6×5 (3 cases)",
        "0.8×1.1×2 (3 cases)",
        "Structure Values Has it Unannotated Each patient 2 2 2 0 ##",
        "too few to fit a model",
        "No problems found.",
    ):
        assert fact in text


def test_every_problem_is_listed_at_once(tmp_path, run):
    for name, seed in zip("abcdef", (1, 1, 2, 3, 4, 5), strict=True):
        folders.volume(tmp_path / f"{name}.nii", seed)
    folders.mask(tmp_path / "m.nii")
    write_nifti(tmp_path / "small.nii", np.zeros((2, 2, 2), np.uint8), AFFINE)
    (tmp_path / "cut.nii").write_bytes((tmp_path / "a.nii").read_bytes()[:400])
    rows = ["a,m,p,train", "b,m,q,test", "c,small,r,train", "d,m,r,val", "e,m,s,trian", "cut,m,t,val", "f,gone,u,val"]
    lines = [row.replace(",", ".nii,", 2) for row in rows]
    status, text = run(table(tmp_path, "\n".join(["image,label,patient_id,split", *lines])))
    assert status == 1
    for cause in ("a (train), b (test)", "2×2×2", "'r' is in train and val", "'trian'", "truncated", "gone.nii"):
        assert cause in text


def test_labels_that_are_images_have_no_values(tmp_path, run):
    folders.volume(tmp_path / "t1.nii")
    write_nifti(tmp_path / "t2.nii", make_volume() / 7, AFFINE)
    status, text = run(table(tmp_path, "image,label\nt1.nii,t2.nii\n"))
    assert status == 0 and "images, for regression" in text and "Structure" not in text


def test_a_label_that_is_not_declared_is_a_problem(tmp_path, run):
    folders.volume(tmp_path / "imagesTr/a_0000.nii")
    folders.mask(tmp_path / "labelsTr/a.nii", 3)
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": {"liver": 1}}))
    status, text = run(tmp_path)
    assert status == 1 and "label value 3, which is no structure" in text


def test_unlabelled_images_with_strays_and_a_duplicate(tmp_path, run):
    folders.picture(tmp_path / "a.png", seed=1)
    folders.picture(tmp_path / "b.tif", seed=1)
    (tmp_path / "notes.txt").touch()
    status, text = run(tmp_path)
    assert status == 0
    assert "Skipped files 1 (notes.txt)" in text and "a, b are the same image" in text and "only infer" in text


def test_labels_without_any_of_the_structures_are_a_problem(tmp_path, run):
    folders.volume(tmp_path / "a.nii")
    folders.mask(tmp_path / "masks/Leber.nii")
    (tmp_path / "labels.json").write_text('{"1": "hepar"}')
    status, text = run(table(tmp_path, "image,label\na.nii,masks\n"))
    assert status == 1 and "The references have Leber, and none of the structures (hepar)" in text


def test_images_with_other_modalities_are_a_problem(tmp_path, run):
    folders.volume(tmp_path / "a.nii")
    write_nifti(tmp_path / "b.nii", make_volume((7, 6, 5, 2)), AFFINE)
    status, text = run(tmp_path)
    assert status == 1 and "have 1, 2 channels" in text


def test_predictions_for_dicom_appear_only_under_pseudonyms(tmp_path, capsys):
    folders.series(tmp_path / "in/Secret_Sabine")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/Secret_Sabine.nii").touch()
    assert check(tmp_path / "in", prediction_dir=tmp_path / "out") == 1
    text = capsys.readouterr().out
    assert "the prediction of series-0001" in text and "Secret" not in text


@pytest.mark.parametrize("column", ["label", "prediction"])
def test_files_that_are_all_damaged_are_each_named(tmp_path, run, column):
    for name in "ab":
        folders.volume(tmp_path / f"{name}.nii")
        (tmp_path / f"{name}_torn.nii").touch()
    status, text = run(table(tmp_path, f"image,{column}\na.nii,a_torn.nii\nb.nii,b_torn.nii\n"))
    assert status == 1 and "a_torn" in text and "b_torn" in text and "2 problems" in text


def test_limits_apply(tmp_path, run):
    folders.volume(tmp_path / "a.nii")
    status, text = run(tmp_path, Limits(max_voxels=10))
    assert status == 1 and "--max_voxels" in text


def test_a_missing_folder_is_a_problem(tmp_path, run):
    status, text = run(tmp_path / "gone")
    assert status == 1 and "does not exist" in text


def test_names_are_printed_as_text(tmp_path, run):
    folders.volume(tmp_path / "[bold red]a:smile:.nii")
    folders.volume(tmp_path / "b\x1b[2J.nii")
    assert r"([bold red]a:smile:, b\x1b[2J)" in run(tmp_path)[1]


def test_dicom_appears_only_under_pseudonyms(tmp_path, run):
    patient = tmp_path / "Secret^Sabine"
    folders.series(patient / "T1")[2].unlink()
    folders.series(patient / "T2")
    (patient / f"{PATIENT['PatientID']}.pdf").touch()
    status, text = run(tmp_path)
    assert status == 1 and "series-0001: " in text and "gap" in text and "1 .pdf" in text
    assert "secret" not in text.lower() and "1.2.826" not in text


def test_lidc_outlines_are_masks(tmp_path, run):
    folders.lidc_series(tmp_path, [[[box(1, 60, 70), box(2, 60, 70)]]] * 2)
    status, text = run(tmp_path)
    assert status == 0 and "128×128×1 (2 cases)" in text and "Labels masks" in text and "Each patient 1 1 1 0 #" in text


def test_medmnist_files_are_read(tmp_path, run):
    images = make_volume((4, 8, 8, 3)).astype(np.uint8)
    parts = {"train": [0, 1], "val": [2], "test": [3, 0]}
    arrays = {f"{split}_images": images[rows] for split, rows in parts.items()}
    arrays |= {f"{split}_labels": np.array(rows)[:, None] for split, rows in parts.items()}
    np.savez_compressed(tmp_path / "derma.npz", **arrays)
    status, text = run(tmp_path)
    assert status == 1 and "derma_train_0 (train), derma_test_1 (test)" in text
    assert "Sizes 8×8 (5 cases) Channels 3" in text and "Label values 0 (2 cases), 1 (1 case)" in text


def test_no_deep_learning_library_is_imported(tmp_path):
    folders.series(tmp_path)
    code = (
        "import pathlib, sys; from uqmed.cli.check import check; "
        "sys.exit(check(pathlib.Path(sys.argv[1])) or 'torch' in sys.modules or 'monai' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], check=False).returncode == 0


def test_doubts_are_listed_with_their_cases(tmp_path, run, caplog):
    for seed, name in enumerate("ab"):
        write_nifti(tmp_path / f"{name}.nii", make_volume(seed=seed), None)
    status, text = run(tmp_path)
    assert status == 0 and "Doubts - a, b: The image's file states no orientation" in text and not caplog.text
