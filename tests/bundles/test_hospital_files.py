import shutil

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from tests.cohorts import read_map, table, write_table
from tests.io.makers import make_affine, make_volume, write_dicom_series, write_nifti
from uqmed.model.folder import ModelFolder

MRI = "mri_t1_t2_bayescap"
SECRETS = {"PatientName": "Quorvath^Zelda", "PatientBirthDate": "19310207", "InstitutionName": "Saint Xanthippe"}


def leaks(folder, secrets):
    """DICOM objects have to name their patient, and the file of pseudonyms is there to map them back."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".dcm")
    contents = {path.name: path.read_bytes() for path in files if path.name != "pseudonyms.json"}
    return [(name, secret) for name, content in contents.items() for secret in secrets if secret.encode() in content]


def test_no_identifier_reaches_logs_tables_reports_models_or_mlflow(run, mri_run, tmp_path, capsys):
    rows, secrets = [], ["Quorvath", "19310207", "Xanthippe", "MRN77"]
    for number in range(3):
        folder = tmp_path / f"Quorvath/Quorvath_Zelda_{number}/MRN77{number}"
        write_dicom_series(
            folder, make_volume((12, 12, 4), number), make_affine(), PatientID=f"MRN77{number}", **SECRETS
        )
        header = pydicom.dcmread(folder / "001.dcm")
        secrets += [header.SeriesInstanceUID, header.StudyInstanceUID, header.SOPInstanceUID]
        rows.append({"image": folder, "label": folder})
    (folder / "001.dcm").unlink()
    out, options = tmp_path / "out", {"tracking_uri": None, "ckpt_dir": mri_run}
    with pytest.raises(SystemExit, match="gap") as inferring:
        run(MRI, "infer", tmp_path / "Quorvath", out, **options)
    assert table(out)["patient_id"].tolist() == ["patient-0001", "patient-0002", "patient-0003"]
    assert leaks(out, secrets) == []
    with pytest.raises(SystemExit) as calibrating:
        run(MRI, "calibrate", write_table(tmp_path / "in", rows), out, **options)
    assert "gap" in str(calibrating.value)
    run(MRI, "calibrate", write_table(tmp_path / "in", rows[:2]), out, **options)
    assert ModelFolder.read(out / "models").calibration.thresholds.patients == 2
    assert leaks(out, secrets) == [] and "MRN770" in (out / "pseudonyms.json").read_text()
    said = f"{capsys.readouterr()} {inferring.value} {calibrating.value}"
    assert [secret for secret in secrets if secret in said] == []


def test_a_series_gives_what_its_nifti_gives_and_dicom_objects_too(run, mri_run, tmp_path):
    volume, affine = make_volume((14, 12, 5)), make_affine(spacing=(2, 2, 3))
    write_dicom_series(tmp_path / "in/series", volume, affine)
    write_nifti(tmp_path / "in/file.nii.gz", volume, affine)
    out = run(MRI, "infer", tmp_path / "in", tmp_path / "out", ckpt_dir=mri_run)
    first, second = (nib.as_closest_canonical(nib.load(path)) for path in out.glob("cases/*/prediction.nii.gz"))
    assert np.allclose(first.get_fdata(), second.get_fdata(), atol=1e-4) and np.allclose(
        first.affine, second.affine, atol=1e-3
    )
    (folder,) = out.glob("cases/*/dicom")
    assert sorted(path.name for path in folder.iterdir()) == ["prediction", "uncertainty.dcm"]
    assert "Synthetic T2" in pydicom.dcmread(next((folder / "prediction").iterdir())).SeriesDescription


def test_the_synthetic_series_of_a_real_scan_lies_on_it(run, real_data, tmp_path):
    def series(folder):
        return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder), sitk.sitkFloat32)

    out = run(MRI, "infer", real_data / "mr_dicom", tmp_path)
    source = series(
        next(
            path for path in (real_data / "mr_dicom").rglob("*") if path.is_file() and pydicom.misc.is_dicom(path)
        ).parent
    )
    derived, written = (
        series(out / "cases/series-0001/dicom/prediction"),
        sitk.ReadImage(out / "cases/series-0001/prediction.nii.gz"),
    )
    assert derived.IsSameImageGeometryAs(source, 1e-3, 1e-4)
    assert np.allclose(*(sitk.GetArrayFromImage(sitk.DICOMOrient(image)) for image in (derived, written)), atol=1e-3)


def test_a_ct_and_a_position_give_the_nodule_that_the_readers_outlined(run, real_data, tmp_path):
    outlined = run(
        "lidc_nodule_vvl", "evaluate", real_data / "lidc_dicom", tmp_path / "slices", split="all", save_images=True
    )
    labels = [nib.load(path) for path in outlined.glob("cases/*/label.nii.gz")]
    points = np.concatenate(
        [nib.affines.apply_affine(label.affine, np.argwhere(label.get_fdata())) for label in labels]
    )
    series = shutil.copytree(
        next((real_data / "lidc_dicom").rglob("*.dcm")).parent,
        tmp_path / "in/ct",
        ignore=shutil.ignore_patterns("*.xml"),
    )
    x, y, z = points.mean(0) * [-1, -1, 1]
    rows = [{"case_id": "nodule", "image": series, "x_mm": x, "y_mm": y, "z_mm": z}]
    out = run("lidc_nodule_vvl", "infer", write_table(tmp_path / "in", rows), tmp_path / "out")

    image = nib.load(out / "cases/nodule/prediction.nii.gz")
    mask, truth = image.get_fdata() > 0, np.zeros(image.shape, bool)
    truth[tuple(nib.affines.apply_affine(np.linalg.inv(image.affine), points).round().astype(int).T)] = True
    assert sorted(mask.shape) == [48, 512, 512] and 2 * (mask & truth).sum() / (mask.sum() + truth.sum()) > 0.7
    (row,) = table(out).itertuples()
    assert row.volume == pytest.approx(mask.sum() * 0.703125**2 * 2.5)
    assert (row.decision, row.guarantee) == (
        "accept",
        "valid",
    )
    true_diameter = np.cbrt(6 / np.pi * truth.sum() * 0.703125**2 * 2.5)
    assert row.diameter_lower_mm < min(row.diameter_mm, true_diameter) and true_diameter < row.diameter_upper_mm
    for name in ("prediction", "lower", "upper"):
        assert (
            highdicom.seg.segread(out / f"cases/nodule/dicom/{name}.dcm").pixel_array.sum()
            == read_map(out, "nodule", name).sum()
        )

    (tmp_path / "in/dataset.csv").unlink()
    with pytest.raises(SystemExit, match="x_mm, y_mm and z_mm"):
        run("lidc_nodule_vvl", "infer", tmp_path / "in", tmp_path / "whole")
