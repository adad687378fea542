"""From folders of named structures to tables, maps and DICOM objects, through the commands."""

import json
import os
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
import pytest

import uqmed
from tests.cohorts import blob, read_map, save, table, write_table
from tests.io import makers
from uqmed.cli import main
from uqmed.io import read_image

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

BUNDLE, SHAPE = "stored_predictions", (12, 12, 8)
LABELS = {"background": 0, "kidney": 7, "cyst": 500}
VALUES = np.array([0, 7, 500], np.uint16)
IMAGE, TRUTH = blob(SHAPE, np.random.default_rng(99), classes=3)


def structures(folder):
    return pd.read_csv(folder / "structures.csv").set_index(["case_id", "structure"])


def write_nnunet(folder, labels, count, reference=VALUES.take, prediction=VALUES.take):
    rng = np.random.default_rng(count)
    for number in range(count):
        image, label = blob(SHAPE, rng, classes=3)
        save(folder / f"raw/imagesTs/c{number}_0000.nii", image)
        save(folder / f"raw/labelsTs/c{number}.nii", reference(label))
        save(folder / f"outputs/c{number}.nii", prediction(label))
    (folder / "raw/dataset.json").write_text(json.dumps({"channel_names": {"0": "CT"}, "labels": labels}))
    return folder / "raw"


def checked(capsys, *arguments):
    capsys.readouterr()
    return main(["check", *map(str, arguments)]), " ".join(capsys.readouterr().out.split())


@pytest.fixture(scope="module")
def base(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nnunet")
    raw = write_nnunet(folder, LABELS, 8, prediction=lambda label: VALUES[np.roll(label, 1, 0)])
    return run(BUNDLE, "all", raw, folder / "run", prediction_dir=folder / "outputs", save_images=True)


def test_nnunets_folders_give_a_report_and_maps_with_their_values(base, capsys):
    assert "kidney" in (base / "report.html").read_text()
    for (case_id, name), dice in structures(base)["dice"].items():
        truth, stored = (
            nib.load(base.parent / kind / f"{case_id}.nii").get_fdata() for kind in ("raw/labelsTs", "outputs")
        )
        first, second = truth == LABELS[name], stored == LABELS[name]
        assert dice == pytest.approx(2 * (first & second).sum() / (first.sum() + second.sum()))
        assert np.array_equal(read_map(base, case_id, "prediction"), stored)
    status, text = checked(capsys, base.parent / "raw", "--prediction_dir", base.parent / "outputs")
    assert status == 0 and "kidney 7 8 0 ######## cyst 500 8 0 ########" in text


def test_hospital_files_are_matched_by_name_and_written_with_names(run, base, tmp_path, capsys):
    rows = []
    for case_id, masks in {
        "swapped": {"Cyst": TRUTH == 2, "BODY": TRUTH >= 0, "KIDNEY": TRUTH == 1},
        "nested": {"kidney": TRUTH > 0, "cyst": TRUTH == 2},
        "partial": {"Cyst": TRUTH == 2},
    }.items():
        series = tmp_path / case_id
        makers.write_dicom_series(series, (IMAGE * 50 + len(rows)).astype(np.int16), np.eye(4), PatientID=case_id)
        pixels = np.stack([mask.T for mask in masks.values()], -1)
        label = makers.write_seg(tmp_path / f"{case_id}.dcm", read_image(series), pixels, names=[*masks])
        stored = VALUES[TRUTH.clip(max=1) if case_id == "nested" else TRUTH]
        rows.append(
            {
                "case_id": case_id,
                "image": series,
                "label": label,
                "prediction": save(tmp_path / f"{case_id}.nii", stored),
            }
        )
    data = write_table(tmp_path / "in", rows)
    status, text = checked(capsys, data)
    assert status == 1 and "while the predictions hold numbers (7, 500)" in text and "labels.json" in text
    (data / "labels.json").write_text(json.dumps(LABELS))
    status, text = checked(capsys, data)
    assert status == 0 and "kidney 7 2 1 ##? cyst 500 3 0 #m#" in text

    out = run(BUNDLE, "evaluate", data, tmp_path / "out", ckpt_dir=base, save_images=True, write_rtstruct=True)
    found = structures(out)
    assert found["dice"].fillna(-1).tolist() == [1, 1, 1, 0, -1, 1]
    decisions = found["decision"]["swapped"].tolist()
    segments = pydicom.dcmread(out / "cases/swapped/dicom/prediction.dcm").SegmentSequence
    assert [(one.SegmentLabel, one.SegmentDescription) for one in segments] == [
        *zip(("kidney", "cyst"), decisions, strict=True)
    ]
    for name in ("prediction.dcm", "rtstruct.dcm"):
        written = makers.read_mask(
            out / "cases/swapped/dicom" / name, read_image(tmp_path / "swapped"), ["kidney", "cyst"]
        )
        assert np.array_equal(written, TRUTH)


def test_ignored_voxels_count_nowhere(run, base, tmp_path):
    is_ignored = np.arange(SHAPE[2]) % 2 == 0
    raw = write_nnunet(
        tmp_path,
        LABELS | {"ignore": 501},
        2,
        reference=lambda label: np.where(is_ignored, np.uint16(501), VALUES[label]),
        prediction=lambda label: VALUES[np.where(is_ignored, 1, label)],
    )
    out = run(BUNDLE, "evaluate", raw, tmp_path / "out", ckpt_dir=base, prediction_dir=tmp_path / "outputs")
    assert structures(out)["dice"].tolist() == [1] * 4


def test_regions_and_their_sigmoids_overlap(run, tmp_path):
    raw = write_nnunet(tmp_path, {"background": 0, "kidney": [7, 500], "cyst": 500}, 6)
    for path in [*(tmp_path / "outputs").iterdir()]:
        labels = nib.load(path).get_fdata().T
        np.savez(path.with_suffix(".npz"), probabilities=np.where([labels > 0, labels == 500], 0.9, 0.01))
    options = {"prediction_dir": tmp_path / "outputs", "lesions": "cyst", "save_images": True}
    found = structures(out := run(BUNDLE, "all", raw, tmp_path / "out", **options))
    case_id = table(out)["case_id"][0]
    stored = nib.load(tmp_path / f"outputs/{case_id}.nii").get_fdata()
    assert (found["dice"] == 1).all() and np.array_equal(read_map(out, case_id, "prediction"), stored)
    assert found["volume"][case_id].tolist() == [(stored > 0).sum(), (stored == 500).sum()]
    assert set(pd.read_csv(out / "lesions.csv")["structure"]) == {"cyst"}


def test_many_structures_get_a_probability_each_on_request(run, tmp_path):
    blocks = np.kron(40 * np.arange(12, dtype=np.uint16).reshape(2, 3, 2), np.ones((4, 4, 4), np.uint16))
    paths = [save(tmp_path / f"m{number}.nii", np.roll(blocks, number, 0)) for number in range(4)]
    data = write_table(tmp_path, [{"label": paths[0], "prediction": path} for path in paths])
    out = run(BUNDLE, "all", data, tmp_path / "out", save_images=True, write_probability=True)
    case_id = table(out)["case_id"][0]
    assert np.array_equal(read_map(out, case_id, "prediction"), nib.load(tmp_path / f"{case_id}.nii").get_fdata())
    written = {path.name for path in (out / "cases" / case_id / "probability").iterdir()}
    assert written == {f"{value}.nii.gz" for value in range(40, 480, 40)}


def write_mask_folders(folder, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        label = blob(SHAPE, rng, classes=3)[1]
        for name, value in (("kidney", 1), ("cyst", 2)):
            for kind, spelling in (("label", name), ("prediction", name.upper())):
                save(folder / f"{kind}{number}/{spelling}.nii", (label == value).astype(np.uint8))


def test_folders_of_masks_need_no_image_and_may_be_selected_from(run, tmp_path):
    write_mask_folders(tmp_path, 5)
    data = write_table(tmp_path, [{"label": f"label{n}", "prediction": f"prediction{n}"} for n in range(5)])
    found = structures(out := run(BUNDLE, "all", data, tmp_path / "out", structures="cyst"))
    assert set(found.index.get_level_values("structure")) == {"CYST"} and (found["dice"] == 1).all()
    result = uqmed.Pipeline(out / "models", device="cpu")(prediction=tmp_path / "prediction0")
    assert result.structures["volume"].tolist() == [nib.load(tmp_path / "label0/cyst.nii").get_fdata().sum()]


def test_references_that_all_go_by_other_names_are_refused(run, base, tmp_path):
    save(tmp_path / "masks/Niere.nii", TRUTH.clip(max=1))
    files = {"image": save(tmp_path / "a.nii", IMAGE), "prediction": save(tmp_path / "p.nii", VALUES[TRUTH])}
    with pytest.raises(SystemExit, match=r"have Niere, and none of the structures \(kidney, cyst\)"):
        run(BUNDLE, "evaluate", write_table(tmp_path, [files | {"label": "masks"}]), tmp_path / "out", ckpt_dir=base)


def test_structures_in_the_columns_of_raters_are_refused(run, tmp_path, capsys):
    write_mask_folders(tmp_path, 2)
    rows = [
        {"label_1": f"label{n}/kidney.nii", "label_2": f"label{n}/cyst.nii", "prediction": f"label{n}/cyst.nii"}
        for n in range(2)
    ]
    with pytest.raises(SystemExit, match=r"share no voxel in any case.* Give their folder"):
        run(BUNDLE, "all", write_table(tmp_path, rows), tmp_path / "out")
    status, text = checked(capsys, tmp_path)
    assert status == 1 and "share no voxel" in text


def test_check_opens_every_prediction(tmp_path, capsys):
    raw = write_nnunet(tmp_path, LABELS, 3)
    save(tmp_path / "outputs/c1.nii", VALUES[TRUTH][1:])
    save(tmp_path / "outputs/c2.nii", TRUTH)
    status, text = checked(capsys, raw, "--prediction_dir", tmp_path / "outputs")
    assert status == 1 and "c1.nii has the size 11×12×8" in text and "c2.nii holds the label value 1, 2" in text


def test_check_needs_no_more_than_ascii_of_a_terminal(tmp_path):
    save(tmp_path / "é.nii", IMAGE)
    command, environment = (
        [sys.executable, "-m", "uqmed", "check", tmp_path],
        os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert b"12x12x8" in subprocess.run(command, env=environment, capture_output=True, check=True).stdout


def test_a_pipeline_takes_a_stored_prediction_as_a_path_or_an_image(base):
    pipeline, case_id = uqmed.Pipeline(base / "models", device="cpu"), table(base)["case_id"][0]
    paths = base.parent / f"raw/imagesTs/{case_id}_0000.nii", base.parent / f"outputs/{case_id}.nii"
    for image, prediction in (paths, map(nib.load, paths)):
        result = pipeline(image, prediction=prediction)
        assert np.array_equal(result.prediction.get_fdata(), nib.load(paths[1]).get_fdata())
        assert np.allclose(result.uncertainty.get_fdata(), read_map(base, case_id, "uncertainty"))
        assert result.structures["structure"].tolist() == ["kidney", "cyst"]
    with pytest.raises(uqmed.InputError, match="prediction="):
        pipeline(paths[0])
