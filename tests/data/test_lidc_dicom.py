import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.data import folders
from tests.data.folders import CT_AFFINE, ONE, box, by_rater, lidc_series
from tests.io.makers import FLIP_XY, PATIENT
from uqmed import io
from uqmed.data import find_cases, load_case
from uqmed.data.identity import Identities
from uqmed.errors import InputError
from uqmed.io import lidc_nodules

POINT = [(0, [(20, 20)], "TRUE")]  # how a nodule under 3 mm is marked
# The readers list the two nodules in different orders, and the last saw neither.
READERS = [
    [[box(1, 60, 70), box(2, 60, 70), box(2, 63, 65, "FALSE")], [box(4, 4, 8)]],
    [[box(4, 5, 9)], POINT, [box(2, 62, 72)]],
    [[box(2, 60, 70), box(3, 64, 68)]],
    [POINT],
]


def on_ct(case):
    loaded = load_case(case, labels=ONE)
    assert by_rater(loaded).shape == (4, 128, 128, 1) and loaded.image.shape == (128, 128, 1)
    return io.paste(by_rater(loaded), loaded.image, io.read_image(case.images[0].whole))


@pytest.mark.parametrize("renewed_uids", [False, True])
def test_each_slice_of_a_nodule_has_four_masks_inside_the_contours(tmp_path, renewed_uids):
    lidc_series(tmp_path / "ct", READERS, renewed_uids=renewed_uids)
    cases = find_cases(tmp_path, labelled=True).cases
    assert [case.case_id.removeprefix("series-0001_") for case in cases] == [
        *(f"nodule-0_slice-{j}" for j in range(3)),
        "nodule-1_slice-0",
    ]
    assert [case.group for case in cases] == ["series-0001_nodule-0"] * 3 + ["series-0001_nodule-1"]
    assert {case.patient_id for case in cases} == {"patient-0001"}
    expected = np.zeros((4, 150, 140, 6), np.uint8)
    expected[[0, 2], 61:70, 61:70, 2] = expected[1, 63:72, 63:72, 2] = 1
    expected[0, 63:66, 63:66, 2] = 0
    assert np.array_equal(on_ct(cases[1]), expected)
    assert on_ct(cases[3]).sum(axis=(1, 2, 3)).tolist() == [9, 9, 0, 0]


def test_a_whole_nodule_is_the_stack_that_its_position_gives(tmp_path):
    lidc_series(tmp_path, READERS)
    cases = find_cases(tmp_path, labelled=True, whole_nodules=True).cases
    for case, unlabelled in zip(cases, find_cases(tmp_path, labelled=False).cases, strict=True):
        assert case.case_id == unlabelled.case_id
        assert np.array_equal(load_case(case, labels=ONE).image.array, load_case(unlabelled, labels=None).image.array)
    slices = sum(on_ct(case) for case in find_cases(tmp_path, labelled=True).cases[:3])
    whole = load_case(cases[0], labels=ONE)
    assert np.array_equal(io.paste(by_rater(whole), whole.image, io.read_image(cases[0].images[0].whole)), slices)


def test_the_slices_of_one_series_are_different_cases(tmp_path):
    lidc_series(tmp_path, READERS)
    contents, places = zip(*map(Identities().of, find_cases(tmp_path, labelled=True).cases), strict=True)
    assert all(contents) and len(set(contents)) == len(set(places)) == 4


def test_outlines_are_no_image_to_predict(tmp_path):
    lidc_series(tmp_path, READERS)
    with pytest.raises(InputError, match="no image to predict"):
        load_case(find_cases(tmp_path, labelled=True).cases[0], labels="image")


def test_a_series_is_read_once_for_all_its_slices(tmp_path, monkeypatch):
    lidc_series(tmp_path, READERS)
    reads, read_image = [], io.read_image
    monkeypatch.setattr(
        lidc_nodules, "read_image", lambda *arguments: reads.append(arguments) or read_image(*arguments)
    )
    cases = find_cases(tmp_path, labelled=True).cases
    for case in cases:
        load_case(case, labels=ONE).annotation.raters[0][0].values[:] = False
    assert len(reads) == 1
    assert by_rater(load_case(cases[0], labels=ONE))[0].any()


def test_an_xml_file_that_changed_is_not_served_from_memory(tmp_path):
    xml = lidc_series(tmp_path, READERS)
    case = find_cases(tmp_path, labelled=True).cases[0]
    load_case(case, labels=ONE)
    xml.write_text(xml.read_text().replace("unblindedReadNodule", "nonNodule"))
    with pytest.raises(InputError, match="changed since"):
        load_case(case, labels=ONE)


def test_without_labels_each_nodule_is_a_volume_with_its_position(tmp_path):
    lidc_series(tmp_path / "ct", READERS, xml=tmp_path / "tcia-lidc-xml" / "185" / "069.xml")
    large, small = find_cases(tmp_path, labelled=False).cases
    assert (large.case_id, large.labels) == ("series-0001_nodule-0", ())
    assert np.allclose(small.position, (FLIP_XY @ CT_AFFINE @ (6, 6, 4, 1))[:3])
    loaded = load_case(large, labels=None)
    assert (loaded.image.shape, loaded.grid.shape) == ((128, 128, 6), (150, 140, 6))
    assert loaded.grid.dicom == large.images[0]


def test_series_without_nodules_and_other_images_are_left_out(tmp_path):
    lidc_series(tmp_path / "a", READERS)
    lidc_series(tmp_path / "b", [[POINT]], PatientID="other")
    others = folders.series(tmp_path / "c")
    cohort = find_cases(tmp_path, labelled=True)
    assert {case.patient_id for case in cohort.cases} == {"patient-0001"}
    assert "series-0002" in cohort.notes[0]
    assert list(cohort.skipped) == others


def differing_copies(xml):
    text = xml.read_text()
    xml.unlink()
    for name, content in (("a.xml", text), ("b.xml", text.replace(">62<", ">61<"))):
        (xml.parent.parent / name).write_text(content)


ENTITY = '?><!DOCTYPE LidcReadMessage [<!ENTITY a "b">]>'
FAULTS = {
    "no slice": lambda xml: (xml.parent / "004.dcm").unlink() or (xml.parent / "005.dcm").unlink(),
    "gap": lambda xml: (xml.parent / "002.dcm").unlink(),
    "No XML": lambda xml: xml.unlink(),
    "damaged (ParseError": lambda xml: xml.write_text(xml.read_text()[:900]),
    "damaged (EntitiesForbidden": lambda xml: xml.write_text(xml.read_text().replace("?>", ENTITY)),
    "beyond the edge": lambda xml: xml.write_text(xml.read_text().replace(">62<", ">6200000000<")),
    "differently": differing_copies,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_series_is_named_by_pseudonym_and_spares_the_others(tmp_path, cause):
    lidc_series(tmp_path / "good", READERS, PatientID="other")
    FAULTS[cause](lidc_series(tmp_path / PATIENT["PatientID"] / "1.2.840.113619.2.55", READERS))
    cases = find_cases(tmp_path, labelled=True).cases
    problems = " ".join(case.problem for case in cases if case.problem)
    assert cause in problems
    assert "SECRET" not in problems and "113619" not in problems
    assert sum(not case.problem for case in cases) == 4


def test_a_second_copy_of_an_xml_file_is_harmless(tmp_path):
    shutil.copy(lidc_series(tmp_path / "ct", READERS, xml=tmp_path / "a.xml"), tmp_path / "b.xml")
    assert [case.problem for case in find_cases(tmp_path, labelled=False).cases] == [None, None]


@pytest.mark.slow
def test_real_series_gives_the_published_patches(real_data):
    ours = find_cases(real_data / "lidc_dicom", labelled=True).cases
    published = find_cases(real_data / "lidc" / "LIDC-IDRI-0001", labelled=True).cases
    assert len(ours) == 9
    for case, reference in zip(ours, published, strict=True):
        made, expected = load_case(case, labels=ONE), load_case(reference, labels=ONE)
        # The published patches are centred one row higher.
        assert np.array_equal(by_rater(made)[:, :, :-1, 0].transpose(0, 2, 1), by_rater(expected)[:, 1:])
        row = made.image.affine[:3, 1] * (-1, -1, 1)
        (patch,) = case.images
        moved = replace(case, images=(patch.whole,), position=tuple(patch.index[1] - row))
        stack = load_case(moved, labels=None).image.array
        assert np.abs(stack[0, :, :, 8].T - expected.image.array[0]).max() <= 1  # ties in rounding
        assert np.abs(made.image.array[0, :, :-1, 0] - stack[0, :, 1:, 8]).max() <= 2
