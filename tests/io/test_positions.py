"""Geometry through every reader and writer."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.io import makers
from tests.io.makers import FLIP_XY, make_affine, make_volume, masks_of, read_mask, reorient
from uqmed.io import Scan, read_image, resample_like, write_map
from uqmed.io.dicom_out import write_parametric_map, write_segmentation, write_synthetic_mr

WRITERS = {
    "a.nii.gz": makers.write_nifti,
    "two.nii": lambda *arguments: makers.write_nifti(*arguments, kind=nibabel.Nifti2Image),
    "a.hdr": lambda *arguments: makers.write_nifti(*arguments, kind=nibabel.Nifti1Pair),
    "a.nrrd": makers.write_itk,
    "a.nhdr": lambda *arguments: makers.write_itk(*arguments, compress=True),
    "a.mha": lambda *arguments: makers.write_itk(*arguments, compress=True),
    "a.mhd": makers.write_itk,
    "frames.dcm": makers.write_multi_frame,
    "series": makers.write_dicom_series,
}


def triples(strategy):
    return st.tuples(strategy, strategy, strategy)


@st.composite
def marked_grids(draw):
    shape = draw(triples(st.integers(1, 9)).filter(lambda shape: shape[0] * shape[1] >= 8))  # the least for a SEG
    spacing = np.multiply(draw(triples(st.floats(0.3, 6))), draw(triples(st.sampled_from([1, -1]))))
    affine = make_affine(spacing, draw(triples(st.floats(-180, 180))), draw(triples(st.floats(-900, 900))))
    index = tuple(draw(st.integers(0, length - 1)) for length in shape)
    array = np.zeros(shape, np.int16)
    array[index] = 1
    return array, affine, affine @ (*index, 1)


def error(array, affine, true_position):
    (index,) = np.argwhere(array > 0.5)
    return np.linalg.norm(affine @ (*index, 1) - true_position)


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])  # shrinking through all these files takes minutes
@given(marked_grids())
def test_a_marked_voxel_keeps_its_place(tmp_path_factory, grid):
    array, affine, position = grid
    folder = tmp_path_factory.mktemp("marked")
    for name, write in WRITERS.items():
        write(folder / name, array, affine)
        scan = read_image(folder / name)
        assert error(scan.array[0], scan.affine, position) < 0.01
        assert error(read_mask(folder / name, Scan(array[None], affine), 2), affine, position) < 0.01
        image = sitk.ReadImage(write_map(folder / "map", scan.array, scan))
        (index,) = np.argwhere(sitk.GetArrayFromImage(image).T)
        assert (
            np.linalg.norm(FLIP_XY[:3, :3] @ image.TransformIndexToPhysicalPoint(index.tolist()) - position[:3]) < 0.01
        )
        if scan.dicom:
            seg = write_segmentation(folder / "seg.dcm", masks_of(scan.array > 0), ["mark"], scan, "Mark")
            assert error(read_mask(seg, Scan(array[None], affine), 2), affine, position) < 0.01
            for write_dicom, target in ((write_parametric_map, "map.dcm"), (write_synthetic_mr, "mr")):
                written = read_image(write_dicom(folder / target, scan.array, scan, "Mark"))
                assert error(written.array[0], written.affine, position) < 0.01
    square = np.argwhere(array) + np.array([(-0.5, -0.5, 0), (0.5, -0.5, 0), (0.5, 0.5, 0), (-0.5, 0.5, 0)])
    contours = makers.write_rtstruct(folder / "rt.dcm", [[square]], affine)
    assert error(read_mask(contours, Scan(scan.array, scan.affine), 2), scan.affine, position) < 0.01


@pytest.mark.parametrize("name", WRITERS)
def test_one_scan_gives_the_same_data_in_all_orientations_and_number_types(tmp_path, name):
    volume, affine = make_volume((4, 3, 2)), make_affine()
    like = Scan(volume[None], affine)
    is_dicom = name in ("frames.dcm", "series")
    types = itertools.cycle(["u1", "i2", "u2"] if is_dicom else ["u1", "i1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"])
    orientations = itertools.product(itertools.permutations(range(3)), itertools.product([False, True], repeat=3))
    for number, (order, flips) in enumerate(orientations):
        path = tmp_path / str(number) / name
        WRITERS[name](path, *reorient(volume.astype(next(types)), affine, order, flips))
        assert np.array_equal(resample_like(read_image(path), like).array, like.array)
