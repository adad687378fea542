import logging

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread, uid

from tests.io import makers
from tests.io.makers import change_tags, make_affine, make_volume, write_dicom_series, write_multi_frame
from uqmed.errors import InputError
from uqmed.io import read_image

VOLUME, AFFINE = make_volume(), make_affine()
AXIAL = np.diag([-1.0, -1.0, 2.0, 1.0])


def assert_reads_as(source, volume, affine):
    scan = read_image(source)
    assert np.array_equal(scan.array[0], volume)
    assert np.allclose(scan.affine, affine, atol=1e-5)
    assert scan.dicom is not None


def test_a_folder_and_any_of_its_files_give_the_series(tmp_path):
    paths = write_dicom_series(tmp_path / "study" / "series", VOLUME, AFFINE, name="IM{}")
    for source in (tmp_path, paths[2], read_image(tmp_path).dicom):
        assert_reads_as(source, VOLUME, AFFINE)


def test_multi_frame_geometry_order_and_rescale_come_from_functional_groups(tmp_path):
    slopes = [1, 2, 3, 4, 5]
    path = write_multi_frame(tmp_path / "a", VOLUME, AFFINE, order=[3, 0, 4, 1, 2], slopes=slopes)
    assert_reads_as(path, VOLUME * slopes, AFFINE)


def test_one_slice_has_its_true_spacing(tmp_path):
    write_dicom_series(tmp_path, VOLUME[..., :1], AFFINE)
    assert_reads_as(tmp_path, VOLUME[..., :1], AFFINE)


def test_position_decides_the_order(tmp_path):
    for k, path in enumerate(write_dicom_series(tmp_path, VOLUME, AFFINE, InstanceNumber=lambda k: 3 * k % 5)):
        path.rename(tmp_path / f"{2 * k % 5}.dcm")
    assert_reads_as(tmp_path, VOLUME, AFFINE)


def test_each_slice_has_its_own_rescale(tmp_path):
    write_dicom_series(tmp_path, VOLUME, AFFINE, RescaleSlope=lambda k: 0.25 * (k + 1), RescaleIntercept=lambda k: -k)
    assert_reads_as(tmp_path, VOLUME * 0.25 * np.arange(1, 6) - np.arange(5), AFFINE)


def test_gantry_tilt_gives_a_sheared_affine(tmp_path):
    tilted = AFFINE.copy()
    tilted[:3, 2] += 0.05 * AFFINE[:3, 1]
    write_dicom_series(tmp_path, VOLUME, tilted)
    assert_reads_as(tmp_path, VOLUME, tilted)


def test_rounded_positions_are_accepted_and_give_no_shear(tmp_path):
    write_dicom_series(tmp_path, VOLUME, AXIAL, ImagePositionPatient=lambda k: [0.01 * k, 0, 2 * k + 0.03 * (k % 2)])
    assert_reads_as(tmp_path, VOLUME, AXIAL)


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEG2000Lossless", "JPEGLSLossless", "RLELossless"])
def test_compressed_series(tmp_path, syntax):
    volume = make_volume((40, 36, 2)) - 50
    for path in write_dicom_series(tmp_path, volume, AFFINE):
        assert dcmread(makers.compress(path, syntax)).file_meta.TransferSyntaxUID.is_compressed
    assert_reads_as(tmp_path, volume, AFFINE)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_other_encodings(tmp_path, syntax):
    write_dicom_series(tmp_path, VOLUME, AFFINE, syntax=syntax)
    assert_reads_as(tmp_path, VOLUME, AFFINE)


def test_files_without_a_preamble(tmp_path):
    for path in write_dicom_series(tmp_path, VOLUME, AFFINE, name="{}"):
        dataset = dcmread(path)
        del dataset.file_meta
        dataset.preamble = None
        dataset.save_as(path, implicit_vr=True, little_endian=True)
    assert_reads_as(tmp_path, VOLUME, AFFINE)


def test_a_gap_is_named(tmp_path):
    write_dicom_series(tmp_path, VOLUME, AXIAL, ImagePositionPatient=lambda k: [0, 0, (0, 2, 6, 8, 10)[k]])
    with pytest.raises(InputError, match=r"gap of 4 mm between slices 2 and 3 \(numbered 2 at 2.0 mm .* 2 mm apart"):
        read_image(tmp_path)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImagePositionPatient": [0, 0, 2]}, "different images at the position of slice 2"),
        ({"ImagePositionPatient": [3, 0, 4]}, "shifted against each other"),
        ({"ImagePositionPatient": None}, "no valid ImagePositionPatient"),
        ({"ImageOrientationPatient": [0, 1, 0, 1, 0, 0]}, "different orientations"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "impossible"),
        ({"PixelSpacing": [1.2, 1.2]}, "pixel spacings"),
        ({"Rows": 7, "Columns": 6}, "different sizes"),
        ({"FrameOfReferenceUID": "1.2.3"}, "frames of reference"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaic"),
        ({"PixelData": bytes(168)}, "more pixels"),
    ],
)
def test_a_slice_that_does_not_fit_is_refused(tmp_path, tags, cause):
    change_tags(write_dicom_series(tmp_path, VOLUME, AXIAL)[2], **tags)
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path)


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEG2000Lossless", "JPEGLSLossless"])
def test_a_stream_that_contradicts_its_header_is_refused(tmp_path, syntax):
    (path,) = write_dicom_series(tmp_path, make_volume((40, 36, 1)), AFFINE)
    with pytest.raises(InputError, match="do not match its header"):
        read_image(change_tags(makers.compress(path, syntax), Rows=40, Columns=36))


def test_the_last_slice_is_never_lost_silently_wherever_it_is_cut(tmp_path):
    paths = write_dicom_series(tmp_path, VOLUME[..., :2], AFFINE, name="IM{}")
    content = paths[-1].read_bytes()
    between_the_spacings = content.index(b"\\", content.index(b"(\x000\x00DS")) + 1
    for length in (*range(0, len(content), 5), between_the_spacings):
        paths[-1].write_bytes(content[:length])
        with pytest.raises(InputError, match="IM1"):
            read_image(paths[0] if length % 2 else tmp_path)


def test_two_series_in_a_folder_need_a_choice(tmp_path):
    write_dicom_series(tmp_path, VOLUME, AFFINE, name="a{}.dcm")
    second = write_dicom_series(tmp_path, VOLUME + 1, AFFINE, name="b{}.dcm")
    assert_reads_as(second[0], VOLUME + 1, AFFINE)
    with pytest.raises(InputError, match="2 DICOM series"):
        read_image(tmp_path)


def test_radiographs_and_photographs_are_pictures_as_a_viewer_shows_them(tmp_path):
    grey, colour = VOLUME[..., 0].astype(np.uint8), VOLUME[..., :3].astype(np.uint8)
    inverted = makers.write_dicom_picture(tmp_path / "a.dcm", grey, PhotometricInterpretation="MONOCHROME1")
    assert np.array_equal(read_image(inverted).array[0], 255 - grey)
    scan = read_image(makers.write_dicom_picture(tmp_path / "b.dcm", colour))
    assert np.array_equal(scan.array, np.moveaxis(colour, -1, 0))
    assert scan.is_picture and scan.dicom is None


def test_identifiers_reach_no_message_log_or_warning(tmp_path, caplog, recwarn):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "pydicom")
    paths = write_dicom_series(tmp_path, VOLUME, AFFINE, SeriesInstanceUID="1.2.3.999999", PixelSpacing=[1.2345, 1.2])
    for path in paths:
        path.write_bytes(path.read_bytes().replace(b"999999", b"SECRET").replace(b"1.2345", b"SECRET"))
    with pytest.raises(InputError) as refusal:
        read_image(tmp_path)
    assert "SECRET" not in f"{refusal.value} {caplog.text} {[str(warning.message) for warning in recwarn]}"
    assert refusal.value.__suppress_context__


@pytest.mark.parametrize("name", ["mr_dicom", "lidc_dicom"])
def test_real_series_agree_with_itk(real_data, tmp_path, name):
    scan = read_image(real_data / name)
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(scan.dicom.files[0].parent))
    sitk.WriteImage(sitk.ReadImage(files), tmp_path / "a.mha")
    other = read_image(tmp_path / "a.mha")
    assert np.array_equal(scan.array, other.array)
    assert np.allclose(scan.affine, other.affine, atol=1e-4)
