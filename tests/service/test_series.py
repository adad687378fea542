"""DICOM series that arrive slice by slice."""

import shutil

import numpy as np
import pandas as pd
import pytest

from tests.cohorts import save
from tests.io.makers import change_tags, write_multi_frame
from tests.service.makers import patient, write_series
from uqmed.service.completeness import completeness

NAME = "Quorvath"


@pytest.fixture
def deliver(inbox, predictions, tmp_path):
    """Copies some slices of one series to the inbox. Another program predicts on all up to the last of them."""

    def deliver(part, folder=NAME, predicted=None, **tags):
        if not (source := tmp_path / "source").exists():
            write_series(source, 0, **tags)
        save(predictions / f"{NAME}.nii", patient(0)[2][..., : predicted or part.stop])
        (inbox / folder).mkdir(parents=True, exist_ok=True)
        return [shutil.copy(path, inbox / folder) for path in sorted(source.iterdir())[part]]

    return deliver


def test_a_series_that_states_its_count_is_accepted_only_whole(serve, deliver, predictions, caplog):
    caplog.set_level("INFO", "uqmed")
    service = serve(prediction_dir=predictions, series_complete_after=20, audit_rate=1)
    deliver(slice(9), ImagesInAcquisition=10)
    assert service.wait(10).empty
    half = service.wait(20).loc["series-0001"]
    assert (half["decision"], half["guarantee"]) == ("review", "void") and "9 of the 10 images" in half["reason"]
    assert service.service.worker.stream.patients == 0
    deliver(slice(9, None))
    whole = service.wait()
    assert whole[["decision", "guarantee", "folder"]].to_numpy().tolist() == [["accept", "valid", "cases/series-0001"]]
    assert (service.out / whole["replaces"].item() / "prediction.nii.gz").exists()
    assert pd.read_csv(service.out / "structures.csv")["decision"].tolist() == ["accept"] * 2
    said = f"{[*service.out.rglob('*')]} {(service.out / 'cases.csv').read_text()} {caplog.text}"
    assert NAME not in said and "MRN" not in said and "series-0001: accept" in said


def test_without_a_count_no_series_is_accepted_by_default(serve, deliver, predictions):
    service = serve(prediction_dir=predictions)
    deliver(slice(9))
    assert "--series_complete_after" in service.wait(10).loc["series-0001", "reason"]
    deliver(slice(9, None))
    assert service.wait(10)["decision"].tolist() == ["review"]


def test_a_pause_beyond_the_trusted_one_withdraws_the_result_at_once(serving, deliver, predictions):
    with serving(prediction_dir=predictions, series_complete_after=600) as service:
        deliver(slice(5))
        assert service.wait(500).empty
        deliver(slice(5, 9))
        assert service.wait(500).empty
        assert service.wait(100)["guarantee"].tolist() == ["valid"]
    deliver(slice(9, None), folder=f"later/{NAME}")
    with serving(prediction_dir=predictions, series_complete_after=600) as service:
        withdrawn = service.wait().loc["series-0001"]
        assert (withdrawn["status"], withdrawn["decision"]) == ("error", "review") and "withdrawn" in withdrawn[
            "message"
        ]
        assert not any((service.out / "cases").iterdir()) and pd.read_csv(service.out / "structures.csv").empty
        assert service.wait(600)["decision"].to_dict() == {"series-0001": "accept"}
        assert service.service.worker.stream.patients == 1


def test_the_same_study_sent_twice_keeps_its_row(serve, deliver, inbox, predictions):
    service = serve(prediction_dir=predictions, series_complete_after=0)
    deliver(slice(None))
    first = service.wait()
    deliver(slice(None), folder=f"Copy/{NAME}")
    assert service.wait().equals(first)
    for folder in (NAME, "Copy"):
        shutil.rmtree(inbox / folder)
    for part in (slice(4), slice(4, None)):  # slowly, and with other bytes
        for path in deliver(part, predicted=10):
            change_tags(path, StationName="archive")
        assert service.wait().equals(first)


def test_a_slice_that_is_cut_short_holds_the_series_back_until_it_is_whole(serve, deliver, predictions):
    service = serve(prediction_dir=predictions, series_complete_after=0)
    *_, last = deliver(slice(None), predicted=9)
    with open(last, "r+b") as file:  # noqa: PTH123
        file.truncate(200)
    rows = service.wait()
    assert set(rows["decision"]) == {"review"} and rows["reason"].str.contains("damaged file lies beside").any()
    deliver(slice(9, None))
    assert service.wait()["decision"].tolist() == ["accept"]


def test_without_uids_a_series_may_grow_and_the_next_one_in_its_folder_is_another(serve, deliver, inbox, predictions):
    service = serve(prediction_dir=predictions, series_complete_after=0)
    for part in (slice(8), slice(8, None)):
        deliver(part, SeriesInstanceUID="", PatientID="")
        first = service.wait()
    assert first["decision"].tolist() == ["accept"]
    shutil.rmtree(inbox / NAME)
    save(predictions / f"{NAME}.nii", patient(1)[2][..., :8])
    for path in write_series(inbox / NAME, 1, SeriesInstanceUID="", PatientID="")[8:]:
        path.unlink()
    rows = service.wait()
    assert rows["status"].tolist() == ["ok", "ok"] and rows.iloc[0]["arrived"] == first["arrived"].item()


@pytest.mark.parametrize(
    ("part", "tags", "is_shown", "lack"),
    [
        (slice(None), {"NumberOfSeriesRelatedInstances": 10}, True, ""),
        (slice(None), {}, False, ""),
        (slice(1), {"ImagesInAcquisition": 1}, False, ""),
        (slice(None), {"InstanceNumber": lambda k: k}, False, ""),
        (slice(3, None), {}, False, "it has 7, and their numbers reach 10"),
        (slice(None, None, 2), {}, False, "it has 5, and their numbers reach 9"),
    ],
)
def test_what_shows_a_series_to_be_complete(tmp_path, part, tags, is_shown, lack):
    files = write_series(tmp_path, 0, SeriesInstanceUID="1.2.3", **tags)[part]
    found = completeness(files, "1.2.3")
    assert found.is_shown == is_shown and lack in found.lack and bool(lack) == bool(found.lack)


def test_a_volume_in_one_file_is_complete(tmp_path):
    path = write_multi_frame(tmp_path / "a.dcm", patient(0)[0], np.eye(4), SeriesInstanceUID="1.2.3")
    assert completeness([path], "1.2.3").is_shown
