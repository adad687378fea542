import shutil

import pytest
from pydicom import uid

from tests.io import makers
from tests.io.makers import make_affine, make_volume, write_dicom_series, write_itk, write_nifti
from uqmed.errors import InputError
from uqmed.io import find_images, source_files

VOLUME, AFFINE = make_volume(), make_affine()


def test_series_are_grouped_and_strays_skipped(tmp_path):
    first = write_dicom_series(tmp_path / "a" / "deep", VOLUME, AFFINE, name="A{}")
    second = write_dicom_series(tmp_path / "a" / "deep", VOLUME, AFFINE, name="B{}")
    niftis = [write_nifti(tmp_path / folder / "t1.nii.gz", VOLUME, AFFINE) for folder in "bc"]
    strays = [tmp_path / name for name in ("069.xml", ".DS_Store", "b/._t1.nii.gz", ".partial-1-a.png", "README")]
    for path in strays:
        path.write_text("stray " * 40)
    for name, sop_class in [
        ("DICOMDIR", uid.MediaStorageDirectoryStorage),
        ("report.dcm", uid.ComprehensiveSRStorage),
        ("seg.dcm", uid.SegmentationStorage),
    ]:
        strays.append(makers.save(makers.make_instance(sop_class), tmp_path / name))
    strays.append(makers.write_rtstruct(tmp_path / "rt", [[]], AFFINE))
    found = find_images(tmp_path)
    assert [source_files(source) for source in found.sources] == [first, second, niftis[:1], niftis[1:]]
    assert (found.sources[0].patient_id, found.sources[0].modality) == (makers.PATIENT["PatientID"], "MR")
    assert found.skipped == sorted(strays)
    assert not found.broken


@pytest.mark.parametrize(
    ("header", "data", "compress"),
    [("a.mhd", "a.raw", False), ("a.mhd", "a.zraw", True), ("a.nhdr", "a.raw", False), ("a.hdr", "a.img", False)],
)
def test_a_header_and_its_data_are_one_source(tmp_path, header, data, compress):
    write_itk(tmp_path / header, VOLUME * 0 + 8, AFFINE, compress)  # the voxels start as DICOM's first tag does
    found = find_images(tmp_path)
    assert (found.sources, found.skipped, found.broken) == ([tmp_path / header], [tmp_path / data], [])
    assert source_files(tmp_path / header) == [tmp_path / header, tmp_path / data]


def test_an_unreadable_image_stays_a_source(tmp_path):
    (tmp_path / "a.mha").touch()
    (tmp_path / "b.png").symlink_to("nowhere")
    sources = find_images(tmp_path).sources
    assert sources == [tmp_path / "a.mha", tmp_path / "b.png"]
    assert [source_files(source) for source in sources] == [[source] for source in sources]


@pytest.mark.parametrize("name", ["{}.dcm", "IM{}"])
@pytest.mark.parametrize("length", [0, 100, 400])
def test_a_slice_that_is_too_damaged_to_assign_is_reported(tmp_path, name, length):
    last = write_dicom_series(tmp_path, VOLUME, AFFINE, name=name)[-1]
    last.write_bytes(last.read_bytes()[:length])
    ((path, cause),) = find_images(tmp_path).broken
    assert path == last and "truncated or damaged" in cause


def test_copies_and_localizers_are_left_out_of_a_series(tmp_path):
    paths = write_dicom_series(tmp_path / "a", VOLUME, AFFINE)
    makers.change_tags(paths[-1], ImageType=["DERIVED", "SECONDARY", "LOCALIZER"])
    shutil.copy(paths[0], tmp_path / "copy.dcm")
    found = find_images(tmp_path)
    assert [series.files for series in found.sources] == [tuple(paths[:-1])]
    assert found.skipped == [paths[-1], tmp_path / "copy.dcm"]


def test_two_patients_never_share_a_series(tmp_path):
    for patient in "ab":
        write_dicom_series(tmp_path / patient, VOLUME, AFFINE, SeriesInstanceUID="1.2.3", PatientID=patient)
    assert [series.patient_id for series in find_images(tmp_path).sources] == ["a", "b"]


def test_each_radiograph_of_a_series_is_a_source(tmp_path):
    for name in "ab":
        makers.write_dicom_picture(tmp_path / name, VOLUME[..., 0], SeriesInstanceUID="1.2.3")
    assert [series.files for series in find_images(tmp_path).sources] == [(tmp_path / "a",), (tmp_path / "b",)]


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    write_nifti(tmp_path / "store" / "a.nii", VOLUME, AFFINE)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "store")
    (tmp_path / "data" / "loop").symlink_to(tmp_path / "data")
    assert find_images(tmp_path / "data").sources == [tmp_path / "data" / "link" / "a.nii"]


def test_a_file_or_folder_stands_for_all_files_of_its_series(tmp_path):
    paths = write_dicom_series(tmp_path, VOLUME, AFFINE)
    assert source_files(paths[1]) == source_files(tmp_path) == paths


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a folder"):
        find_images(tmp_path / "nowhere")
