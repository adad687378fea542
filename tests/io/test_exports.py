"""Ordinary files, as scanners, anonymisers and converters leave them."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import dcmread, uid

from tests.io import makers
from tests.io.makers import box, change_tags, item, make_affine, make_volume, read_mask, write_dicom_series
from uqmed.errors import InputError
from uqmed.io import Scan, find_images, open_labels, read_image, read_masks
from uqmed.structures import Structures

VOLUME, AXIAL = make_volume((8, 6, 8)), make_affine((-1, -1, 2), (0, 0, 0), (0, 0, 0))
ONE_SERIES = {"SeriesInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.5"}
HEIGHTS = (0, 2, 4, 6, 10, 14, 18, 22)


def at(heights):
    return {"ImagePositionPatient": lambda k: [0, 0, float(heights[k])]}


def volumes(folder):
    found = find_images(folder)
    assert not found.broken
    return [read_image(source).array[0] for source in found.sources]


def test_two_slice_spacings_are_resampled_with_their_contours(tmp_path):
    write_dicom_series(tmp_path / "ct", np.broadcast_to(HEIGHTS, VOLUME.shape), AXIAL, **at(HEIGHTS), **ONE_SERIES)
    scan = read_image(tmp_path / "ct")
    assert np.allclose(scan.array[0, 0, 0], np.arange(0, 23, 2)) and np.allclose(scan.affine, AXIAL)
    assert "resampled to 2 mm" in scan.doubts[0]
    path = makers.write_rtstruct(tmp_path / "rt", [[box((1, 1), (3, 3), k) for k in (5, 7, 9)]], AXIAL, "1.2.5")
    drawn = set(np.flatnonzero(read_mask(path, scan, 2)[2, 2]))
    assert {5, 6, 7, 8, 9} <= drawn <= {4, 5, 6, 7, 8, 9, 10}  # the outer two lie midway between acquired slices


@pytest.mark.parametrize("lost", [[1], [5], [4, 6]])
def test_lost_slices_are_no_second_spacing(tmp_path, lost):
    files = write_dicom_series(tmp_path, VOLUME, AXIAL, **({} if lost[1:] else at(HEIGHTS)))
    for index in lost:
        files[index].unlink()
    with pytest.raises(InputError, match=r"gap of .* \(numbered \d at"):
        read_image(tmp_path)


def test_series_without_uids_are_told_apart_by_folder_and_number(tmp_path):
    for folder, number in (("a", 1), ("a", 2), ("b", 2)):
        for path in write_dicom_series(tmp_path / folder, VOLUME + number, AXIAL, name=f"{number}_{{}}"):
            change_tags(path, SeriesNumber=number, SeriesInstanceUID="", SOPInstanceUID="", PatientID="")
    assert np.array_equal(volumes(tmp_path), [VOLUME + 1, VOLUME + 2, VOLUME + 2])


def test_copies_of_a_slice_are_left_out_however_they_came_about(tmp_path):
    files = write_dicom_series(tmp_path, VOLUME, AXIAL)
    shutil.copy(files[0], tmp_path / "copy")
    change_tags(shutil.copy(files[1], tmp_path / "renewed"), SOPInstanceUID=uid.generate_uid(), AcquisitionTime="1200")
    makers.compress(shutil.copy(files[2], tmp_path / "packed"), "JPEGLosslessProcess14_1")
    assert np.array_equal(volumes(tmp_path), [VOLUME])


def test_an_information_page_is_skipped(tmp_path):
    write_dicom_series(tmp_path, VOLUME, AXIAL, modality="CT", **ONE_SERIES)
    page = makers.write_dicom_picture(tmp_path / "page", VOLUME[..., 0], Modality="CT", **ONE_SERIES)
    assert np.array_equal(volumes(tmp_path), [VOLUME]) and find_images(tmp_path).skipped == [page]


@pytest.mark.parametrize(("tag", "shift"), [("EchoNumbers", 0), ("TriggerTime", 0), ("AcquisitionNumber", 1)])
def test_echoes_and_phases_are_separate_volumes(tmp_path, tag, shift):
    for number in (0, 1):
        tags = {tag: number + 1} | ONE_SERIES | at(2 * np.arange(8) + number * shift)
        write_dicom_series(tmp_path, VOLUME + number, AXIAL, name=f"{number}_{{}}", **tags)
    assert np.array_equal(volumes(tmp_path), [VOLUME, VOLUME + 1])


@pytest.mark.parametrize("number", [lambda k: k % 2, lambda k: k // 4, lambda k: k], ids=["odd", "slabs", "each"])
def test_acquisitions_that_make_one_volume_stay_together(tmp_path, number):
    write_dicom_series(tmp_path, VOLUME, AXIAL, AcquisitionNumber=number)
    assert np.array_equal(volumes(tmp_path), [VOLUME])


def test_contours_that_name_their_slices_may_have_another_frame_of_reference(tmp_path):
    files = write_dicom_series(tmp_path / "ct", VOLUME, AXIAL)
    dataset = dcmread(path := makers.write_rtstruct(tmp_path / "rt", [[box((1, 1), (3, 3), 2)]], AXIAL))

    def drawn_on(slice_uid):
        dataset.ROIContourSequence[0].ContourSequence[0].ContourImageSequence = [
            item(ReferencedSOPInstanceUID=slice_uid)
        ]
        return read_masks(open_labels(makers.save(dataset, path)), read_image(files[0]), Structures.numbered(1))

    drawn = drawn_on(dcmread(files[2]).SOPInstanceUID)
    assert drawn.masks[0].count == 9 and "frame of reference of its own" in drawn.doubts[0]
    with pytest.raises(InputError, match="another frame of reference"):
        drawn_on("1.2.9")


def test_a_seg_may_lie_on_a_radiograph(tmp_path):
    tags = {"FrameOfReferenceUID": None, "PatientOrientation": ["L", "F"]}
    scan = read_image(makers.write_dicom_picture(tmp_path / "x", VOLUME[..., 0], **tags))
    mask = (VOLUME[..., 0] > 60).astype(np.uint8)
    source = Scan(scan.array, scan.affine, find_images(tmp_path).sources[0])
    assert np.array_equal(read_mask(makers.write_seg(tmp_path / "s", source, mask, names=["a"]), scan, ["a"]), mask)


def test_labels_with_a_scale_factor_are_whole_numbers(tmp_path):
    image = nibabel.Nifti1Image(np.rint(VOLUME % 4 * 255 / 7).astype(np.uint8), AXIAL)
    image.header.set_slope_inter(7 / 255, 0)
    image.to_filename(tmp_path / "a.nii")
    assert np.array_equal(read_mask(tmp_path / "a.nii", Scan(VOLUME[None], AXIAL), 4), VOLUME % 4)


def test_pixdim_fills_in_a_placeholder_sform(tmp_path):
    image = nibabel.Nifti1Image(VOLUME, np.diag([-1, -1, 1, 1]))
    image.header.set_zooms((1.5, 1.5, 8))
    image.to_filename(tmp_path / "a.nii")
    scan = read_image(tmp_path / "a.nii")
    assert np.allclose(scan.affine, np.diag([-1.5, -1.5, 8, 1])) and "pixdim, which was used" in scan.doubts[0]


@pytest.mark.parametrize(
    ("library", "name", "factor"),
    [
        (pydicom, "data/test_files/MR_small_padded.dcm", 1),
        (pydicom, "data/test_files/GDCMJ2K_TextGBR.dcm", 1),
        (pydicom, "data/test_files/rtdose.dcm", 1e-6),
        (nibabel, "nicom/tests/data/decimal_rescale.dcm", 1),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_libraries_own_files_are_read(tmp_path, library, name, factor):
    path = Path(shutil.copy(Path(library.__file__).parent / name, tmp_path))
    dataset = dcmread(path)
    expected = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset) * factor
    assert np.allclose(np.sort(read_image(path).array, None), np.sort(expected, None))
