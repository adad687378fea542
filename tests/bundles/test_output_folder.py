"""One output folder, day after day."""

import json
import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

from tests.cohorts import metrics, save, table, write_table
from tests.io.makers import make_affine, make_volume, write_dicom_series
from uqmed.cli import main

pytestmark = pytest.mark.usefixtures("without_figures")

BUNDLE = "mri_t1_t2_bayescap"


@pytest.fixture(autouse=True)
def _no_batch_is_void(monkeypatch):
    """The scans here are noise, so the words in their rows would depend on how many arrive together."""
    monkeypatch.setattr("uqmed.summary.guarantees.BATCH_LEVEL", -1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def infer(run, mri_run, tmp_path, out):
    return lambda data="in", **more: run(BUNDLE, "infer", tmp_path / data, out, **{"ckpt_dir": mri_run, **more})


@pytest.fixture
def scan(tmp_path):
    return lambda name, seed: save(tmp_path / name, np.random.default_rng(seed).random((12, 12, 1), np.float32))


@pytest.fixture
def series(tmp_path):
    def series(name, seed):
        write_dicom_series(tmp_path / name, make_volume((12, 12, 3), seed), make_affine(), PatientID=f"MRN77{seed}")
        return tmp_path / name

    return series


@pytest.fixture
def labelled(scan, tmp_path):
    rows = [{"image": scan(f"labelled/{name}.nii", ord(name)).name} for name in "ab"]
    return write_table(tmp_path / "labelled", [row | {"label": row["image"]} for row in rows])


@pytest.fixture(scope="module")
def recalibrated(run, mri_run, mri_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recalibrated")
    return run(BUNDLE, "calibrate", mri_data / "labelled", folder, ckpt_dir=mri_run, split="calibration", alpha=0.2)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def logged(run, experiment):
    client = MlflowClient(run.store)
    (found,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return found.data.params, {file.path for file in client.list_artifacts(found.info.run_id)}


def ids(folder):
    return table(folder)["case_id"].tolist()


def test_ids_stay_with_their_images_and_rows_accumulate(infer, scan, out, tmp_path, capsys):
    scan("in/p/t1.nii", 0)
    first, maps = table(infer()), contents(out / "cases")
    scan("in/q/t1.nii", 1)  # a namesake
    assert ids(infer()) == ["t1", "q_t1"]
    scan("tuesday/p/t1.nii", 2)  # the same relative path
    assert ids(infer("tuesday")) == ["t1", "q_t1", "t1-2"]
    assert "also holds 2 rows from earlier runs" in (out / "report.html").read_text()
    scan("tuesday/p/t1.nii", 3)  # the same path
    infer("tuesday")
    assert "keep their rows: t1 is now t1-3." in capsys.readouterr().out
    (tmp_path / "in").rename(tmp_path / "moved")
    rows = table(infer("moved"))
    assert rows["case_id"].tolist() == rows["patient_id"].tolist() == ["t1", "q_t1", "t1-2", "t1-3"]
    assert rows["model"].nunique() == 1 and rows["input"][3] == str(tmp_path / "tuesday/p/t1.nii")
    pd.testing.assert_frame_equal(rows[first.columns][:1], first, check_dtype=False)
    assert maps.items() <= contents(out / "cases").items()
    assert {f"cases/{path.name}" for path in (out / "cases").iterdir()} == set(rows["folder"])


def test_a_tables_case_id_is_not_shared_in_any_spelling(infer, scan, tmp_path):
    for seed, name in enumerate(["a", "a", "A"]):
        write_table(tmp_path / "in", [{"case_id": name, "patient_id": "p", "image": scan(f"{seed}.nii", seed)}])
        rows = table(infer())
    assert rows["case_id"].tolist() == ["a", "a-2", "A-3"] and set(rows["patient_id"]) == {"p"}


def test_an_unreadable_input_keeps_its_results(infer, scan, out):
    path = scan("in/a.nii", 0)
    first, maps = table(infer()), contents(out / "cases")
    path.write_text("damaged")
    with pytest.raises(SystemExit, match="1 case could not"):
        infer()
    assert table(out)["status"].tolist() == ["ok", "error"] and contents(out / "cases") == maps
    scan("in/a.nii", 0)
    assert table(infer())[first.columns].equals(first)


def test_what_the_user_changed_or_added_stays(infer, series, out):
    series("in/s", 0)
    folder = infer() / "cases/series-0001"
    own = [folder / "prediction.nii.gz", folder / "dicom/notes.txt", folder / "dicom/prediction/slice-0001.dcm"]
    for path in (*own, out / "report.html"):
        path.write_text("the user's")
    (folder / "upper.nii.gz").unlink()
    other_slice = (folder / "dicom/prediction/slice-0002.dcm").read_bytes()
    edited = table(out).assign(seen_by="Zoë", message="ask again", reason="looked at")
    pd.concat([edited, pd.DataFrame({"case_id": ["by hand"]})]).to_csv(out / "cases.csv", encoding="utf-8-sig")
    series("in/t", 1)
    rows = table(infer())
    assert [path.read_text() for path in (*own, out / "earlier/report.html")] == ["the user's"] * 4
    assert (folder / "upper.nii.gz").exists()
    assert (folder / "dicom/prediction/slice-0002.dcm").read_bytes() == other_slice
    assert rows["case_id"].tolist() == ["series-0001", "by hand", "series-0002"]
    assert (rows["seen_by"][0], rows["message"][0]) == ("Zoë", "ask again")
    assert table(out / "earlier")["reason"][0] == "looked at"  # the case was decided anew


def test_another_model_is_refused_until_asked_for(infer, scan, out, recalibrated):
    scan("in/a.nii", 0)
    first, maps = table(infer()), contents(out / "cases")
    with pytest.raises(SystemExit, match="another model.*--overwrite true"):
        infer(ckpt_dir=recalibrated)
    assert table(out).equals(first)
    scan("in/a.nii", 1)
    rows = table(infer(ckpt_dir=recalibrated, overwrite=True))
    assert rows["case_id"].tolist() == ["a-2"] and rows["model"][0] != first["model"][0]
    assert table(out / "earlier/infer-1").equals(first) and contents(out / "earlier/infer-1/cases") == maps


def test_evaluate_and_infer_share_a_folder(run, infer, labelled, out, mri_run, recalibrated):
    run(BUNDLE, "evaluate", labelled, out, ckpt_dir=mri_run, save_images=True)
    evaluation, psnr, labelled_maps = table(out), metrics(out)["psnr"], contents(out / "cases")
    rows = table(infer("labelled"))
    assert rows["case_id"].equals(evaluation["case_id"]) and not set(rows["folder"]) & set(evaluation["folder"])
    inferred = {path: path.read_bytes() for path in (*out.glob("cases/*~2/*"), out / "cases.csv", out / "report.html")}

    run(BUNDLE, "evaluate", labelled, out, ckpt_dir=recalibrated, save_images=True, experiment="shared folder")
    assert inferred == {path: path.read_bytes() for path in inferred}
    kept, new = out / "earlier/evaluate-1", pd.read_csv(out / "evaluation_cases.csv")
    assert (
        table(kept).equals(evaluation) and metrics(kept)["psnr"] == psnr and contents(kept / "cases") == labelled_maps
    )
    assert len(new) == 2 and new["model"][0] != evaluation["model"][0]
    assert all((out / folder / "label.nii.gz").exists() for folder in new["folder"])

    settings, files = logged(run, "shared folder")
    assert settings["alpha"] == "0.2" and {"failure_threshold", "seed", "width"} <= settings.keys()
    assert not {"max_epochs", "learning_rate", "batch_size", "amp"} & settings.keys()
    assert files == {"evaluation_cases.csv", "evaluation_report.html", "metrics.json"}


KILLED = """
import os, signal, sys
from uqmed import io
from uqmed.cli import main

def write_map(stem, *arguments, write=io.write_map):
    if (stem.parent.name, stem.name) == ("c", "lower"):
        os.kill(os.getpid(), signal.SIGKILL)
    return write(stem, *arguments)

io.write_map = write_map
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_table_and_maps_agree_after_a_kill_and_the_next_run_decides(
    run, infer, scan, out, mri_run, tmp_path, monkeypatch
):
    for name in "abcd":
        scan(f"in/{name}.nii", ord(name))
    places = {"dataset_dir": tmp_path / "in", "output_dir": out, "ckpt_dir": mri_run, "tracking_uri": run.store}
    words = ["run", BUNDLE, "infer", "--device=cpu", *(f"--{name}={value}" for name, value in places.items())]
    assert subprocess.run([sys.executable, "-c", KILLED, *words], capture_output=True).returncode == -9
    rows = table(out)
    assert {f"cases/{path.name}" for path in (out / "cases").iterdir()} == set(rows["folder"])
    assert len(contents(out / "cases")) == 4 * len(rows) and rows["reason"].str.contains("has not ended").all()

    tested = []

    def accept_all(reference, rows):
        tested.append([row["case_id"] for row in rows if not row.get("_settled")])
        accepted = {"decision": "accept", "reason": "Tested.", "_private": np.float32(1)}
        return [row if row.get("_settled") else row | accepted for row in rows], None

    monkeypatch.setattr("uqmed.summary.guarantees.tested_as_batch", accept_all)
    scan("tuesday/e.nii", 0)
    infer("tuesday")
    rows = table(infer())
    assert [sorted(batch) for batch in tested] == [list("abe"), list("cd")]
    assert set(rows["reason"]) == {"Tested."} and len(rows) == 5 and not rows.filter(regex="^_").size


def test_a_folder_of_the_first_release_loses_nothing(run, infer, scan, labelled, out, mri_run):
    columns = {"patient_id": "p", "status": "ok", "expected_quality": 30.5, "decision": "accept", "reason": "Good."}
    rows = {name: {"case_id": name, **columns, "folder": f"cases/{name}"} for name in ("monday", "a", "evaluated")}
    for name, row in rows.items():
        scan(f"out/cases/{name}/prediction.nii.gz", 0)
        (out / ".finished").mkdir(exist_ok=True)
        record = {"format_version": 1, "key": "", "files": {}, "row": row, "preview": None}
        (out / f".finished/{name}.json").write_text(json.dumps(record) if name != "evaluated" else "")
    (out / ".cases_are_results").touch()
    pd.DataFrame([rows["a"]]).to_csv(out / "cases.csv", index=False)
    pd.DataFrame([rows["evaluated"] | {"quality": 1}]).to_csv(out / "evaluation_cases.csv", index=False)
    maps = contents(out / "cases")

    found = table(infer("labelled"))
    assert found["case_id"].tolist() == ["a", "monday", "a-2", "b"] and found["model"][:2].isna().all()
    assert found.loc[0, list(columns)].to_dict() == columns and maps.items() <= contents(out / "cases").items()
    run(BUNDLE, "evaluate", labelled, out, ckpt_dir=mri_run)
    assert table(out).equals(found) and ids(out / "earlier/evaluate-1") == ["evaluated"]
    assert (out / "earlier/evaluate-1/cases/evaluated/prediction.nii.gz").exists()


def test_without_the_file_of_pseudonyms_no_name_is_given_twice(infer, series, out):
    series("in/b", 0)
    infer()
    (out / "pseudonyms.json").unlink()
    series("in/a", 1)
    rows = table(infer())
    assert rows["case_id"].tolist() == ["series-0001", "series-0002"]
    assert rows["patient_id"].tolist() == ["patient-0001", "patient-0002"]


@pytest.mark.parametrize("with_table", [False, True])
def test_files_beside_dicom_name_no_patient(run, infer, scan, series, out, tmp_path, capsys, with_table):
    series("in/quorvath/study/1", 0)
    files = [scan("in/quorvath/preview.nii", 0), scan("in/Xanthippe/preview.nii", 1), scan("in/Xanthippe.nii", 2)]
    files[1].write_text("damaged")
    if with_table:
        write_table(tmp_path / "in", [{"image": path} for path in files])
    with pytest.raises(SystemExit) as stop:
        infer(experiment=f"beside {with_table}")
    assert table(out)[["case_id", "patient_id"]].stack().str.fullmatch(r"(series|patient)-\d{4}").all()
    main(["check", str(tmp_path / "in")])
    (out / "pseudonyms.json").unlink()
    said = f"{list(contents(out))} {capsys.readouterr()} {stop.value} {logged(run, f'beside {with_table}')[0]}"
    written = b"".join(contents(out).values()) + said.encode()
    assert b"quorvath" not in written and b"Xanthippe" not in written


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize("closed", ["file", "folder"])
def test_dicom_objects_are_no_more_readable_than_their_source(infer, series, closed):
    source = series("in/s", 0)
    (next(source.iterdir()) if closed == "file" else source).chmod(0o700)
    folder = infer() / "cases/series-0001/dicom"
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.rglob("*")))


def test_a_copied_folder_goes_on_where_it_was(run, infer, scan, mri_run, tmp_path, capsys):
    scan("in/a.nii", 0)
    copy = shutil.copytree(infer(), tmp_path / "copy", copy_function=shutil.copy)
    assert ids(run(BUNDLE, "infer", tmp_path / "in", copy, ckpt_dir=mri_run)) == ["a"]
    assert "1 case was complete" in capsys.readouterr().out and not (copy / "earlier").exists()
