import shutil
import subprocess
from io import BytesIO

import highdicom
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

from tests.io.makers import (
    FLIP_XY,
    PATIENT,
    make_affine,
    make_volume,
    masks_of,
    read_mask,
    write_dicom_series,
    write_multi_frame,
)
from uqmed.errors import InputError
from uqmed.files import WriteError
from uqmed.io import Scan, open_labels, read_image, read_masks, resample_like
from uqmed.io.dicom_out import (
    with_decisions,
    write_parametric_map,
    write_segmentation,
    write_structure_set,
    write_synthetic_mr,
)
from uqmed.structures import Structures
from uqmed.structures.masks import whole

# Rows of whole bytes, since ITK makes up the last bits of a SEG that ends within one.
VOLUME, AFFINE = make_volume((8, 6, 5)), make_affine()
NAMES = ["outer", "Läsion", "empty"]
REMOVED = dict.fromkeys(["StudyID", "PatientBirthDate", "PatientSex", "StudyDate", "AccessionNumber", "PatientName"])
ONE_SERIES = {"SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2.4", "FrameOfReferenceUID": "1.2.5"}
SOURCES = {
    "classic": lambda folder: write_dicom_series(folder, VOLUME, make_affine((0.8, -1.1, 2))),
    "anonymised": lambda folder: write_dicom_series(folder, VOLUME, AFFINE, SeriesNumber=None, **REMOVED),
    "latin": lambda folder: write_dicom_series(
        folder, VOLUME, AFFINE, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë", modality="CT"
    ),
    "one slice": lambda folder: write_dicom_series(folder, VOLUME[..., :1], AFFINE),
    "multi-frame": lambda folder: write_multi_frame(folder / "a", VOLUME, AFFINE, order=[3, 1, 0, 2, 4]),
    "two multi-frames": lambda folder: [
        write_multi_frame(folder / f"{order[0]}", VOLUME, AFFINE, order=order, **ONE_SERIES)
        for order in ([0, 1], [2, 3, 4])
    ],
}


class Outputs:
    def __init__(self, source, folder):
        self.scan = scan = read_image(source)
        self.values = scan.array / np.float32(977) - np.float32(0.05)
        self.masks = np.concatenate([scan.array > 40, scan.array > 80, scan.array > 1e9])
        for axis in (1, 2):  # only the middle, as a real scan's noise has too many contours
            side = self.masks.shape[axis]
            self.masks.swapaxes(0, axis)[np.abs(np.arange(side) - side // 2) > 12] = False
        self.seg = write_segmentation(folder / "seg.dcm", masks_of(self.masks), NAMES, scan, "Masks")
        self.contours = write_structure_set(folder / "rt.dcm", masks_of(self.masks), NAMES, scan, "Masks")
        self.map = write_parametric_map(folder / "map.dcm", self.values, scan, "Entropy\\ " + "é" * 80)
        self.slices = sorted(write_synthetic_mr(folder / "mr", self.values, scan, "T2").iterdir())


@pytest.fixture(scope="module", params=[*SOURCES, "mr_dicom", "lidc_dicom"])
def outputs(request, tmp_path_factory):
    if request.param in SOURCES:
        SOURCES[request.param](source := tmp_path_factory.mktemp("source"))
    else:
        source = request.getfixturevalue("real_data") / request.param
    return Outputs(source, tmp_path_factory.mktemp("outputs"))


@pytest.fixture
def scan(tmp_path):
    write_dicom_series(tmp_path / "source", VOLUME, AFFINE, FrameOfReferenceUID=None)
    return read_image(tmp_path / "source")


def from_itk(image, like):
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return resample_like(Scan(sitk.GetArrayFromImage(image).T[None], FLIP_XY @ affine), like).array


def from_highdicom(volume, like):
    array = np.moveaxis(volume.array, -1, 0) if volume.array.ndim == 4 else volume.array[None]
    return resample_like(Scan(array, FLIP_XY @ volume.affine), like).array


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs dciodvfy from dicom3tools")
def test_dciodvfy_finds_no_error(outputs):
    for path in (outputs.seg, outputs.contours, outputs.map, outputs.slices[0], outputs.slices[-1]):
        report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace", check=False)
        assert [line for line in report.stderr.splitlines() if line.startswith("Error")] == []
        assert report.returncode == 0


def test_objects_join_the_study_as_new_series(outputs):
    source = dcmread(outputs.scan.dicom.files[0])
    written = [
        dcmread(path, stop_before_pixels=True) for path in (outputs.seg, outputs.contours, outputs.map, *outputs.slices)
    ]
    for dataset in written:
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID", "PatientID", "PatientName"):
            assert dataset.get(keyword) == source.get(keyword, "")
        assert "research use only" in dataset.SeriesDescription
    assert len({dataset.SeriesInstanceUID for dataset in (source, *written)}) == 5
    assert len({dataset.SOPInstanceUID for dataset in written}) == len(written)


def test_highdicom_reads_the_overlapping_and_empty_segments(outputs):
    volume = highdicom.seg.segread(outputs.seg).get_volume()
    assert np.array_equal(from_highdicom(volume, outputs.scan), outputs.masks)


def test_contours_enclose_the_masks_again(outputs):
    drawn = read_masks(open_labels(outputs.contours), outputs.scan, Structures.numbered(3, NAMES)).masks
    assert np.array_equal([mask.within(whole(outputs.scan.shape)) for mask in drawn[:2]], outputs.masks[:2])
    assert drawn[2] is None


@pytest.mark.parametrize(
    ("name", "code"), [("Liver", "10200004"), ("kidney_left", "18639004 64033007"), ("my thing", "85756007")]
)
def test_a_segment_has_the_standard_code_of_its_name(tmp_path, scan, name, code):
    path = write_segmentation(tmp_path / "seg.dcm", masks_of(scan.array > 40), [name], scan, "Mask")
    (segment,) = dcmread(path).SegmentSequence
    assert segment.SegmentLabel == name and segment.SegmentedPropertyTypeCodeSequence[0].CodeValue in code.split()


def test_each_structure_says_its_own_decision(tmp_path, scan):
    masks = masks_of(np.concatenate([scan.array > 40, scan.array > 80]))
    for write in (write_segmentation, write_structure_set):
        path = write(tmp_path / "a.dcm", masks, NAMES[:2], scan, "Masks")
        dataset = dcmread(BytesIO(with_decisions(path, {"Läsion": "accept"})))
        items = dataset.get("SegmentSequence") or dataset.StructureSetROISequence
        assert [item.get("SegmentDescription") or item.ROIDescription for item in items] == ["review", "accept"]


def test_itk_reads_a_segmentation(outputs, tmp_path):
    path = write_segmentation(tmp_path / "a.dcm", masks_of(outputs.masks[:1]), ["a"], outputs.scan, "Mask")
    assert np.array_equal(from_itk(sitk.ReadImage(path), outputs.scan) > 0, outputs.masks[:1])


def test_parametric_map_is_lossless(outputs):
    assert np.array_equal(read_image(outputs.map).array, outputs.values)
    assert np.array_equal(from_highdicom(highdicom.imread(outputs.map).get_volume(), outputs.scan), outputs.values)


def test_itk_reads_the_synthetic_series(outputs):
    image = sitk.ReadImage(outputs.slices if len(outputs.slices) > 1 else outputs.slices[0])
    assert np.abs(from_itk(image, outputs.scan) - outputs.values).max() < np.ptp(outputs.values) / 65535
    first = dcmread(outputs.slices[0])
    assert first.ImageType[:2] == ["DERIVED", "SECONDARY"] and first.SeriesDescription.startswith("Synthetic T2")


def test_empty_and_constant_results_are_ordinary(tmp_path, scan):
    zeros = np.zeros_like(scan.array)
    seg = write_segmentation(tmp_path / "seg.dcm", masks_of(zeros > 0), ["a"], scan, "Empty")
    assert not read_mask(seg, scan, 2).any()
    assert not read_image(write_parametric_map(tmp_path / "map.dcm", zeros, scan, "Zero")).array.any()
    assert not read_image(write_synthetic_mr(tmp_path / "mr", zeros, scan, "Zero")).array.any()
    assert dcmread(seg).FrameOfReferenceUID == dcmread(tmp_path / "map.dcm").FrameOfReferenceUID


def test_slices_too_small_for_a_segmentation_are_refused(tmp_path):
    scan = read_image(write_dicom_series(tmp_path, make_volume((3, 2, 2)), AFFINE)[0])
    with pytest.raises(InputError, match="fewer than 8 pixels"):
        write_segmentation(tmp_path / "seg.dcm", masks_of(scan.array > 40), ["a"], scan, "Mask")


def test_a_shorter_series_replaces_a_longer_one(tmp_path, scan):
    write_synthetic_mr(tmp_path / "mr", scan.array, scan, "T2")
    write_dicom_series(tmp_path / "short", VOLUME[..., :2], AFFINE)
    short = read_image(tmp_path / "short")
    assert read_image(write_synthetic_mr(tmp_path / "mr", short.array, short, "T2")).shape == short.shape


def test_a_malformed_name_reaches_no_warning(tmp_path, caplog, recwarn):
    write_dicom_series(tmp_path / "source", VOLUME, AFFINE, PatientName="Secret")
    Outputs(tmp_path / "source", tmp_path)
    text = f"{caplog.text} {[str(warning.message) for warning in recwarn]}"
    assert "Secret" not in text and PATIENT["PatientID"] not in text


def test_a_full_disk_leaves_no_half_file(tmp_path, scan, full_disk):
    for write in (
        lambda path: write_segmentation(path, masks_of(scan.array > 0), ["a"], scan, "Mask"),
        lambda path: write_parametric_map(path, scan.array, scan, "Map"),
        lambda path: write_synthetic_mr(path, scan.array, scan, "T2"),
    ):
        with pytest.raises(WriteError), full_disk():
            write(tmp_path / "out" / "a")
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
