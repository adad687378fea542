"""Drift and the audit, from a service's folder to the page, the alarm and a new calibration."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from mlflow import MlflowClient

from tests.cohorts import save, table
from tests.report.conftest import browser  # noqa: F401
from tests.service.makers import patient, write_mask
from uqmed.cli import main
from uqmed.data import Case
from uqmed.model.folder import ModelFolder
from uqmed.service.audit_inputs import keep_inputs
from uqmed.service.corrections import Corrections
from uqmed.service.monitor import assess_folder
from uqmed.structures import Structures


@pytest.fixture
def monitor(run, tmp_path, monkeypatch):
    monkeypatch.setattr("uqmed.service.monitor._POINTS_A_CURVE", 4)

    def monitor(*words, status=0):
        assert main(["monitor", str(tmp_path / "out"), "--tracking_uri", run.store, *map(str, words)]) == status
        return json.loads((tmp_path / "out/monitor.json").read_text())

    return monitor


@pytest.fixture
def without_figures(without_figures, monkeypatch):
    monkeypatch.setattr("uqmed.service.monitor.figures", lambda status: [])


def test_drift_sends_cases_to_review_until_the_audited_ones_have_recalibrated_it(
    serving, run, masks_run, inbox, monitor, tmp_path, without_figures
):
    thick = np.diag([1, 1, 1.6, 1])  # another protocol

    def arrive(service, seeds, affine=None):
        for seed in seeds:
            save(inbox / f"p{seed:02d}.nii", patient(seed)[2], affine)
            save(tmp_path / f"labels/p{seed:02d}.nii.gz", patient(seed)[1], affine)
        return service.wait()

    with serving(audit_rate=0.3) as service:
        usual = arrive(service, range(12))
        assert usual.query("audit == 1")["decision"].eq("accept").any() and 0 < usual["audit"].sum() < 12
        assert not monitor()["drift_alarm"]
        arrive(service, range(12, 44), thick)
    with serving() as service:
        late = arrive(service, [44]).loc["p44"]
        assert (late["decision"], late["guarantee"]) == ("review", "void") and "drifted" in late["reason"]
    for path in inbox.iterdir():
        path.unlink()
    found = monitor("--corrections", tmp_path / "labels")
    assert found["drift_alarm"] and 12 < found["drift"]["alarm_at_patient"] <= 25
    audited = pd.read_csv(service.out / "audited/dataset.csv")
    assert len(audited) >= 19 and found["audit"]["not_drawn"] == 45 - found["audit"]["drawn"]

    new = run(
        "stored_predictions", "calibrate", service.out / "audited", tmp_path / "new", ckpt_dir=masks_run, split="all"
    )
    assert ModelFolder.read(new / "models").calibration.thresholds.patients == len(audited)
    with serving(ckpt_dir=new, overwrite=True) as service:
        assert arrive(service, [45], thick)["guarantee"].to_dict() == {"p45": "valid"}
    assert not monitor()["drift_alarm"] and len(table(service.out / "earlier/infer-1")) == 45


def test_corrections_are_judged_as_by_evaluate_and_bad_ones_raise_the_alarm(
    serve,
    run,
    masks_run,
    inbox,
    monitor,
    tmp_path,
    capsys,
    browser,  # noqa: F811
):
    service, labels = serve(audit_rate=1), tmp_path / "labels"
    for seed in range(8):
        write_mask(inbox / f"<b>{seed}.nii", seed)
    folders = service.wait()["folder"].str.removeprefix("cases/")
    for seed, name in enumerate(folders[:7]):
        save(labels / f"{name}.nii", np.roll(patient(seed)[1], 4, axis=0))
    save(labels / "nobody.nii", patient(0)[1])
    (labels / f"{folders.iloc[7]}.nii").write_text("damaged")
    found = monitor("--corrections", labels, "--experiment", "audit", status=1)
    said = capsys.readouterr().err
    assert "nobody.nii is named after no case" in said and "The correction of <b>7 cannot be used" in said
    assert found["audit_alarm"] and not found["drift_alarm"] and found["audit"]["due"] == ["<b>7"]

    rows = [
        {"prediction": inbox / f"{case}.nii", "label": labels / f"{name}.nii"} for case, name in folders[:7].items()
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "dataset.csv", index=False)
    evaluated = run("stored_predictions", "evaluate", tmp_path / "dataset.csv", tmp_path / "ev", ckpt_dir=masks_run)
    figures = json.loads((evaluated / "metrics.json").read_text())
    for name, promise in found["audit"]["promises"].items():
        assert promise["observed"] == pytest.approx(
            figures["triage_escape_rate" if name == "triage" else f"loss_{name}"]
        )
    assert found["audit"]["promises"]["triage"]["verdict"] == "broken"

    write_mask(inbox / "next.nii", 8)
    assert "audit has shown" in service.wait().loc["next", "reason"]
    client = MlflowClient(run.store)
    (logged,) = client.search_runs([client.get_experiment_by_name("audit").experiment_id])
    assert len(client.get_metric_history(logged.info.run_id, "monitor/audit_log10_evidence")) == 4

    page, requests = browser.new_page(), []
    page.on("request", lambda sent: requests.append(sent.url[:5]))
    page.goto((service.out / "monitor.html").as_uri())
    assert "Audit alarm" in page.inner_text("body") and "<b>7" in page.inner_text("body")
    assert page.evaluate("[...document.images].filter(one => one.naturalWidth).length") == 6
    assert set(requests) <= {"file:", "data:"}


def test_returning_only_the_bad_audits_raises_no_alarm_and_a_copy_runs_no_bundle(serve, inbox, tmp_path):
    service = serve(audit_rate=1)
    for seed in range(12):
        write_mask(inbox / f"p{seed:02d}.nii", seed)
        service.wait()
    save(tmp_path / "labels/p11.nii", np.roll(patient(11)[1], 4, axis=0))
    copy = shutil.copytree(service.out, tmp_path / "copy")
    status, _ = assess_folder(service.out, tmp_path / "labels")
    assert status.promises["outer"].observed > 0.5 and status.promises["outer"].upper_bound > 0.99
    assert status.audit_evidence.max() < 0
    with pytest.raises(ValueError, match="is a copy"):
        assess_folder(copy, tmp_path / "labels")


def test_daily_runs_of_infer_form_a_stream_too(run, masks_run, inbox, monitor, tmp_path, without_figures):
    with pytest.raises(SystemExit, match="holds no results"):
        main(["monitor", str(inbox)])
    for day, spacing in enumerate((1, 1.6)):
        for seed in range(10 * day, 10 * day + 10):
            save(inbox / f"p{seed}.nii", patient(seed)[2], np.diag([1, 1, spacing, 1]))
        run("stored_predictions", "infer", inbox, tmp_path / "out", ckpt_dir=masks_run, prediction_dir=inbox)
        found = monitor()
        assert (found["patients"], found["drift_alarm"]) == (10 * day + 10, bool(day))


def test_a_misnamed_correction_is_not_named_where_the_cases_have_pseudonyms(tmp_path):
    write_mask(tmp_path / "Zwicky_Heidrun.nii.gz", 0)
    (hidden,), (shown,) = (Corrections.find(tmp_path, {case: True}).problems for case in ("series-0001", "p1"))
    assert "Zwicky" not in hidden and "Zwicky" in shown


def test_corrections_must_say_that_they_share_the_predictions_other_values(serve, inbox, tmp_path):
    swapped, labels = np.array([0, 2, 1], np.uint8), tmp_path / "labels"
    (inbox / "labels.json").write_text(names := json.dumps({"2": "rind", "1": "core"}))
    save(inbox / "p.nii", swapped[patient(0)[2]])
    service = serve(audit_rate=1)
    service.wait()
    save(labels / "p.nii", patient(0)[1])
    for said in (None, {"1": "rind", "2": "core"}):
        if said:
            (labels / "labels.json").write_text(json.dumps(said))
        status, (problem,) = assess_folder(service.out, labels)
        assert '{"rind": [2], "core": [1]}' in problem and not status.audits.cases
    save(labels / "p.nii", swapped[patient(0)[1]])
    (labels / "labels.json").write_text(names)
    status, problems = assess_folder(service.out, labels)
    assert not problems and status.promises["outer"].observed < 0.1


def test_predictions_are_no_corrections_and_an_edited_table_is_kept(serve, inbox, monitor, tmp_path, without_figures):
    service = serve(audit_rate=1)
    for seed in range(5):
        write_mask(inbox / f"p{seed}.nii", seed)
        save(tmp_path / f"labels/p{seed}.nii", patient(seed)[1])
    service.wait()
    before = monitor("--corrections", tmp_path / "labels")["audit"]
    with pytest.raises(ValueError, match="correction equals its prediction"):
        assess_folder(service.out, inbox)
    assert monitor()["audit"] == before and not (service.out / "earlier").exists()
    (service.out / "audited/dataset.csv").write_text("my notes")
    monitor()
    assert (service.out / "earlier/audited/dataset.csv").read_text() == "my notes"


def test_an_audits_copies_take_no_patients_name_from_their_files(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(patient(0)[0]), image := tmp_path / "Zwicky.mhd")
    for name in ("rind", "Zwicky_body"):
        write_mask(tmp_path / f"masks/{name}.nii", 0)
    case, structures = Case("a", "a", (image,), prediction=tmp_path / "masks"), Structures.numbered(1, ["rind"])
    files = keep_inputs(case, kept := tmp_path / "kept", structures)["files"]
    assert not list(kept.rglob("*Zwicky*")) and (kept / files["prediction"] / "rind.nii").exists()
    assert (sitk.GetArrayFromImage(sitk.ReadImage(kept / files["image"])) == patient(0)[0]).all()
