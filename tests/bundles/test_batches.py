import gzip
import hashlib
import shutil

import nibabel as nib
import numpy as np
import pytest

from tests.cohorts import save, table, write_table
from uqmed.handlers import MapWriter

pytestmark = pytest.mark.usefixtures("without_figures", "without_mlflow")

BUNDLE = "mri_t1_t2_bayescap"


@pytest.fixture
def infer(run, mri_run, tmp_path):
    return lambda **settings: run(BUNDLE, "infer", tmp_path / "in", tmp_path / "out", ckpt_dir=mri_run, **settings)


def noise(seed, shape=(12, 12, 1)):
    return np.random.default_rng(seed).random(shape, np.float32)


def break_ten_cases(folder):
    whole = save(folder / "whole.nii", noise(0)).read_bytes()
    huge = nib.Nifti1Header()
    huge.set_data_shape((30_000, 30_000, 30_000))
    contents = {
        "empty.nii": b"",
        "text.nii.gz": b"a letter",
        "torn.nii": whole[:400],
        "torn_gzip.nii.gz": gzip.compress(whole)[:300],
        "huge.nii": huge.binaryblock + bytes(4),
        "fake.png": b"\x89PNG\r\n\x1a\n",
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    arrays = {"nan.nii": noise(1) * np.nan, "blank.nii": noise(1) * 0, "series.nii": noise(1, (12, 12, 2, 5))}
    return [*contents, *(save(folder / name, array).name for name, array in arrays.items()), "missing.nii"]


def test_ninety_good_cases_finish_beside_ten_broken_ones(infer, tmp_path):
    names = [save(tmp_path / f"in/{number:03}.nii", noise(number)).name for number in range(90)]
    names[40:40] = break_ten_cases(tmp_path / "in")
    write_table(tmp_path / "in", [{"image": name} for name in names])
    inputs = {path: hashlib.sha256(path.read_bytes()).digest() for path in (tmp_path / "in").iterdir()}
    with pytest.raises(SystemExit, match="10 cases could not be processed"):
        infer()
    rows = table(tmp_path / "out")
    errors = rows[rows["status"] == "error"]
    assert len(rows) == 100 and errors["message"].nunique() == 10 and (errors["decision"] == "review").all()
    assert {path.parent.name for path in (tmp_path / "out/cases").glob("*/upper.nii.gz")} == {
        f"{n:03}" for n in range(90)
    }
    assert inputs == {path: hashlib.sha256(path.read_bytes()).digest() for path in (tmp_path / "in").iterdir()}


def test_a_rerun_computes_only_what_is_missing_or_has_changed(infer, run, mri_run, tmp_path, monkeypatch):
    monkeypatch.setattr("uqmed.summary.guarantees.BATCH_LEVEL", -1)  # a void row names its own batch's p-value
    monkeypatch.setattr("uqmed.results.folder._WAIT_PER_SECOND_OF_WRITING", 0)  # or a slow disk delays the last maps
    for name in "abcde":
        save(tmp_path / f"in/{name}.nii", noise(ord(name)))
    written, add = [], MapWriter.add

    def add_until_killed(writer, case):
        if written == list("abcd"):
            written.clear()
            raise KeyboardInterrupt
        written.append(case.sample.case_id)
        add(writer, case)

    monkeypatch.setattr(MapWriter, "add", add_until_killed)
    with pytest.raises(SystemExit, match="Interrupted"):
        infer()
    save(tmp_path / "in/b.nii", noise(0))
    (tmp_path / "out/cases/c/lower.nii.gz").unlink()
    resumed = table(infer())
    assert written == ["b-2", "c", "e"]
    fresh = run(BUNDLE, "infer", tmp_path / "in", tmp_path / "fresh", ckpt_dir=mri_run)
    same = table(fresh).query("case_id != 'b'").set_index("case_id")
    assert resumed.set_index("case_id").loc[same.index, same.columns].equals(same)
    written[:] = ["-"]
    infer(write_dicom=False)
    assert written == ["-", "a", "b-2", "c", "d", "e"]


def test_a_folder_named_cases_that_holds_the_users_files_is_left_alone(run, mri_run, tmp_path):
    label = save(tmp_path / "cases/a/label.nii.gz", noise(0))
    for image, words in ((label, "where results go"), (save(tmp_path / "a.nii", noise(1)), "did not write")):
        with pytest.raises(SystemExit, match=words):
            run(BUNDLE, "infer", write_table(tmp_path, [{"case_id": "a", "image": image}]), tmp_path, ckpt_dir=mri_run)
    assert list(label.parent.iterdir()) == [label]


def test_names_stay_text_and_inside_the_output_folder(infer, tmp_path):
    names = ["=1+1", "../x", "..", "<script>alert(1)</script>", "a/b", "a_b", "CON", "é" * 200, "Scan", "scan"]
    rows = [{"case_id": name, "image": save(tmp_path / f"in/{n}.nii", noise(n)).name} for n, name in enumerate(names)]
    write_table(tmp_path / "in", rows)
    out = infer()
    assert table(out)["case_id"].tolist() == ["'=1+1", *names[1:]]
    assert table(out)["folder"].str.lower().is_unique
    assert len(list(tmp_path.rglob("prediction.*"))) == len(list(out.glob("cases/*/prediction.*"))) == len(names)
    assert "<script>alert" not in (out / "report.html").read_text()


def test_results_inside_the_data_folder_are_not_taken_for_scans(run, mri_run, mri_data, tmp_path):
    shutil.copytree(mri_data / "new", tmp_path / "in")
    for _ in range(2):
        out = run(BUNDLE, "infer", tmp_path / "in", tmp_path / "in/results", ckpt_dir=mri_run)
    assert len(table(out)) == 6
