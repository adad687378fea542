"""Where a library's default, or the obvious reading of a file, is not what the format's specification says."""

import logging
import shutil
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate

from tests.io.makers import (
    box,
    change_tags,
    item,
    make_affine,
    make_volume,
    mask_values,
    masks_of,
    read_mask,
    write_dicom_picture,
    write_dicom_series,
    write_multi_frame,
    write_rtstruct,
)
from tests.io.test_volumes import write_nrrd_text
from uqmed.errors import InputError
from uqmed.io import Scan, find_images, read_image, write_map
from uqmed.io.dicom.datasets import silenced
from uqmed.io.dicom_out import write_segmentation

VOLUME, AFFINE = make_volume(), make_affine()
GREY = VOLUME[..., 0].astype(np.uint8)
GRID = Scan(np.zeros((1, 12, 10, 7)), AFFINE)


@pytest.mark.parametrize(
    ("space", "signs"), [("RAST", (1, 1)), ("left-anterior-superior-time", (-1, 1)), ("LPST", (-1, -1))]
)
def test_nrrd_spaces_with_time_are_not_mirrored(tmp_path, space, signs):
    path = write_nrrd_text(
        tmp_path / "a.nrrd",
        *("dimension: 4", f"space: {space}", "sizes: 7 6 5 1", "space origin: (10,20,30,0)"),
        "space directions: (1,0,0,0) (0,2,0,0) (0,0,3,0) (0,0,0,1)",
    )
    assert np.allclose(read_image(path).affine @ (1, 1, 1, 1), (11 * signs[0], 22 * signs[1], 33, 1))


@pytest.mark.parametrize(
    "fields",
    [
        ["space: LPS", "space directions: (1,0,0) (0,2,0) (0,0,3)", 'space units: "cm" "mm" "nm"'],
        ["spacings: 1 2 3", 'units: "cm" "" "nanometers"'],
    ],
)
def test_each_nrrd_axis_has_its_own_unit(tmp_path, fields):
    scan = read_image(write_nrrd_text(tmp_path / "a.nrrd", "dimension: 3", "sizes: 7 6 5", *fields))
    assert np.allclose(np.diag(scan.affine), (-10, -2, 3e-6, 1), atol=0)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_the_rounded_quaternion_of_a_half_turn(tmp_path, kind):
    image = kind(VOLUME, None)
    image.header["qform_code"], image.header["quatern_c"], image.header["quatern_d"] = 1, 0.707107, 0.707107
    image.to_filename(tmp_path / "a.nii")
    assert np.allclose(read_image(tmp_path / "a.nii").affine[:3, :3], [[-1, 0, 0], [0, 0, 1], [0, 1, 0]], atol=1e-5)


def test_a_map_overlays_an_image_without_orientation_in_any_viewer(tmp_path):
    image = nibabel.Nifti1Image(VOLUME, None)
    image.header.set_zooms((1, 2, 3))
    image.to_filename(source := tmp_path / "a.nii")
    scan = read_image(source)
    written = write_map(tmp_path / "map", scan.array, scan)
    assert np.array_equal(nibabel.load(written).affine, nibabel.load(source).affine)
    assert sitk.ReadImage(written).IsSameImageGeometryAs(sitk.ReadImage(source))


@pytest.mark.parametrize("samples", [2, 3, 5])
@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_the_samples_of_an_eight_bit_tiff_are_channels(tmp_path, samples, layout):
    values = make_volume((samples, 6, 7)).astype(np.uint8)
    stored = values if layout == "separate" else np.moveaxis(values, 0, -1)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=layout)
    assert np.array_equal(read_image(tmp_path / "a.tif").array, values)


def test_a_modality_lut_may_span_all_signed_values(tmp_path):
    table = item()
    table.add_new("LUTDescriptor", "SS", [0, -32768, 16])
    table.add_new("LUTData", "OW", np.arange(65536, dtype="<u2").tobytes())
    write_dicom_series(tmp_path, VOLUME - 50, AFFINE, ModalityLUTSequence=[table])
    assert np.array_equal(read_image(tmp_path).array[0], VOLUME - 50 + 32768.0)


def test_unused_high_bits_are_dropped_but_values_never_are(tmp_path):
    (path,) = write_dicom_series(tmp_path, (VOLUME[..., :1] - 50) & 0xFFF | 0x1000, AFFINE)
    assert np.array_equal(read_image(change_tags(path, BitsStored=12, HighBit=11)).array[0], VOLUME[..., :1] - 50)
    with pytest.raises(InputError, match="HighBit"):
        read_image(change_tags(path, HighBit=15))


@pytest.mark.parametrize("position", [[], [0, 0, 0]])
def test_a_radiograph_with_a_position_is_still_a_picture(tmp_path, position):
    tags = {"ImagePositionPatient": position, "ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "PixelSpacing": [1, 1]}
    for name in ("a.dcm", "b.dcm"):
        write_dicom_picture(
            tmp_path / name, GREY, PhotometricInterpretation="MONOCHROME1", SeriesInstanceUID="1.2", **tags
        )
    first, _ = find_images(tmp_path).sources
    assert np.array_equal(read_image(first).array[0], 255 - GREY)


def test_a_concatenation_needs_all_its_parts(tmp_path):
    shared = {"SeriesInstanceUID": "1.2", "FrameOfReferenceUID": "1.3", "ConcatenationUID": "1.4"}
    for number, frames in enumerate(([0, 1, 2], [3, 4]), start=1):
        place = {"InConcatenationNumber": number, "InConcatenationTotalNumber": 2}
        last = write_multi_frame(tmp_path / f"{number}.dcm", VOLUME, AFFINE, order=frames, **shared, **place)
    assert np.array_equal(read_image(tmp_path).array[0], VOLUME)
    last.unlink()
    with pytest.raises(InputError, match="1 of the 2 files"):
        read_image(tmp_path)


def test_signed_values_in_an_unsigned_jpeg_2000_stream(tmp_path):
    shutil.copy(Path(pydicom.__file__).parent / "data" / "test_files" / "J2K_pixelrep_mismatch.dcm", tmp_path)
    values = read_image(tmp_path).array
    assert (values.min(), values.max()) == (-2000, 1896)


def test_twelve_bit_jpeg_is_not_called_damaged(tmp_path):
    dataset = dcmread(write_dicom_picture(tmp_path / "a.dcm", GREY.astype(np.uint16)))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    dataset.update({"BitsStored": 12, "HighBit": 11, "PixelData": encapsulate([b"\xff\xd8\xff\xd9"])})
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(InputError, match="no installed decoder"):
        read_image(tmp_path / "a.dcm")


def test_seg_frames_that_are_each_padded_to_a_byte_are_refused(tmp_path):
    write_dicom_series(tmp_path / "scan", make_volume((7, 5, 9)), AFFINE)
    scan = read_image(tmp_path / "scan")
    path = write_segmentation(tmp_path / "seg.dcm", masks_of(scan.array > 60), ["a"], scan, "Mask")
    padded = np.packbits(dcmread(path).pixel_array.reshape(9, -1), axis=1, bitorder="little")
    with pytest.raises(InputError, match="more pixels"):
        read_mask(change_tags(path, PixelData=padded.tobytes() + b"\0"), scan, 2)


@pytest.mark.parametrize("low", [0.5, 3.5], ids=["repeated", "overlapping"])
def test_contours_that_overlap_make_no_hole(tmp_path, low):
    contours = [box((0.5, 0.5), (5.5, 5.5), 2), box((low, 0.5), (low + 5, 5.5), 2)]
    expected = np.zeros(GRID.shape)
    expected[1 : int(low) + 6, 1:6, 2] = 1
    assert np.array_equal(read_mask(write_rtstruct(tmp_path / "rt", [contours], AFFINE), GRID, 2), expected)


def test_xor_contours_cancel_where_they_overlap(tmp_path):
    contours = [box((0.5, 0.5), (5.5, 5.5), 2), box((3.5, 0.5), (8.5, 5.5), 2)]
    dataset = dcmread(path := write_rtstruct(tmp_path / "rt", [contours], AFFINE))
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        contour.ContourGeometricType = "CLOSEDPLANAR_XOR"
    dataset.save_as(path)
    assert np.flatnonzero(read_mask(path, GRID, 2)[:, 1, 2]).tolist() == [1, 2, 3, 6, 7, 8]


def test_an_island_within_a_hole_is_filled(tmp_path):
    contours = [box((low, low), (9 - low, 9 - low), 2) for low in (3.5, 0.5, 1.5)]
    mask = read_mask(write_rtstruct(tmp_path / "rt", [contours], AFFINE), GRID, 2)
    assert np.flatnonzero(mask[:, 4, 2]).tolist() == [1, 4, 5, 8]


def test_contours_on_every_second_slice_are_refused(tmp_path):
    path = write_rtstruct(tmp_path / "rt", [[box((1, 1), (3, 3), k) for k in (0, 2, 4, 6)]], AFFINE)
    with pytest.raises(InputError, match="only one slice in 2"):
        read_mask(path, GRID, 2)


def test_a_structure_that_was_never_drawn_keeps_its_rank(tmp_path):
    dataset = dcmread(path := write_rtstruct(tmp_path / "rt", [[], [box((1, 1), (3, 3), 1)]], AFFINE))
    dataset.StructureSetROISequence = [item(ROINumber=number) for number in (1, 2)]
    del dataset.ROIContourSequence[0]
    dataset.save_as(path)
    assert mask_values(path) == [1, 2] and np.unique(read_mask(path, GRID, 3)).tolist() == [0, 2]


def test_silence_lasts_until_the_last_thread_is_done():
    def state():
        return logging.getLogger("pydicom").level, pydicom.config.settings.writing_validation_mode, [*warnings.filters]

    def write():
        with silenced():
            reader_is_done.wait()
            return state()

    before, reader_is_done = state(), threading.Event()
    with ThreadPoolExecutor() as pool:
        with silenced():
            within, writer = state(), pool.submit(write)
            time.sleep(0.05)
        reader_is_done.set()
    assert writer.result() == within != before == state()
