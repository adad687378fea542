"""DICOM SEG and RTSTRUCT in."""

import numpy as np
import pytest
from pydicom import dcmread

from tests.io.makers import (
    box,
    make_affine,
    make_volume,
    mask_values,
    masks_of,
    read_mask,
    reorient,
    write_dicom_series,
    write_rtstruct,
    write_seg,
)
from uqmed.errors import InputError
from uqmed.io import Scan, read_image
from uqmed.io.dicom_out import write_segmentation

AFFINE, NAMES = make_affine(), ("a", "b")
LABELS = np.zeros((12, 10, 5), np.uint8)
LABELS[1:4, 2:7, 1] = 1
LABELS[6:9, 3:5, 3] = 2


@pytest.fixture
def scan(tmp_path):
    write_dicom_series(tmp_path / "scan", make_volume(LABELS.shape), AFFINE)
    return read_image(tmp_path / "scan")


@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP", "FRACTIONAL"])
def test_seg_of_each_type_may_cover_part_of_the_grid(tmp_path, scan, kind):
    pixels = np.where(LABELS.T[..., None] == (1, 2), 0.8, 0.1) if kind == "FRACTIONAL" else LABELS.T
    path = write_seg(tmp_path / "seg" / "1", scan, pixels, kind)
    assert np.array_equal(read_mask(path, scan, NAMES), LABELS)
    assert np.array_equal(read_mask(path.parent, scan, NAMES), LABELS)


def test_seg_frames_may_start_within_a_byte(tmp_path):
    write_dicom_series(tmp_path / "odd", make_volume((7, 5, 9)), make_affine())
    scan = read_image(tmp_path / "odd")
    path = write_segmentation(tmp_path / "seg.dcm", masks_of(scan.array > 60), ["a"], scan, "Mask")
    assert np.array_equal(dcmread(path).pixel_array[::-1].T, scan.array[0] > 60)
    assert np.array_equal(read_mask(path, scan, 2), scan.array[0] > 60)


def test_seg_fits_a_reoriented_conversion_of_its_series(tmp_path, scan):
    expected, affine = reorient(LABELS, AFFINE, (2, 0, 1), (True, True, False))
    path = write_seg(tmp_path / "seg.dcm", scan, LABELS.T)
    assert np.array_equal(read_mask(path, Scan(expected[None], affine), NAMES), expected)


@pytest.mark.parametrize(
    "like",
    [
        Scan(LABELS[None, :, :, :3], AFFINE),
        Scan(LABELS[None], make_affine(origin=AFFINE[:3, 3] + 0.3)),
        Scan(np.zeros((1, 12, 10, 10)), make_affine(spacing=(0.8, 1.1, 1))),
    ],
    ids=["outside", "shifted", "thinner slices"],
)
def test_seg_on_another_grid_is_refused(tmp_path, scan, like):
    with pytest.raises(InputError, match="outside its image, or on another grid"):
        read_mask(write_seg(tmp_path / "seg.dcm", scan, LABELS.T), like, NAMES)


def test_structures_of_another_scan_are_refused(tmp_path, scan):
    write_dicom_series(tmp_path / "other", LABELS, AFFINE)
    seg = write_seg(tmp_path / "seg.dcm", read_image(tmp_path / "other"), LABELS.T)
    for path in (seg, write_rtstruct(tmp_path / "rt.dcm", {"a": [box((1, 1), (3, 3), 1)]}, AFFINE)):
        with pytest.raises(InputError, match="another frame of reference"):
            read_mask(path, scan, NAMES)
        with pytest.raises(InputError, match="not an image"):
            read_image(path)


@pytest.mark.parametrize("margin", [0, 0.5], ids=["through centres", "along edges"])
def test_nameless_rtstruct_structures_count_from_one(tmp_path, scan, margin):
    structures = [
        [box((1 - margin, 2 - margin), (3 + margin, 6 + margin), 1)],
        [box((6 - margin, 3 - margin), (8 + margin, 4 + margin), 3)],
    ]
    path = write_rtstruct(tmp_path / "rt.dcm", structures, AFFINE, dcmread(scan.dicom.files[0]).FrameOfReferenceUID)
    assert np.array_equal(read_mask(path, scan, 3), LABELS)
    assert mask_values(path) == [1, 2]
    with pytest.raises(InputError, match="label value 2, which is no structure"):
        read_mask(path, scan, 2)


def test_an_inner_contour_is_a_hole_in_any_orientation(tmp_path):
    ring = np.zeros_like(LABELS)
    ring[1:8, 1:8, 2] = 1
    ring[3:5, 3:6, 2] = 0
    path = write_rtstruct(tmp_path / "rt", [[box((0.5, 0.5), (7.5, 7.5), 2), box((2.5, 2.5), (4.5, 5.5), 2)]], AFFINE)
    expected, affine = reorient(ring, AFFINE, (2, 1, 0), (True, False, True))
    assert np.array_equal(read_mask(path, Scan(expected[None], affine), 2), expected)


def test_a_structure_without_contours_is_an_empty_mask(tmp_path):
    assert not read_mask(write_rtstruct(tmp_path / "rt", [[]], AFFINE), Scan(LABELS[None], AFFINE), 2).any()


@pytest.mark.parametrize("contour", [box((1, 1), (3, 3), 1.5), box((1, 1), (3, 3), -1), box((1, 1), (30, 3), 1)])
def test_contours_off_the_slices_are_refused(tmp_path, contour):
    with pytest.raises(InputError, match="outside its image, or between its slices"):
        read_mask(write_rtstruct(tmp_path / "rt", [[contour]], AFFINE), Scan(LABELS[None], AFFINE), 2)
