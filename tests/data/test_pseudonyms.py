import stat
from pathlib import Path

from tests.data import folders
from uqmed.data import Pseudonyms, assign_splits, find_cases
from uqmed.io import DicomSeries

UID = "1.3.6.1.4.1.9.77"


def series(uid=UID, patient_id="MRN-4711"):
    return DicomSeries((Path(f"/export/Doe_Jane/{uid}/1.dcm"),), uid, patient_id, "CT")


def test_pseudonyms_last_from_run_to_run_in_a_private_file(tmp_path):
    first = Pseudonyms(path := tmp_path / "pseudonyms.json")
    assert (first.series(series()), first.patient(series())) == ("series-0001", "patient-0001")
    first.save()
    second = Pseudonyms(path)
    assert (second.series(series("1.2", "b")), second.patient(series("1.2", "b"))) == ("series-0002", "patient-0002")
    assert (second.series(series()), second.patient(series())) == ("series-0001", "patient-0001")
    assert "MRN-4711" in path.read_text() and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_data_without_dicom_leaves_no_file(tmp_path):
    Pseudonyms(tmp_path / "pseudonyms.json").save()
    assert not any(tmp_path.iterdir())


def test_series_without_a_patient_id_are_separate_patients():
    pseudonyms = Pseudonyms()
    assert pseudonyms.patient(series("1.1", " ")) != pseudonyms.patient(series("1.2", " "))


def test_messages_lose_paths_patient_ids_and_uids():
    pseudonyms = Pseudonyms()
    pseudonyms.series(series())
    text = f"{series().files[0]} of MRN-4711 in {UID} and 1.2.3.4.5.6."
    assert pseudonyms.scrub(text) == "file 1 (by name) of series-0001 of patient-0001 in series-0001 and <UID>."


def test_numbers_and_the_standards_uids_stay():
    pseudonyms = Pseudonyms()
    pseudonyms.series(series(patient_id="2"))
    text = "a gap of 2 mm, 2.5 mm apart, in 1.2.840.10008.1.2.4.70"
    assert pseudonyms.scrub(text) == text
    assert pseudonyms.scrub("PatientID 2") == "PatientID patient-0001"


def test_names_of_files_need_not_be_utf8(tmp_path):
    """Old Windows shares give Latin-1."""
    folders.series(tmp_path / "data" / "M\udcfcller")
    folders.picture(tmp_path / "data" / "M\udcfcller.png")
    pseudonyms = Pseudonyms(tmp_path / "pseudonyms.json")
    cohort = find_cases(tmp_path / "data", labelled=False, pseudonyms=pseudonyms)
    pseudonyms.save()
    assign_splits(cohort, purpose="adapt", seed=0, saved=tmp_path / "splits.json")
    assert [case.case_id for case in cohort.cases] == ["series-0001", "series-0002"]
    folders.picture(tmp_path / "plain" / "M\udcfcller.png")
    assert find_cases(tmp_path / "plain", labelled=False).cases[0].case_id == "M%FCller"
    assert "ller" not in pseudonyms.scrub(str(tmp_path / "data" / "M\udcfcller"))


def test_the_number_of_a_patient_who_was_taken_out_leaves_the_others_apart(tmp_path):
    (path := tmp_path / "pseudonyms.json").write_text('{"format_version": 1, "patients": {"b": "patient-0002"}}')
    assert Pseudonyms(path).patient(series()) == "patient-0003"
