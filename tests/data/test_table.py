import pytest

from tests.data import folders
from tests.data.folders import table
from tests.io.makers import PATIENT
from uqmed.data import Case, find_cases
from uqmed.errors import InputError
from uqmed.io import Limits

HEADER = "case_id,patient_id,image,label,split,site\n"
ROWS = "001,007,scans/a.nii,m.nii,train,Zürich\nNA,1e3,scans/b.nii,m.nii,test,\n"
CLEAN = HEADER + ROWS
SAVED_FORMS = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header spelling": "Case ID, Patient-ID ,IMAGE,Label,Split,Site\n" + ROWS,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
    "title": "Study of images, 2024\n\n" + CLEAN,
    "backslashes": CLEAN.replace("/", "\\"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": CLEAN.replace("001", '"001"'),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "repeated header": CLEAN.replace("NA,", HEADER + "NA,"),
    "split spelling": CLEAN.replace("train", "Training").replace("test", "TEST"),
}
REFUSED = {
    "is empty": "\n",
    "no column 'image'. If 'imge' is meant": "imge,label\na,b\n",
    "no column 'label'": "image\nscans/a.nii\n",
    "more than one column image": "image,Image,label\n",
    "Line 3 .* has 7 cells": CLEAN.replace("test,", "test,St. Mary,London"),
    "double quotes": CLEAN.replace("001", '"001'),
    "split 'trian' on line 2": CLEAN.replace("train", "trian"),
    "case_id '001' stands 2 times": CLEAN.replace("NA", "001"),
    "Patient '007' is in train and test": CLEAN.replace("1e3", "007"),
    "patient_id on line 3": CLEAN.replace("1e3", ""),
    "column 'patient' and no 'patient_id'": CLEAN.replace("patient_id", "patient"),
    "only some of the columns": CLEAN.replace("site", "x_mm"),
    "holds no cases": HEADER,
}


@pytest.fixture
def folder(tmp_path):
    for name in ("scans/a.nii", "scans/b.nii", "m.nii"):
        folders.volume(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_means_the_same_however_it_was_saved(folder, form):
    assert find_cases(table(folder, SAVED_FORMS[form]), labelled=True).cases == (
        Case("001", "007", (folder / "scans/a.nii",), (folder / "m.nii",), "train", person="007", site="Zürich"),
        Case("NA", "1e3", (folder / "scans/b.nii",), (folder / "m.nii",), "test", person="1e3"),
    )


@pytest.mark.parametrize("cause", REFUSED)
def test_an_ambiguous_table_is_refused_with_the_cause(folder, cause):
    with pytest.raises(InputError, match=cause):
        find_cases(table(folder, REFUSED[cause]), labelled=True)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_cure(folder, encoding):
    with pytest.raises(InputError, match="CSV UTF-8"):
        find_cases(table(folder, CLEAN, encoding), labelled=True)


def test_the_size_of_a_table_is_limited(folder):
    with pytest.raises(InputError, match="max_table_bytes"):
        find_cases(table(folder, CLEAN), labelled=True, limits=Limits(max_table_bytes=20))


def test_numbered_columns_give_modalities_and_raters_in_order(folder):
    text = f"image_10,label_2,image_2,label_1,prediction\nscans/a.nii,,{folder}/scans/b.nii,m.nii,m.nii\n"
    (case,) = find_cases(table(folder, text), labelled=True).cases
    assert case.images == (folder / "scans/b.nii", folder / "scans/a.nii")
    assert (case.labels, case.prediction) == ((folder / "m.nii",), folder / "m.nii")


def test_a_faulty_row_spares_the_others(folder):
    text = "image,label\nscans/a.nii,m.nii\ngone.nii,m.nii\nscans/b.nii,\n"
    good, missing, unlabelled = find_cases(table(folder, text), labelled=True).cases
    assert good.problem is None
    assert "Line 3" in missing.problem and "gone.nii does not exist" in missing.problem
    assert "label cell is empty" in unlabelled.problem


def test_a_missing_label_does_not_matter_for_inference(folder):
    assert find_cases(table(folder, "image,label\nm.nii,gone.nii\n"), labelled=False).cases[0].problem is None


@pytest.mark.parametrize("cells", ["-117.5;1.25;3", "-117,5;1,250;3", "\N{MINUS SIGN}117.5 mm;1.250;3e0"])
def test_positions_are_read_with_either_decimal_mark(folder, cells):
    (case,) = find_cases(table(folder, f"image;x_mm;y_mm;z_mm\nm.nii;{cells}\n"), labelled=False).cases
    assert case.position == (-117.5, 1.25, 3)


def test_a_space_may_stand_between_thousands(folder):
    (case,) = find_cases(table(folder, "image;x_mm;y_mm;z_mm\nm.nii;1;2;-1\xa0040,5\n"), labelled=False).cases
    assert case.position == (1, 2, -1040.5)


@pytest.mark.parametrize(("cells", "cause"), [("1,250;2;3", "can mean"), ("nan;2;3", "not a number"), ("1;;3", "''")])
def test_a_doubtful_position_is_a_problem(folder, cells, cause):
    (case,) = find_cases(table(folder, f"image;x_mm;y_mm;z_mm\nm.nii;{cells}\n"), labelled=False).cases
    assert cause in case.problem


def test_nodules_of_one_scan_are_cases_of_one_patient(folder):
    cases = find_cases(table(folder, "image,x_mm,y_mm,z_mm\nm.nii,1,2,3\nm.nii,4,5,6\n"), labelled=False).cases
    assert [case.case_id for case in cases] == ["m_nodule-1", "m_nodule-2"]
    assert cases[0].patient_id == cases[1].patient_id


def test_a_group_never_spans_patients(folder):
    text = "image,patient_id,group\nscans/a.nii,p,1\nscans/b.nii,q,1\n"
    assert [case.group for case in find_cases(table(folder, text), labelled=False).cases] == ["p_1", "q_1"]


def test_dicom_rows_get_pseudonyms(tmp_path):
    folders.series(tmp_path / "Secret_Sabine")
    file = folders.series(tmp_path / "Secret_Sabine_2")[1].relative_to(tmp_path)
    cases = find_cases(table(tmp_path, f"image\nSecret_Sabine\n{file}\nSecret_Sabine_3\n"), labelled=False).cases
    assert [(case.case_id, case.patient_id) for case in cases[:2]] == [
        ("series-0001", "patient-0001"),
        ("series-0002", "patient-0001"),
    ]
    assert cases[1].images[0].patient_id == PATIENT["PatientID"] and len(cases[1].images[0].files) == 5
    assert "does not exist" in cases[2].problem and "Secret" not in cases[2].problem + cases[2].case_id
