"""Files that arrive in a watched folder."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest
from mlflow import MlflowClient

from tests.cohorts import read_map, save, table, write_table
from tests.service.makers import eventually, free_port, patient, write_mask
from uqmed.cli import main
from uqmed.errors import InputError
from uqmed.results import live
from uqmed.results.table import Table
from uqmed.service import intake, worker
from uqmed.workflow.failures import stopped_with_a_message

MRI = "mri_t1_t2_bayescap"


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _without_figures(monkeypatch):
    monkeypatch.setattr("uqmed.report.page.plots", lambda findings: ())
    monkeypatch.setattr("uqmed.workflow.stages.write_figures", lambda folder, findings: ())


def assert_same_table(served, inferred, name="cases.csv", keys=("case_id",)):
    first, second = (pd.read_csv(one / name).set_index(list(keys)).sort_index() for one in (served, inferred))
    pd.testing.assert_frame_equal(first.drop(columns=["arrived", "audit"], errors="ignore"), second, check_like=True)


def test_a_network_gives_the_rows_and_maps_of_infer(serve, run, mri_run, mri_data, inbox, tmp_path):
    service = serve(MRI, ckpt_dir=mri_run)
    for name in table_of(mri_data)["image"][-3:]:
        shutil.copy(mri_data / "labelled" / name, inbox)
    rows = service.wait()
    inferred = run(MRI, "infer", inbox, tmp_path / "inferred", ckpt_dir=mri_run)
    assert_same_table(service.out, inferred)
    assert len(rows) == 3
    assert all((read_map(service.out, one, "upper") == read_map(inferred, one, "upper")).all() for one in rows.index)


def table_of(mri_data):
    return pd.read_csv(mri_data / "labelled/dataset.csv")


def test_stored_masks_give_the_rows_of_infer_which_then_passes_over_them(serving, run, masks_run, inbox, capsys):
    with serving() as service:
        for seed in range(4):
            write_mask(inbox / f"p{seed}.nii.gz", seed)
            assert len(service.wait()) == seed + 1
    settings = {"ckpt_dir": masks_run, "prediction_dir": inbox}
    inferred = run("stored_predictions", "infer", inbox, inbox.parent / "inferred", **settings)
    assert_same_table(service.out, inferred)
    assert_same_table(service.out, inferred, "structures.csv", ("case_id", "structure"))
    before = service.rows
    assert "accept" in set(before["decision"])
    run("stored_predictions", "infer", inbox, service.out, **settings)
    assert "4 cases were complete" in capsys.readouterr().out and service.rows.equals(before)


def test_a_half_copied_file_ends_with_one_good_row(serve, inbox, tmp_path):
    service, content = serve(), write_mask(tmp_path / "whole.nii", 0).read_bytes()
    (inbox / "a.nii").write_bytes(content[:400])
    assert service.wait(1).empty
    (inbox / "a.nii").write_bytes(content[:900])
    assert service.wait(1).empty
    assert service.wait().loc["a", ["status", "decision"]].tolist() == ["error", "review"]
    (inbox / "a.nii").write_bytes(content)
    assert service.wait()[["status", "folder"]].to_numpy().tolist() == [["ok", "cases/a"]]


def test_a_file_that_changes_while_it_is_computed_gives_only_its_last_content(serve, inbox, monkeypatch):
    def observe(*arguments, real=worker.observe):
        monkeypatch.setattr(worker, "observe", real)
        write_mask(inbox / "a.nii", 1)
        return real(*arguments)

    service = serve()
    monkeypatch.setattr(worker, "observe", observe)
    write_mask(inbox / "a.nii", 0)
    assert service.wait().empty
    assert service.wait().index.tolist() == ["a"]
    assert (read_map(service.out, "a", "prediction") == patient(1)[2]).all()


def test_a_repeat_keeps_its_row_and_another_image_under_its_name_gets_a_new_one(serve, mri_run, mri_data, inbox):
    service, scans = serve(MRI, ckpt_dir=mri_run), [mri_data / "labelled" / one for one in table_of(mri_data)["image"]]
    for folder in ("monday", "again", "tuesday"):
        (inbox / folder).mkdir()
    shutil.copy(scans[0], inbox / "monday/t1.nii.gz")
    first = service.wait()
    shutil.copy(scans[0], inbox / "monday/t1.nii.gz")
    shutil.copy(scans[0], inbox / "again/t1.nii.gz")
    for stray in ("notes.txt", ".hidden.nii.gz", "next.nii.gz.part"):
        (inbox / stray).write_text("no scan")
    assert service.wait().equals(first)
    shutil.copy(scans[1], inbox / "tuesday/t1.nii.gz")
    assert service.wait().index.tolist() == ["t1", "tuesday_t1"]
    shutil.rmtree(inbox / "monday")
    assert len(service.wait()) == 2


def test_an_image_waits_for_its_own_prediction(serve, inbox, predictions):
    service = serve(prediction_dir=predictions)
    for name in "ab":
        save(inbox / f"{name}.nii", patient(ord(name))[0])
    assert service.wait(60).empty
    write_mask(predictions / "a.nii.gz", 0)
    assert service.wait()["status"].to_dict() == {"a": "ok"}
    assert "No stored prediction" in service.wait(3600).loc["b", "message"]
    write_mask(predictions / "b.nii.gz", 1)
    save(inbox / "a.nii", patient(2)[0])  # the next patient, beside the last one's prediction
    assert service.wait(60)["status"].to_dict() == {"a": "ok", "b": "ok"}
    write_mask(predictions / "a.nii.gz", 2)
    assert service.wait().index.tolist() == ["a", "a-2", "b"]
    assert (read_map(service.out, "a-2", "prediction") == patient(2)[2]).all()


@pytest.mark.parametrize("mask_is_first", [False, True])
def test_namesakes_get_no_prediction_that_may_be_the_others(serve, inbox, predictions, mask_is_first):
    service = serve(prediction_dir=predictions)
    for seed, day in enumerate(("mon", "tue")):
        save(inbox / day / "p.nii", patient(seed)[0])
    assert mask_is_first or service.wait().empty
    write_mask(predictions / "p.nii", 1)
    assert service.wait()["message"].str.contains("fits several images").tolist() == [True, True]


def test_a_label_map_in_a_folder_is_not_taken_for_an_empty_prediction(serve, inbox):
    write_mask(inbox / "p/seg.nii", 0)
    assert "named after a structure (rind, core)" in serve().wait()["message"].item()


def test_a_folder_of_masks_that_goes_on_after_a_pause_keeps_one_row(serve, inbox):
    service, prediction = serve(), patient(0)[2]
    save(inbox / "p/rind.nii", (prediction == 1).astype("uint8"))
    assert service.wait()["decision"].tolist() == ["review"]
    save(inbox / "p/core.nii", (prediction == 2).astype("uint8"))
    assert service.wait()[["decision", "replaces"]].to_numpy().tolist() == [["accept", "earlier/replaced/p"]]
    assert pd.read_csv(service.out / "structures.csv")["status"].tolist() == ["found", "found"]


def test_a_table_names_its_cases_and_may_grow(serve, inbox):
    service = serve()
    rows = [{"case_id": f"c{n}", "patient_id": "p", "prediction": write_mask(inbox / f"t/{n}.nii", n)} for n in (0, 1)]
    write_table(inbox / "t", [rows[0], rows[0]])
    assert "stands 2 times" in service.wait()["message"].item()
    write_table(inbox / "t", rows[:1])
    assert service.wait().index.tolist() == ["c0"]
    write_table(inbox / "t", rows)
    assert (
        service.wait()["patient_id"].to_dict() == {"c0": "p", "c1": "p"} and service.service.intake.counts.total() == 3
    )


def test_an_error_row_that_was_withdrawn_gives_its_id_to_one_image_alone(serve, inbox):
    service, rows = serve(), [{"case_id": "c", "prediction": inbox / "a.nii"}]
    (inbox / "a.nii").write_text("damaged")
    for listed in (rows, rows * 2):
        write_table(inbox, listed)
        service.wait()
    write_table(inbox, rows)
    for seed in (0, 1):
        write_mask(inbox / "a.nii", seed)
        found = service.wait()
    assert found["status"].to_dict() == {"c": "ok", "c-2": "ok"}


def test_new_rows_are_appended_and_an_edited_table_loses_nothing(serve, inbox, monkeypatch):
    service = serve()
    write_mask(inbox / "a.nii", 0)
    service.wait()
    opened = table(service.out)
    with monkeypatch.context() as patched:
        patched.setattr(Table, "__init__", None)
        write_mask(inbox / "b.nii", 1)
        service.wait()
    opened.assign(seen_by="Zoë").to_csv(service.out / "cases.csv", index=False)
    write_mask(inbox / "c.nii", 2)
    assert service.wait()["seen_by"].fillna("").to_dict() == {"a": "Zoë", "b": "", "c": ""}


def test_a_kill_at_any_step_loses_and_doubles_nothing(serving, inbox, monkeypatch):
    def torn(path, lines, real=live.append):
        real(path, lines[:3] if path.name == "cases.csv" else lines)
        if path.name == "cases.csv":
            raise Killed

    def killed(*arguments):
        raise Killed

    steps = [(worker, "observe", killed), (live, "move_in", killed), (live, "append", torn)]
    steps.append((intake.Intake, "_concluded", killed))
    for number, step in enumerate(steps):
        with pytest.raises(Killed), serving() as service, monkeypatch.context() as patched:
            write_mask(inbox / f"before{number}.nii", number)
            service.wait()
            patched.setattr(*step)
            write_mask(inbox / f"cut{number}.nii", 10 + number)
            service.wait()
    with serving() as service:
        rows = service.wait()
    assert rows.index.tolist() == sorted(path.stem for path in inbox.iterdir()) and set(rows["status"]) == {"ok"}
    assert sorted(path.name for path in (service.out / "cases").iterdir()) == rows.index.tolist()
    assert len(pd.read_csv(service.out / "structures.csv")) == 16 and service.service.worker.stream.patients == 8


def test_a_case_that_keeps_killing_the_service_gets_an_error_row(serve, inbox, monkeypatch):
    service = serve()
    write_mask(inbox / "a.nii", 0)
    with monkeypatch.context() as patched:
        patched.setattr(worker, "observe", lambda *_: sys.exit())
        patched.setattr("pathlib.Path.unlink", lambda *_, **__: None)  # a killed process clears nothing away
        for _ in range(3):
            with pytest.raises(SystemExit):
                service.wait()
    assert "killed 3 times" in service.wait()["message"].item()


def test_a_full_disk_stops_it_with_one_message_and_the_case_is_not_lost(serving, inbox, monkeypatch, caplog):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_mask(inbox / "a.nii", 0)
    with pytest.raises(SystemExit, match="^Error: Cannot write .*No space left on device. Free some space[^\n]*$"):  # noqa: SIM117
        with stopped_with_a_message(), serving() as service:
            monkeypatch.setattr("uqmed.io.maps.write_nifti", full)
            service.wait()
    monkeypatch.setattr("uqmed.io.maps.write_nifti", sys.modules["uqmed.io.nifti"].write_nifti)
    assert service.rows.empty and not [record for record in caplog.records if record.levelname != "INFO"]
    with serving() as service:
        assert service.wait()["status"].tolist() == ["ok"]


def test_a_full_disk_under_mlflows_store_adds_no_line_to_a_runs_message(run, mri_run, mri_data, tmp_path, capfd):
    import sqlite3

    from sqlalchemy.orm import Session

    def commit(session):
        raise sqlite3.OperationalError("database or disk is full")

    def fill_up(*arguments, **options):
        patched.setattr(Session, "commit", commit)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patched, pytest.raises(SystemExit, match="No space left on device"):
        patched.setattr("uqmed.io.maps.write_nifti", fill_up)
        run(MRI, "infer", mri_data / "labelled" / table_of(mri_data)["image"][0], tmp_path, ckpt_dir=mri_run)
    assert "".join(capfd.readouterr()).splitlines()[-1] == "Stage infer, on cpu."


def test_a_dead_mlflow_server_stops_no_case(serving, run, inbox, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    (tmp_path / "out").mkdir()
    shutil.copy(run.store.removeprefix("sqlite:///"), tmp_path / "out")  # as making one takes seconds
    write_mask(inbox / "a.nii", 0)
    with serving(tracking_uri=f"http://127.0.0.1:{free_port()}", experiment="dead") as service:
        assert service.wait()["status"].tolist() == ["ok"]
    assert caplog.text.count("The job goes on") == 1
    client = MlflowClient(f"sqlite:///{service.out / 'mlflow.db'}")
    (kept,) = client.search_runs([client.get_experiment_by_name("dead").experiment_id])
    assert kept.info.status == "FINISHED" and kept.data.metrics["serve/accept"] + kept.data.metrics["serve/review"] == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset_dir": "no such folder"}, "is no folder"),
        ({"setle": 1}, "Unknown setting --setle"),
        ({"audit_rate": 2}, "audit_rate"),
        ({"dicom_port": 11112}, "--prediction_dir"),
        ({"dicom_port": 11112, "dicom_host": "0.0.0.0"}, "--dicom_callers"),
        ({"dicom_callers": "PACS"}, "IP address"),
        ({"dicom_destination": "pacs:104"}, "TITLE@HOST:PORT"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_opened(serve, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        serve(**settings)
    assert not (tmp_path / "out").exists()


def test_the_command_names_an_unknown_bundle(capsys):
    assert main(["serve", "brain", "--dataset_dir", "."]) == 1 and MRI in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_serves_until_sigterm(run, masks_run, inbox, tmp_path):
    places = {"dataset_dir": inbox, "output_dir": tmp_path / "out", "ckpt_dir": masks_run, "tracking_uri": run.store}
    words = ["serve", "stored_predictions", "--settle=0.1", *(f"--{name}={value}" for name, value in places.items())]
    with subprocess.Popen([sys.executable, "-m", "uqmed", *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Watching") for line in process.stdout)
            write_mask(inbox / "a.nii", 0)
            eventually((tmp_path / "out/cases.csv").exists)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "Stopped after 1 case" in process.stdout.read()
    assert process.returncode == 0 and table(tmp_path / "out")["case_id"].tolist() == ["a"]
